package shared

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// needDescriptors skips a test for which the process may not have n allocations.
func needDescriptors(t testing.TB, n int) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil || limit.Cur < uint64(n)*3/2+100 {
		t.Skipf("ulimit -n is too low for %d allocations", n)
	}
}

func allocMany(t testing.TB, n int) (all [][]byte) {
	for range n {
		mem, err := Alloc(64)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, mem)
	}
	return all
}

func freeShuffled(t testing.TB, all [][]byte) {
	for _, i := range rand.Perm(len(all)) {
		if err := Free(all[i]); err != nil {
			t.Fatal(err)
		}
	}
}

// The bytes that are copied stand for the time, which a busy machine would blur.
func TestTheCostOfAllocFollowsTheWork(t *testing.T) {
	needDescriptors(t, 5000)
	cost := func(n int) uint64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		freeShuffled(t, allocMany(t, n))
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := cost(500), cost(5000); many > 20*few {
		t.Errorf("500 allocations took %d bytes of the heap, and 5,000 took %d", few, many)
	}
}

func TestFindIsRightWhileOthersComeAndGo(t *testing.T) {
	needDescriptors(t, 2000)
	all := allocMany(t, 1200)
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	kept, stop, stopped := all[:200], make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for other := make([]byte, 1); ; {
			for _, mem := range kept {
				s := Hold(mem[63:])
				if s == nil || s.Offset(mem) != 0 || Find(other) != nil {
					t.Error("a segment was not found, or other memory was")
					return
				}
				s.Release()
			}
			select {
			case <-stop:
				return
			default:
			}
		}
	}()
	freeShuffled(t, all[200:])
	for range 3 {
		freeShuffled(t, allocMany(t, 1000))
	}
	close(stop)
	<-stopped
	freeShuffled(t, kept)
	for _, mem := range all {
		if Find(mem) != nil {
			t.Fatal("a freed segment was found")
		}
	}
}

func BenchmarkAllocAndFree(b *testing.B) {
	for _, n := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			needDescriptors(b, n)
			for b.Loop() {
				freeShuffled(b, allocMany(b, n))
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*n), "ns/segment")
		})
	}
}

func BenchmarkFind(b *testing.B) {
	for _, n := range []int{0, 1, 10, 1000, 10_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			needDescriptors(b, n)
			all, p := allocMany(b, n), make([]byte, 1)
			defer freeShuffled(b, all)
			if n > 0 {
				p = all[n/2]
			}
			for b.Loop() {
				Find(p)
			}
		})
	}
}
