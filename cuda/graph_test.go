//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"fmt"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/plan"
)

func (r *rank) capture(fn func()) gputest.Graph { return gputest.Capture(r, r.driver, r.handle(), fn) }

// The first capture is also the communicator's first call.
func TestCapturedCollectives(t *testing.T) {
	runKernels(t, []layout{alone, twoProcesses, goroutines, teams, distinct, hosts}, func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range calls(elem.BFloat16, elem.Avg, 9001, r.Size()) {
			if c.replays = 2; c.inPlace == c.uneven || c.operation == plan.AllToAll || gputest.Real() {
				c.check(r, space)
			}
		}
	})
}

// Each round is queued before the one before it has run, and takes its input from that.
func TestReplaysAmongOrdinaryCalls(t *testing.T) {
	oneQueueEach := twoProcesses
	oneQueueEach.name, oneQueueEach.env = "1queue", []string{"CUDA_DEVICE_MAX_CONNECTIONS=1"}
	run(t, []layout{twoProcesses, processes, peers, distinct, teams, oneQueueEach, hosts}, oneQueue(false), func(r *rank) {
		n, me := r.Size(), r.Rank()
		own, got := upload(r, int64(me+1)), upload(r, make([]int64, n)...)
		pass := func() { // each rank gets the next one's
			var recvs, sends []tutti.Message
			for peer := range n {
				recvs, sends = append(recvs, tutti.Message{Buf: got.Slice(peer, peer+1), Peer: peer}), append(sends, tutti.Message{Buf: own, Peer: peer})
			}
			r.must(r.Exchange(r.ctx, recvs, sends))
			r.must(cuda.Copy(r.ctx, own, got.Slice((me+1)%n, (me+1)%n+1)))
		}
		total := upload[int64](r, 0)
		add := func() { // rank 0 gets the sum, by way of the last rank
			r.must(r.AllReduce(r.ctx, total, own, tutti.Sum))
			if me == n-1 {
				r.must(r.Send(r.ctx, total, 0, 0))
			} else if me == 0 {
				r.must(r.Recv(r.ctx, own, n-1, 0))
			}
		}
		add()
		passing, adding := r.capture(pass), r.capture(add)
		defer passing.Destroy()
		defer adding.Destroy()
		want := filled(n, func(i int) int64 { return int64(i + 1) })
		model := func() {
			for _, v := range want[1:] {
				want[0] += v
			}
		}
		model()
		for round := range 12 {
			if want = append(want[1:], want[0]); round%3 == 2 {
				pass()
			} else {
				passing.Launch(r.handle())
			}
			if model(); round%4 == 1 {
				add()
			} else {
				adding.Launch(r.handle())
			}
		}
		expect(r, "the last round", own, want[me])
	})
}

// Each rank launches two graphs in the same order, on a stream each. Rank 0's first stream is late.
func TestReplaysOnTwoStreams(t *testing.T) {
	t.Parallel()
	runKernels(t, []layout{twoProcesses, hosts, teams}, func(r *rank) {
		me, n := r.Rank(), r.Size()
		signal, third := r.onNewStream(upload[int32](r, 0))
		first, second := upload[int32](r, 0), r.newStream()
		r.must(r.outcome(r.Broadcast(r.ctx, first, 0)))
		for _, message := range []bool{false, true} {
			var graphs [2]gputest.Graph
			var values [2]tutti.Buffer
			for i := range graphs {
				values[i] = upload(r, int32(me*(i+1)))
				graphs[i] = r.capture(func() {
					if !message {
						r.must(r.AllReduce(r.ctx, values[i], values[i], tutti.Max))
					} else if me == 0 {
						r.must(r.Recv(r.ctx, values[i], n-1, 0))
					} else if me == n-1 {
						r.must(r.Send(r.ctx, values[i], 0, 0))
					}
				})
				defer graphs[i].Destroy()
			}
			if me == 0 {
				r.must(r.Recv(r.ctx, first, n-1, 1))
			}
			for i, s := range []*cuda.Stream{r.stream, second} {
				graphs[i].Launch(cuda.Inner(s).Handle)
				time.Sleep(50 * time.Millisecond)
			}
			if me == n-1 {
				r.must(r.Send(r.ctx, signal, 0, 1))
			}
			if r.must(cmp.Or(second.Sync(r.ctx), r.stream.Sync(r.ctx))); me == 0 {
				expect(r, "the first graph", values[0], int32(n-1))
				expect(r, "the second graph", values[1], int32(2*(n-1)))
			}
		}
		r.must(cmp.Or(second.Close(), third.Close()))
	})
}

