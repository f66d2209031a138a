//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"
	"weak"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/plan"
)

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
			if round%4 == 0 {
				r.must(cuda.Free(b))
			} else {
				r.must(r.driver.Free(cuda.Addr(b))) // as another library would
			}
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
	twoGPUs := layout{name: "2gpus", processes: []int{0, 1}, gpus: []int{0, 1}}
	run(t, []layout{twoProcesses, twoGPUs, hosts}, oneQueue(true), func(r *rank) {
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

// The stream is never synchronized by tutti, as none of PyTorch's is.
func TestStreamsForgetClosedCommunicators(t *testing.T) {
	run(t, []layout{alone}, oneQueue(true), func(r *rank) {
		b := upload[int32](r, 1)
		use := func() weak.Pointer[gpu.Session] {
			c, err := r.Split(r.ctx, 0, 0)
			r.must(err)
			r.must(c.AllReduce(r.ctx, b, b, tutti.Sum))
			session, err := cuda.Inner(r.stream).SessionOf(bridge.Engine(c))
			r.must(cmp.Or(err, c.Close()))
			return weak.Make(session)
		}
		first := use()
		use()
		r.eventually("the first is collected", func() bool { runtime.GC(); return first.Value() == nil })
	})
}

// Rank 0 runs the kernels, so it has rank 1's buffers mapped. Rank 1 frees them all, as a framework does that empties
// its cache. Meanwhile a stream of rank 0 waits for a message that comes only after the next call.
func TestFreeingWhileAStreamWaits(t *testing.T) {
	run(t, []layout{twoProcesses}, oneQueue(false), func(host *rank) {
		spareComm, err := host.Split(host.ctx, 0, 0)
		host.must(err)
		host.apart(func(r *rank) {
			b, spare, other := upload[int32](r, 1), r.space(4<<20), r.newStream()
			message, err := cuda.Alloc[int32](other, 1)
			r.must(err)
			r.must(r.outcome(spareComm.AllReduce(r.ctx, b, b, tutti.Max)))
			r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Max)))
			sum := func(b tutti.Buffer) {
				host.inTurn(true, func() { r.must(r.AllReduce(r.ctx, b, b, tutti.Sum)) })
				r.must(r.stream.Sync(r.ctx))
			}
			cache := filled(20, func(int) tutti.Buffer { return r.space(2 << 20) })
			for _, block := range cache {
				sum(block.Slice(0, 1))
			}
			fake, _ := r.driver.(*gputest.Fake)
			var before int
			if r.Rank() == 0 {
				if fake != nil {
					before = fake.Blocks()
				}
				r.must(r.Recv(r.ctx, message, 1, 0))
				r.must(cuda.Free(spare))
				r.refused(cuda.Free(spare), "has been freed")
			} else {
				for _, block := range cache {
					r.must(r.driver.Free(cuda.Addr(block)))
				}
				b = r.view(r.space(2<<20), 0, 1, elem.Int32) // where one of those was, and is still mapped
				r.must(cuda.Copy(r.ctx, b, tutti.Of([]int32{1})))
			}
			r.must(spareComm.Close())
			if sum(b); r.Rank() == 1 {
				r.must(r.Send(r.ctx, b, 0, 0))
				return
			}
			expect[int32](r, "the message", message, 2)
			if r.must(other.Close()); fake != nil && fake.Blocks() > before-len(cache) {
				r.Errorf("%d blocks of %d are left, after %d were freed", fake.Blocks(), before, len(cache))
			}
		})
	})
}

// The longer sums take two passes among GPUs of their own.
func TestMemoryOfAnotherGPUIsStaged(t *testing.T) {
	if gputest.Real() {
		t.Skip("needs two GPUs")
	}
	run(t, withPieces(64<<10, goroutines, twoProcesses, distinct), oneQueue(true), func(r *rank) {
		space := r.space(4 << 20)
		if r.Rank() > 0 {
			r.driver.(*gputest.Fake).OnAnotherGPU(cuda.Addr(space))
		}
		for _, c := range calls(elem.Int32, elem.Sum, 9001, r.Size()) {
			if c.operation <= plan.Reduce && c.inPlace && r.gpus != nil {
				c.count = 300_001
			}
			c.check(r, space)
		}
	})
}

