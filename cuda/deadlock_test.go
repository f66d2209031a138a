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

// A message goes round a ring. Each rank frees memory, as another library would, after its receive and before its send.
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
					r.must(r.Recv(r.ctx, b, (me+n-1)%n, 0))
					go func() {
						<-bridge.Engine(r.Comm).Failed()
						_ = r.Err()
					}()
					r.must(r.driver.Free(cuda.Addr(spare)))
					r.refused(r.outcome(r.Send(r.ctx, b, (me+1)%n, 0)), "as cudaFree does, for a stream whose peers wait")
				})
			})
		})
	}
}

// Rank 1 is in no free, but waits for its stream, so rank 0 cannot tell it from a slow peer. Nor does a relayed sum or a
// replay know who has called.
func TestFreeThatNothingProvesADeadlock(t *testing.T) {
	t.Parallel()
	for _, l := range impatient(twoProcesses, hosts) {
		t.Run(l.name, func(t *testing.T) {
			t.Parallel()
			run(t, []layout{l}, oneQueue(false), func(host *rank) {
				cuda.Inner(host.stream).Device().Timeouts = 2
				host.apart(func(r *rank) {
					b, spare := upload[int32](r, 1), r.space(8<<20)
					wait := func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) }
					if wait(); r.transport == "" {
						graph := r.capture(wait)
						defer graph.Destroy()
						wait = func() { graph.Launch(r.handle()) }
					}
					if r.must(r.stream.Sync(r.ctx)); r.Rank() == 0 {
						go func() {
							<-bridge.Engine(r.Comm).Failed()
							_ = r.Err()
						}()
						wait()
						r.must(r.driver.Free(cuda.Addr(spare)))
					} else {
						r.must(r.Recv(r.ctx, b, 0, 0))
					}
					r.refused(r.stream.Sync(r.ctx), "unless a peer is that slow, a thread of rank 0 waits in CUDA, as cudaFree does")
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

// Rank 1 has queued a receive ahead on another stream, and is slow to send what rank 0's free waits for.
func TestFreeWaitsForAPeerThatHasReceivedAhead(t *testing.T) {
	t.Parallel()
	l, says := logged(twoProcesses)
	l.options = append(l.options, tutti.WithTimeout(shortTimeout))
	run(t, []layout{l}, oneQueue(false), func(r *rank) {
		b, spare := upload[int32](r, 1), r.space(8<<20)
		next, side := r.onNewStream(upload(r, int32(7*(1-r.Rank()))))
		if r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum))); r.Rank() == 1 {
			r.must(r.Recv(r.ctx, next, 0, 1))
			time.Sleep(shortTimeout + 2*time.Second)
			r.must(r.Send(r.ctx, b, 0, 0))
		} else {
			r.must(r.Recv(r.ctx, b, 1, 0))
			r.must(r.driver.Free(cuda.Addr(spare)))
			r.must(r.Send(r.ctx, next, 1, 1))
			says(r, "unless a peer is slow, a thread of rank 0 waits in CUDA, as cudaFree does")
		}
		expect[int32](r, "the message", next, 7)
		r.must(side.Close())
	})
}

// Rank 1 shares rank 0's process, and is slow to launch its replay. Another communicator has a graph that is idle.
func TestReplaysWaitForASlowPeer(t *testing.T) {
	t.Parallel()
	runKernels(t, impatient(layout{name: "mixed", processes: []int{0, 0, 1}}), func(r *rank) {
		r.apart(func(other *rank) {
			b, idle := upload[int32](r, 1), upload[int32](other, 1)
			defer other.capture(func() { r.must(other.AllReduce(r.ctx, idle, idle, tutti.Sum)) }).Destroy()
			graph := r.capture(func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) })
			defer graph.Destroy()
			if r.must(r.Barrier(r.ctx)); r.Rank() > 0 { // and rank 2 is slower still
				time.Sleep(time.Duration(r.Rank()) * (shortTimeout + time.Second/2))
			}
			graph.Launch(r.handle())
			expect[int32](r, "the sum", b, 3)
		})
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
				r.refused(err, "another rank of its process and GPU, which is behind it in a hardware queue")
			} else {
				expect[int32](r, "the sum", b, 3)
			}
		})
	})
}
