package list

import (
	"runtime"
	"testing"
	"weak"
)

func TestPoolKeepsABurstAndThenLetsItGo(t *testing.T) {
	var p Pool[int]
	burst := make([]*int, 50_000)
	step := func() {
		for i := range burst {
			burst[i] = p.Get()
		}
		for _, item := range burst {
			p.Put(item)
		}
	}
	if n := testing.AllocsPerRun(3, step); n > 0 {
		t.Errorf("a repeated burst allocates %v times", n)
	}
	for range 600 {
		p.Trim()
	}
	held := 0
	for _, item := range p.free[:cap(p.free)] {
		if item != nil {
			held++
		}
	}
	if held != 4096 {
		t.Errorf("a minute later the pool holds %d objects", held)
	}
}

// The transfers of a call that fails are never put back, and point to its buffers.
func TestPoolLetsGoOfWhatIsNotPutBack(t *testing.T) {
	var p Pool[[64]byte]
	p.Put(new([64]byte))
	taken := weak.Make(p.Get())
	p.Trim()
	if runtime.GC(); taken.Value() != nil {
		t.Error("the pool still holds an object that was taken from it")
	}
	runtime.KeepAlive(&p)
}