func TestScratchForAnotherGPUIsBounded(t *testing.T) {
	if gputest.Real() {
		t.Skip("needs two GPUs")
	}
	twoGPUs := layout{name: "2gpus", processes: []int{0, 1}, gpus: []int{0, 1}}
	run(t, withPieces(256<<10, twoGPUs), oneQueue(false), func(r *rank) {
		const count = 3 << 20
		fake, peer := r.driver.(*gputest.Fake), 1-r.Rank()
		data := func(rank int) []int32 { return filled(count, func(i int) int32 { return int32(rank<<24 | i) }) }
		in, out := upload(r, data(r.Rank())...), upload(r, data(r.Rank())...)
		fake.OnAnotherGPU(cuda.Addr(in))
		fake.OnAnotherGPU(cuda.Addr(out))
		before := fake.Allocated()
		r.must(r.AllReduce(r.ctx, in, out, tutti.Max))
		expect(r, "the maximum", in, data(1)...)
		graph := r.capture(func() {
			r.must(r.Exchange(r.ctx, []tutti.Message{{Buf: in, Peer: peer}}, []tutti.Message{{Buf: out, Peer: peer}}))
		})
		defer graph.Destroy()
		graph.Launch(r.handle())
		if expect(r, "the message", in, data(peer)...); fake.Allocated()-before >= 4*count {
			r.Errorf("calls of %d bytes took %d more", 4*count, fake.Allocated()-before)
		}
	})
}

// eventually waits for what tutti does in the background.
func (r *rank) eventually(what string, done func() bool) {
	for r.Helper(); !done(); time.Sleep(10 * time.Millisecond) {
		if r.ctx.Err() != nil {
			r.Fatalf("rank %d has waited in vain until %s", r.Rank(), what)
		}
	}
}

func TestFreedMemoryIsUnmappedWithoutACall(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake counts its memory")
	}
	t.Parallel()
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		const size = 64 << 20
		b, fake := r.space(size), r.driver.(*gputest.Fake)
		r.must(r.outcome(r.AllReduce(r.ctx, b.Slice(0, 1), b.Slice(0, 1), tutti.Sum)))
		r.must(r.driver.Free(cuda.Addr(b))) // as another library would
		r.eventually("the peer's buffer is unmapped", func() bool { bytes, _ := fake.Holdings(); return bytes < size })
		r.must(r.Barrier(r.ctx))
	})
}

func withPieces(bytes int, layouts ...layout) []layout {
	for i := range layouts {
		layouts[i].pieces = bytes
	}
	return layouts
}

// Some ranks' memory is staged, which the others learn only if they run the kernels.
func TestCallsOfManyPieces(t *testing.T) {
	run(t, withPieces(16<<10, twoProcesses, localPeers, peers, teams), oneQueue(true), func(r *rank) {
		const size = 1 << 20
		spaces := [2]tutti.Buffer{r.space(size)}
		spaces[1], _ = r.stream.Wrap(gputest.Unexportable(r, r.driver, r.handle(), size), size, tutti.TypeOf[uint8]())
		for i, c := range calls(elem.BFloat16, elem.Sum, 19001, r.Size()) {
			if i%3 == 0 && slices.Max(r.processes) == r.Size()-1 {
				c.replays = 2
			}
			c.check(r, spaces[min((i+r.Rank())%3, 1)])
		}
	})
}

// unexportable returns values in memory that has to be staged.
func unexportable(r *rank, values []int32) tutti.Buffer {
	b, err := r.stream.Wrap(gputest.Unexportable(r, r.driver, r.handle(), 4*len(values)), len(values), tutti.TypeOf[int32]())
	r.must(err)
	r.must(cuda.Copy(r.ctx, b, tutti.Of(values)))
	return b
}

