//go:build linux && !tutti_static

package cuda_test

import (
	"fmt"
	"regexp"
	"slices"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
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
	run(t, []layout{twoProcesses, peers, teams, hosts}, oneQueue(true), func(host *rank) {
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
			ring() // the first calls connect
			host.inTurn(false, ring)
			host.inTurn(true, ring)
			expect(r, "the sum", got.Slice(count-1, count), int64(n*n*n))
		})
	})
}

// The calls are more than the board has slots, and each reads what the one before it wrote on another stream.
func TestManyCallsOnTwoStreams(t *testing.T) {
	run(t, []layout{goroutines, twoProcesses, peers, hosts}, oneQueue(false), func(r *rank) {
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

func TestFreedAddressesAreMappedAnew(t *testing.T) {
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		kept := upload[int32](r, 1)
		var blocks []int
		for round := range int32(24) {
			n := []int{10, 10, 1 << 20, 1 << 20, 3 << 20, 300}[round%6]
			if !gputest.Real() { // the sizes are for the driver's allocator
				n = n>>10 + 1
			}
			b := upload(r, slices.Repeat([]int32{round}, n)...)
			r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
			r.must(r.AllReduce(r.ctx, kept, kept, tutti.Sum))
			expect(r, fmt.Sprint("round ", round), b, slices.Repeat([]int32{2 * round}, n)...)
			r.must(cuda.Free(b))
			if fake, ok := r.driver.(*gputest.Fake); ok {
				blocks = append(blocks, fake.Blocks())
			}
		}
		expect[int32](r, "the buffer that was kept", kept, 1<<24)
		if len(blocks) > 0 && slices.Max(blocks) > blocks[0]+8 {
			r.Errorf("mappings of freed memory pile up: %v", blocks)
		}
	})
}

func TestCloseFreesEverything(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake counts its memory")
	}
	run(t, []layout{twoProcesses, hosts}, oneQueue(true), func(r *rank) {
		fake := r.driver.(*gputest.Fake)
		before := fake.Blocks()
		var b tutti.Buffer
		r.apart(func(r *rank) {
			b = upload[int32](r, 1, 2)
			r.must(r.AllToAll(r.ctx, b, b))
			r.must(r.AllToAllV(r.ctx, b, b, []int{1, 1}, []int{1, 1}))
			_, err := cuda.Connect(r.ctx, r.Comm, b)
			r.must(err)
		})
		r.must(cuda.Free(b))
		if after := fake.Blocks(); after != before {
			r.Errorf("%d blocks of memory are left, want %d", after, before)
		}
	})
}

func TestMessages(t *testing.T) {
	run(t, layouts, oneQueue(true), func(r *rank) {
		n, me := r.Size(), r.Rank()
		data := func(from, to, i, count int) []int32 {
			return filled(count, func(k int) int32 { return int32(from<<28 | to<<24 | i<<21 | k) })
		}
		counts, tags := []int{5, 0, 70001, 3}, []int{7, 7, 7, 2}
		var recvs, sends []tutti.Message
		for peer := range n {
			for i, count := range counts {
				sends = append(sends, tutti.Message{Buf: upload(r, data(me, peer, i, count)...), Peer: peer, Tag: tags[i]})
			}
			for _, i := range []int{3, 0, 1, 2} { // tags are matched in any order
				recvs = append(recvs, tutti.Message{Buf: upload(r, make([]int32, counts[i])...), Peer: peer, Tag: tags[i]})
			}
		}
		r.must(r.Exchange(r.ctx, recvs, sends))
		for k, m := range recvs {
			expect(r, fmt.Sprint("message ", k), m.Buf, data(m.Peer, me, (k+3)%4, m.Buf.Len())...)
		}

		if b := upload(r, int32(me)); n > 1 { // more messages than a pair has entries
			for range 520 {
				if me == 0 {
					r.must(r.Send(r.ctx, b, n-1, 0))
				} else if me == n-1 {
					r.must(r.Recv(r.ctx, b, 0, 0))
				}
			}
			expect(r, "the last message", b, int32(me%(n-1)))
		}
	})
}

// Both ranks receive first, which works only if neither stream holds up the other.
func TestMessagesOnTwoStreams(t *testing.T) {
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		in, out := upload[int32](r, -1), upload(r, int32(r.Rank()))
		other := r.newStream()
		out, err := other.Wrap(cuda.Addr(out), 1, out.Type())
		r.must(err)
		r.must(r.Recv(r.ctx, in, 1-r.Rank(), 0))
		r.must(r.Send(r.ctx, out, 1-r.Rank(), 0))
		expect(r, "the message", in, int32(1-r.Rank()))
		r.must(other.Close())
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
			r.refused(cuda.Free(b.Slice(1, 2)), "4 bytes into its allocation")
			r.refused(r.stream.Launch(r.kernel("produce"), cuda.Grid{Blocks: 1, Threads: 1}, 5), "int32(n)")
			_, err := cuda.Alloc[float64](r.stream, 1<<40)
			r.refused(err, "out of memory")
			gputest.Capture(r, r.driver, r.handle(), func() {
				r.refused(r.AllReduce(r.ctx, b, b, tutti.Sum), "CUDA graph")
				r.refused(r.Recv(r.ctx, b, 1, 0), "CUDA graph")
			})
			r.must(other.Close())
			r.refused(r.Broadcast(r.ctx, elsewhere, 0), "stream is closed")
		}
		r.must(r.Barrier(r.ctx))
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		expect[float32](r, "the sum", b, 3, 6)
	})
}

func TestDefaultStream(t *testing.T) {
	if !gputest.Real() {
		t.Skip("needs a GPU")
	}
	run(t, []layout{goroutines, twoProcesses, hosts}, oneQueue(true), func(r *rank) {
		own := *r
		own.stream = r.device.WrapStream(0)
		b := upload[int32](&own, 1)
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		expect(r, "the sum", b, int32(r.Size()))
	})
}

func TestCallsAllocateNothing(t *testing.T) {
	if !gputest.Real() {
		t.Skip("the fake allocates")
	}
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		b := upload[int32](r, 0)
		if n := testing.AllocsPerRun(1000, func() { _ = r.AllReduce(r.ctx, b, b, tutti.Sum) }); n > 0 {
			r.Errorf("a call makes %v allocations", n)
		}
	})
}

func TestOpen(t *testing.T) {
	d, err := cuda.Open(0)
	if again, _ := cuda.Open(0); gputest.Real() && (err != nil || *again != *d) {
		t.Errorf("Open returned %v, %v, and then %v", d, err, again)
	}
	if _, err = cuda.Open(1000); err == nil || !regexp.MustCompile("no GPU 1000|no NVIDIA driver|nvidia-smi").MatchString(err.Error()) {
		t.Errorf("opening GPU 1000 gave the error %v", err)
	}
}