func TestGraphsOwnMemory(t *testing.T) {
	run(t, []layout{alone, twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		me, n := r.Rank(), r.Size()
		b := upload(r, int32(me+1), int32(me), -1)
		graph := r.capture(func() {
			own, err := r.stream.Wrap(gputest.Unexportable(r, r.driver, r.handle(), 12), 3, b.Type())
			r.must(err)
			r.must(cuda.Copy(r.ctx, own, b))
			r.must(r.AllReduce(r.ctx, own.Slice(0, 1), own.Slice(0, 1), tutti.Max))
			r.must(r.Exchange(r.ctx, []tutti.Message{{Buf: own.Slice(2, 3), Peer: n - 1 - me}}, []tutti.Message{{Buf: own.Slice(1, 2), Peer: n - 1 - me}}))
			r.must(cuda.Copy(r.ctx, b, own))
		})
		defer graph.Destroy()
		graph.Launch(r.handle())
		expect(r, "the results", b, int32(n), int32(me), int32(n-1-me))
	})
}

func TestCaptureOnOneRankOnly(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(host *rank) {
		for _, message := range []bool{false, true} {
			if message && host.transport != "" { // such ends wait for each other
				continue
			}
			host.apart(func(r *rank) {
				b := upload[int32](r, 1)
				r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
				r.must(host.Barrier(r.ctx))
				var err error
				call := func() {
					if !message {
						err = r.AllReduce(r.ctx, b, b, tutti.Sum)
					} else if r.Rank() == 0 {
						err = r.Send(r.ctx, b, 1, 0)
					} else {
						err = r.Recv(r.ctx, b, 0, 0)
					}
				}
				if r.Rank() == 1 {
					call()
				} else {
					graph := r.capture(call)
					defer graph.Destroy()
					if err == nil {
						graph.Launch(r.handle())
					}
				}
				err = r.outcome(err)
				failsWith[*tutti.MismatchError](r, fmt.Sprint("a message: ", message), err)
				r.refused(err, "as capture #1")
			})
		}
	})
}

func TestDestroyedGraphsLeaveNothing(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake counts its memory")
	}
	t.Parallel()
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		b, fake := upload[int32](r, 1), r.driver.(*gputest.Fake)
		sum := func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) }
		sum()
		before := fake.Blocks()
		for range 3 {
			graph := r.capture(sum)
			graph.Launch(r.handle())
			r.must(r.stream.Sync(r.ctx))
			graph.Destroy()
		}
		r.eventually("the graphs' memory is freed", func() bool { return fake.Blocks() <= before+1 }) // or the peer's buffer is mapped
	})
}

// Rank 0's replay waits for what follows its later send. To free memory in between, the driver would wait for it. Once the
// replay is over it does not, although the graph is still there.
func TestFreeingWhileAReplayWaits(t *testing.T) {
	run(t, []layout{twoProcesses}, oneQueue(false), func(r *rank) {
		b, spare := upload(r, int32(r.Rank())), r.space(4<<20)
		signal, other := r.onNewStream(upload[int32](r, 0))
		spare, err := other.Wrap(cuda.Addr(spare), spare.Len(), spare.Type())
		r.must(err)
		r.must(r.outcome(r.Broadcast(r.ctx, signal, 0)))
		r.must(other.Sync(r.ctx))
		graph := r.capture(func() {
			if r.Rank() == 0 {
				r.must(r.Recv(r.ctx, b, 1, 0))
			} else {
				r.must(r.Send(r.ctx, b, 0, 0))
			}
		})
		defer graph.Destroy()
		if r.Rank() == 0 {
			graph.Launch(r.handle())
			r.must(cuda.Free(spare))
			r.must(r.Send(r.ctx, signal, 1, 1))
		} else {
			r.must(r.Recv(r.ctx, signal, 0, 1))
			r.must(other.Sync(r.ctx))
			graph.Launch(r.handle())
		}
		expect[int32](r, "the message", b, 1)
		if r.must(other.Close()); r.Rank() == 0 && r.isAllocated(spare) {
			r.Errorf("the memory is kept between replays")
		}
	})
}

// The free between the messages asks the driver about launches of the very graph that is being captured.
func TestFreeingDuringACapture(t *testing.T) {
	run(t, []layout{twoProcesses}, oneQueue(false), func(r *rank) {
		b := upload(r, int32(r.Rank()), int32(r.Rank()))
		spare, other := r.onNewStream(r.space(4 << 20))
		r.must(r.outcome(r.Broadcast(r.ctx, upload[int32](r, 0), 0)))
		pass := r.Recv
		if r.Rank() == 1 {
			pass = r.Send
		}
		graph := r.capture(func() {
			r.must(pass(r.ctx, b.Slice(0, 1), 1-r.Rank(), 0))
			r.must(cuda.Free(spare))
			r.must(pass(r.ctx, b.Slice(1, 2), 1-r.Rank(), 0))
		})
		defer graph.Destroy()
		graph.Launch(r.handle())
		if expect[int32](r, "the messages", b, 1, 1); r.isAllocated(spare) {
			r.Errorf("the memory is kept after the replay")
		}
		r.must(other.Close())
	})
}
