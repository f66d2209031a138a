//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"regexp"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

// inTurn has the ranks call fn one after the other.
func (r *rank) inTurn(reverse bool, fn func()) {
	for turn := range r.Size() {
		if reverse {
			turn = r.Size() - 1 - turn
		}
		if turn == r.Rank() {
			fn()
		}
		r.must(r.Barrier(r.ctx))
	}
}

// Each rank makes its calls only after those of the rank before it have returned.
func TestCallsReturnAtOnce(t *testing.T) {
	run(t, []layout{twoProcesses, peers, distinct, teams, hosts}, oneQueue(true), func(host *rank) {
		host.apart(func(r *rank) {
			n, me := r.Size(), r.Rank()
			count := 1
			if gputest.Real() && n == 2 { // many pieces, which the driver's queue must hold
				count = 128 << 20 / 8
			}
			b, got := upload(r, slices.Repeat([]int64{1}, count)...), upload(r, make([]int64, count)...)
			ring := func() {
				r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
				r.must(r.Exchange(r.ctx, []tutti.Message{{Buf: got, Peer: (me + n - 1) % n}}, []tutti.Message{{Buf: b, Peer: (me + 1) % n}}))
			}
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) // the first collective connects
			host.inTurn(false, ring)
			host.inTurn(true, ring)
			expect(r, "the sum", got.Slice(count-1, count), int64(n*n*n))
		})
	})
}

// The calls are more than the control block has slots, and each reads what the one before it wrote on another stream.
func TestManyCallsOnTwoStreams(t *testing.T) {
	run(t, []layout{goroutines, twoProcesses, peers, localPeers, hosts}, oneQueue(false), func(r *rank) {
		other := r.newStream()
		b := upload(r, uint64(r.Rank()))
		moved, err := other.Wrap(cuda.Addr(b), 1, b.Type())
		r.must(err)
		n := uint64(r.Size())
		want := n * (n - 1) / 2
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		for i := range 300 {
			on := []tutti.Buffer{b, moved}[i/7%2]
			op := tutti.Max // so that an even factor does not shift every bit out
			if n%2 == 1 || i%20 == 0 {
				op, want = tutti.Sum, want*n
			}
			r.must(r.AllReduce(r.ctx, on, on, op))
		}
		r.must(other.Close())
		expect(r, "the sum", b, want)
	})
}

func TestRefusalsLeaveTheCommunicatorUsable(t *testing.T) {
	run(t, []layout{goroutines}, oneQueue(true), func(r *rank) {
		b, other := upload[float32](r, 1, 2), r.newStream()
		elsewhere, _ := other.Wrap(cuda.Addr(b), 2, b.Type())
		tooLong, _ := r.stream.Wrap(cuda.Addr(b), 1<<30, b.Type())
		nowhere, _ := r.stream.Wrap(64, 2, b.Type())
		r.must(r.Barrier(r.ctx))
		if r.Rank() == 0 {
			r.refused(r.AllReduce(r.ctx, b, elsewhere, tutti.Sum), "src is not on stream")
			r.refused(r.AllReduce(r.ctx, b, tutti.Of([]float32{1, 2}), tutti.Sum), "src is on the host")
			r.refused(r.Broadcast(r.ctx, tooLong, 0), "past the end")
			r.refused(r.Send(r.ctx, nowhere, 1, 0), "not GPU memory")
			r.refused(cuda.Copy(r.ctx, b, tutti.Of([]int32{1, 2})), "dst is float32 x 2, but src is int32 x 2")
			r.refused(cuda.Copy(r.ctx, upload[float32](r, 0, 0), elsewhere), "different streams")
			three := upload[int32](r, 1, 2, 3)
			r.refused(cuda.Copy(r.ctx, three.Slice(1, 3), three.Slice(0, 2)), "overlap")
			theirs, _ := r.driver.Alloc(8)
			wrapped, _ := r.stream.Wrap(theirs, 2, b.Type())
			r.refused(cuda.Free(wrapped), "did not come from Alloc")
			r.refused(cuda.Free(b.Slice(1, 2)), "4 bytes into its allocation")
			r.refused(r.stream.Launch(r.kernel("produce"), cuda.Grid{Blocks: 1, Threads: 1}, 5), "int32(n)")
			_, err := cuda.Alloc[float64](r.stream, 1<<40)
			r.refused(err, "out of memory")
			gputest.Capture(r, r.driver, r.handle(), func() {
				_, err := cuda.Alloc[float64](r.stream, 1)
				r.refused(err, "CUDA graph")
				r.refused(r.stream.Sync(r.ctx), "CUDA graph")
				r.refused(cuda.Free(b), "CUDA graph")
			}).Destroy()
			r.must(other.Close())
			r.refused(r.Broadcast(r.ctx, elsewhere, 0), "stream is closed")
		}
		r.must(r.Barrier(r.ctx))
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		expect[float32](r, "the sum", b, 3, 6)
	})
}

