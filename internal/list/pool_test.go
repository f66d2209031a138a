package list

import "testing"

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
