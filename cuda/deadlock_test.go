//go:build linux && !tutti_static

package cuda_test

import (
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

const shortTimeout = 3 * time.Second

func impatient(layouts ...layout) []layout {
	for i := range layouts {
		layouts[i].options = []tutti.Option{tutti.WithTimeout(shortTimeout)}
	}
	return layouts
}

// A message goes round a ring. Rank 0 frees memory, as another library would, after its receive and before its send.
// Another goroutine asks for the failure, as a framework's watchdog does.
func TestFreeBetweenAReceiveAndItsCause(t *testing.T) {
	t.Parallel()
	three := layout{name: "3processes", processes: []int{0, 1, 2}}
	for _, l := range impatient(three, hosts) {
		t.Run(l.name, func(t *testing.T) {
			t.Parallel()
			run(t, []layout{l}, oneQueue(false), func(host *rank) {
				host.apart(func(r *rank) {
					n, me := r.Size(), r.Rank()
					b, spare := upload[int32](r, 1), r.space(8<<20)
					r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
					if r.must(r.Recv(r.ctx, b, (me+n-1)%n, 0)); me == 0 {
						go func() {
							<-bridge.Engine(r.Comm).Failed()
							_ = r.Err()
						}()
						r.must(r.driver.Free(cuda.Addr(spare)))
					}
					r.refused(r.outcome(r.Send(r.ctx, b, (me+1)%n, 0)), "deadlock: a thread of rank 0 waits in CUDA, as cudaFree does")
				})
			})
		})
	}
}

// Rank 0 frees memory while its call waits for the slow rank 2. Rank 1 has gone ahead, and waits for rank 0.
func TestFreeWaitsForASlowPeer(t *testing.T) {
	t.Parallel()
	run(t, impatient(layout{name: "3processes", processes: []int{0, 1, 2}}), oneQueue(false), func(r *rank) {
		b, spare := upload[int32](r, 1), r.space(8<<20)
		sum := func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) }
		if sum(); r.Rank() == 2 {
			time.Sleep(shortTimeout + 2*time.Second)
		}
		if sum(); r.Rank() == 0 {
			r.must(r.driver.Free(cuda.Addr(spare)))
		}
		sum()
		expect[int32](r, "the sum", b, 27)
	})
}

// Rank 1's replay stands behind rank 0's, which waits for it.
func TestReplaysInOneQueue(t *testing.T) {
	t.Parallel()
	l := layout{name: "1queue", processes: []int{0, 0, 1}, env: []string{"CUDA_DEVICE_MAX_CONNECTIONS=1"}}
	run(t, impatient(l), oneQueue(true), func(host *rank) {
		host.apart(func(r *rank) {
			b := upload[int32](r, 1)
			graph := gputest.Capture(r, r.driver, r.handle(), func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) })
			defer graph.Destroy()
			host.must(host.Barrier(r.ctx))
			host.inTurn(false, func() { graph.Launch(r.handle()) })
			if err := r.stream.Sync(r.ctx); err != nil || !gputest.Real() { // a GPU may give graphs queues of their own
				r.refused(err, "another rank of its process and GPU, which may be behind it in a hardware queue")
			} else {
				expect[int32](r, "the sum", b, 3)
			}
		})
	})
}