// The first rank has one exchange, and the last takes its messages one by one, backwards. Either may call first.
func TestMessagesOfManyPieces(t *testing.T) {
	twoGPUs := layout{name: "2gpus", processes: []int{0, 1}, gpus: []int{0, 1}}
	separate := layout{name: "2servers", processes: []int{0, 1}, servers: []int{1, 2}}
	run(t, withPieces(16<<10, twoProcesses, hosts, twoGPUs, separate, mixed), oneQueue(false), func(r *rank) {
		const count, messages = 20_003, 3
		me, last := r.Rank(), r.Size()-1
		r.must(r.outcome(r.Broadcast(r.ctx, upload[int32](r, 0), 0)))
		buffer := unexportable
		if r.servers != nil {
			buffer = func(r *rank, values []int32) tutti.Buffer { return upload(r, values...) }
		}
		for round := range 3 {
			data := func(i int) []int32 { return filled(count+i, func(k int) int32 { return int32(round<<24 | i<<20 | k) }) }
			var list []tutti.Message // the first rank receives the first, and sends the others
			for i := range messages {
				values := data(i)
				if (i == 0) == (me == 0) {
					clear(values)
				}
				list = append(list, tutti.Message{Buf: buffer(r, values), Peer: last - me, Tag: i})
			}
			calls := func() {
				if me == 0 {
					r.must(r.Exchange(r.ctx, list[:1], list[1:]))
				} else if me == last {
					r.must(r.Recv(r.ctx, list[2].Buf, 0, 2))
					r.must(r.Recv(r.ctx, list[1].Buf, 0, 1))
					r.must(r.Send(r.ctx, list[0].Buf, 0, 0))
				}
			}
			switch {
			case r.servers != nil || r.Size() > 2: // such calls wait on the host
				calls()
			case round < 2:
				r.inTurn(round == 1, calls)
			default:
				graph := r.capture(calls)
				graph.Launch(r.handle())
				graph.Launch(r.handle())
				defer graph.Destroy()
			}
			for i := 0; i < messages && me%last == 0; i++ {
				expect(r, fmt.Sprint("round ", round, ", message ", i), list[i].Buf, data(i)...)
			}
		}
	})
}

// The messages are more than the parameters of a kernel hold, and all are staged in pieces.
func TestManyMessagesOfManyPieces(t *testing.T) {
	run(t, withPieces(1<<10, twoProcesses, hosts), oneQueue(false), func(r *rank) {
		const count, messages = 700, 40
		data := func(rank int) []int32 {
			return filled(count*messages, func(i int) int32 { return int32(rank<<20 | i) })
		}
		in, out, peer := unexportable(r, data(2)), unexportable(r, data(r.Rank())), 1-r.Rank()
		parts := func(b tutti.Buffer) []tutti.Message {
			return filled(messages, func(i int) tutti.Message { return tutti.Message{Buf: b.Slice(i*count, (i+1)*count), Peer: peer} })
		}
		r.must(r.Exchange(r.ctx, parts(in), parts(out)))
		expect(r, "the messages", in, data(peer)...)
	})
}

func TestScratchMemoryIsBounded(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the fake counts its memory")
	}
	run(t, withPieces(256<<10, twoProcesses, teams), oneQueue(true), func(r *rank) {
		const size = 12 << 20
		fake := r.driver.(*gputest.Fake)
		b, err := r.stream.Wrap(gputest.Unexportable(r, fake, r.handle(), size), size/4, tutti.TypeOf[float32]())
		r.must(err)
		r.must(r.outcome(r.AllReduce(r.ctx, b.Slice(0, size/16), b.Slice(0, size/16), tutti.Sum)))
		before, _ := fake.Holdings()
		r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
		const half = size / 8
		counts := slices.Repeat([]int{half / r.Size()}, r.Size())
		r.must(r.outcome(r.AllToAllV(r.ctx, b.Slice(0, half), b.Slice(half, 2*half), counts, counts)))
		counts = slices.Repeat([]int{2 * half / r.Size()}, r.Size())
		r.must(r.outcome(r.AllToAllV(r.ctx, b, b, counts, counts)))
		factor := bridge.View(tutti.Of([]float32{2}))
		scaled := comm.Call{Request: plan.Request{Operation: plan.AllReduce, Op: elem.Sum}, Dst: bridge.View(b), Src: bridge.View(b), Factor: &factor}
		r.must(bridge.Engine(r.Comm).Check(&scaled))
		r.must(r.outcome(bridge.Engine(r.Comm).Collective(r.ctx, &scaled)))
		peer := r.Size() - 1 - r.Rank()
		r.must(r.outcome(r.Exchange(r.ctx, []tutti.Message{{Buf: b.Slice(0, half), Peer: peer}}, []tutti.Message{{Buf: b.Slice(half, 2*half), Peer: peer}})))
		if r.Rank() < peer {
			r.must(r.outcome(r.Send(r.ctx, b, peer, 0)))
		} else {
			r.must(r.outcome(r.Recv(r.ctx, b, peer, 0)))
		}
		if after, _ := fake.Holdings(); after-before >= size/2 { // a worker may have mapped its peer's
			r.Errorf("a call of %d bytes took %d more than a quarter of it", size, after-before)
		}
	})
}