// A slowFinder takes its time over an address that is no memory.
type slowFinder struct{ driver.Driver }

func (f slowFinder) Find(p driver.Ptr) (driver.Allocation, error) {
	if p == 64 {
		time.Sleep(1500 * time.Millisecond)
	}
	return f.Driver.Find(p)
}

// Meanwhile the other rank, which has long waited in its barrier, asks which call this one is in.
func TestPeersNeverSeeARefusedCall(t *testing.T) {
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		if r.on(slowFinder{r.driver}); r.Rank() == 0 {
			nowhere, _ := r.stream.Wrap(64, 2, tutti.TypeOf[int32]())
			r.refused(r.Broadcast(r.ctx, nowhere, 0), "not GPU memory")
		}
		r.must(r.Barrier(r.ctx))
	})
}

// A describedFake knows the parameters of the kernel produce, as NVIDIA's driver does.
type describedFake struct{ driver.Driver }

func (describedFake) Params(driver.Function) ([]driver.Param, error) {
	return []driver.Param{{Size: 32}, {Offset: 32, Size: 8}, {Offset: 40, Size: 8}}, nil
}

func TestArgumentsMustFitTheKernel(t *testing.T) {
	run(t, []layout{alone}, oneQueue(false), func(r *rank) {
		if !gputest.Real() {
			r.on(describedFake{r.driver})
		} else if r.driver.Info().Version < 12040 {
			r.Log("this driver does not describe parameters")
			return
		}
		produce, triggers := r.kernel("produce"), 0
		q, err := r.device.NewQueue(1, func(_, _ uint64) error { triggers++; return nil })
		r.must(err)
		launch := func(args ...any) error { return r.stream.Launch(produce, cuda.Grid{Blocks: 1, Threads: 1}, args...) }
		r.refused(launch(), "parameter 0 of the kernel's 3 takes 32 bytes")
		r.refused(launch(q, uint64(1)), "parameter 2 of")
		r.refused(launch(q, uint32(1), uint64(0)), "parameter 1 of")
		r.refused(launch(q, uint64(1), uint64(0), true), "left over")
		if r.must(cmp.Or(launch(q, uint64(1), uint64(0)), q.Close())); triggers != 1 {
			r.Errorf("%d triggers came", triggers)
		}
	})
}

func TestDefaultStream(t *testing.T) {
	run(t, []layout{goroutines, twoProcesses, hosts}, oneQueue(true), func(r *rank) {
		own := *r
		own.stream = r.device.WrapStream(0)
		b := upload[int32](&own, 1)
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		expect(r, "the sum", b, int32(r.Size()))
	})
}

func TestCallsAllocateNothing(t *testing.T) {
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		const calls, byTheFake = 1000, 4 << 10
		b := upload[int32](r, 0)
		r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		n := testing.AllocsPerRun(calls, func() { _ = r.AllReduce(r.ctx, b, b, tutti.Sum) })
		runtime.ReadMemStats(&after)
		if bytes := (after.TotalAlloc - before.TotalAlloc) / calls; bytes > byTheFake || n > 0 && gputest.Real() {
			r.Errorf("a call makes %v allocations, of %d bytes", n, bytes)
		}
	})
}

func TestOpen(t *testing.T) {
	d, err := cuda.Open(0)
	if again, _ := cuda.Open(0); err != nil || *again != *d {
		t.Errorf("Open returned %v, %v, and then %v", d, err, again)
	}
	if _, err = cuda.Open(1000); err == nil || !regexp.MustCompile("no GPU 1000|no NVIDIA driver|nvidia-smi").MatchString(err.Error()) {
		t.Errorf("opening GPU 1000 gave the error %v", err)
	}
}
