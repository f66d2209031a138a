//go:build linux && !tutti_static

package cuda_test

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"runtime"
	"testing"
	"time"

	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

func TestQueueTakesEachTriggerOnce(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		produce := r.kernel("produce")
		for _, c := range []struct{ slots, threads, every int }{{1, 1, 0}, {1, 3, 3}, {8, 6, 0}, {512, 40, 7}} {
			const count, launches = 20, 3
			if gputest.Real() {
				c.threads *= 25
			}
			next := make([]uint64, c.threads)
			q, err := r.device.NewQueue(c.slots, func(thread, i uint64) error {
				if next[thread]++; i != (next[thread]-1)%count {
					return fmt.Errorf("trigger %d of thread %d says %d", next[thread], thread, i)
				}
				return nil
			})
			r.must(err)
			for range launches {
				r.must(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: c.threads}, q, uint64(count), uint64(c.every)))
			}
			r.must(r.stream.Sync(r.ctx))
			r.must(q.Close())
			for thread, n := range next {
				if n != count*launches {
					r.Errorf("%+v: %d triggers of thread %d came, want %d", c, n, thread, count*launches)
				}
			}
			r.refused(r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0)), "closed")
		}
		_, err := r.device.NewQueue(3, func(_, _ uint64) error { return nil })
		r.refused(err, "power of two")
	})
}

func TestLaunchesNameQueuesInAnyOrder(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake lets a kernel ignore an argument")
	}
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		produce := r.kernel("produce")
		var queues [2]*cuda.Queue
		for i := range queues {
			var err error
			queues[i], err = r.device.NewQueue(8, func(_, _ uint64) error { return nil })
			r.must(err)
		}
		ended := make(chan error, len(queues))
		for i := range queues {
			s := r.newStream()
			go func() {
				var err error
				for n := 0; n < 500 && err == nil; n++ {
					err = s.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, queues[i], uint64(1), uint64(0), queues[1-i])
				}
				ended <- errors.Join(err, s.Close())
			}()
		}
		for range queues {
			select {
			case err := <-ended:
				r.must(err)
			case <-r.ctx.Done():
				r.Fatal("the launches wait for each other")
			}
		}
		r.must(errors.Join(queues[0].Close(), queues[1].Close()))
	})
}

func TestFailedQueueEndsItsKernel(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		q, err := r.device.NewQueue(2, func(_, _ uint64) error { return errors.New("no good") })
		r.must(err)
		r.must(r.stream.Launch(r.kernel("produce"), cuda.Grid{Blocks: 1, Threads: 8}, q, uint64(math.MaxUint64), uint64(5)))
		r.refused(r.stream.Sync(r.ctx), "no good")
		r.refused(q.Close(), "no good")
	})
}

func TestIdleProxySleeps(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		q, err := r.device.NewQueue(8, func(_, _ uint64) error { return nil })
		r.must(err)
		r.must(r.outcome(r.stream.Launch(r.kernel("produce"), cuda.Grid{Blocks: 1, Threads: 1}, q, uint64(1), uint64(0))))
		asleep := regexp.MustCompile(`\[select\]:\n\S+\(\*Proxy\)\.consume`)
		for stacks := make([]byte, 1<<20); !asleep.Match(stacks[:runtime.Stack(stacks, true)]); time.Sleep(time.Millisecond) {
			r.must(r.ctx.Err())
		}
		r.must(q.Close())
	})
}
