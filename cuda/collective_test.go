//go:build linux && !tutti_static

package cuda_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// A call is one collective, whose result is compared with that of the host's kernels.
type call struct {
	operation plan.Operation
	typ       elem.Type
	op        elem.Op
	count     int // of a block; uneven blocks vary around it
	root      int
	uneven    bool
	inPlace   bool
	shift     int // bytes by which the buffers are misaligned
	replays   int // of a graph that captures it; zero for an ordinary call
}

// block returns the elements that one rank has for another.
func (c call) block(from, to int) int {
	switch {
	case !c.uneven:
		return c.count
	case c.operation == plan.AllGather || c.operation == plan.Gather:
		to = 0
	case c.operation != plan.AllToAll:
		from = 0
	}
	return c.count * ((from + to + 1) % 3)
}

// parts returns the lengths of the blocks of a rank's dst and src.
func (c call) parts(rank, size int) (dst, src []int) {
	dst = filled(size, func(i int) int { return c.block(i, rank) })
	src = filled(size, func(i int) int { return c.block(rank, i) })
	switch c.operation {
	case plan.AllGather, plan.Gather:
		return dst, src[:1]
	case plan.ReduceScatter, plan.Scatter:
		return dst[:1], src
	case plan.AllToAll:
		return dst, src
	}
	return dst[:1], src[:1]
}

func sum(counts []int) (total int) {
	for _, n := range counts {
		total += n
	}
	return total
}

// source returns a rank's data. Unless wild, its floats have the same sums and products in any order.
func (c call) source(rank, size int, wild bool) []byte {
	_, parts := c.parts(rank, size)
	data := make([]byte, sum(parts)*c.typ.Size())
	random := rand.NewChaCha8([32]byte{byte(rank), byte(c.typ), byte(c.op), byte(c.count)})
	random.Read(data)
	specials := []float64{0, math.Copysign(0, -1), math.Inf(1), math.Inf(-1), math.NaN(), 1e-42, 5e-324, 65504, 1}
	for i, rng := 0, rand.New(random); i < len(data) && c.op != 0; i += c.typ.Size() {
		switch choice := rng.IntN(4); {
		case c.typ == elem.Bool:
			data[i] &= 1
		case !c.typ.Float():
		case !wild && c.op == elem.Prod:
			putFloat(data[i:], c.typ, float64(rng.IntN(120)-60))
		case !wild:
			putFloat(data[i:], c.typ, float64(rng.IntN(4000)-2000))
		case choice == 0:
			putFloat(data[i:], c.typ, specials[rng.IntN(len(specials))])
		case choice > 1:
			putFloat(data[i:], c.typ, rng.NormFloat64())
		}
	}
	return data
}

func putFloat(b []byte, t elem.Type, x float64) {
	switch f := float32(x); t {
	case elem.Float8E4M3:
		b[0] = elem.Float8E4M3Bits(f)
	case elem.Float8E5M2:
		b[0] = elem.Float8E5M2Bits(f)
	case elem.Float16:
		binary.LittleEndian.PutUint16(b, elem.Float16Bits(f))
	case elem.BFloat16:
		binary.LittleEndian.PutUint16(b, elem.BFloat16Bits(f))
	case elem.Float32:
		binary.LittleEndian.PutUint32(b, math.Float32bits(f))
	default:
		binary.LittleEndian.PutUint64(b, math.Float64bits(x))
	}
}

// result returns what a rank's dst must hold, or nil if the call leaves it alone.
func (c call) result(rank int, sources [][]byte) (want []byte) {
	if rank != c.root && (c.operation == plan.Reduce || c.operation == plan.Gather) {
		return nil
	}
	var blocks []reduce.Source
	for from, data := range sources {
		if _, parts := c.parts(from, len(sources)); len(parts) > 1 {
			data = data[sum(parts[:rank])*c.typ.Size():][:parts[rank]*c.typ.Size()]
		}
		blocks, want = append(blocks, reduce.Source{Data: data}), append(want, data...)
	}
	switch {
	case c.operation == plan.Broadcast || c.operation == plan.Scatter:
		return blocks[c.root].Data
	case c.op != 0:
		want = want[:len(blocks[0].Data)]
		reduce.Fold(reduce.Spec{Type: c.typ, Op: c.op, Divide: len(sources)}, [][]byte{want}, blocks, len(want)/c.typ.Size())
	}
	return want
}

func (c call) make(r *rank, dst, src tutti.Buffer) error {
	if c.op > elem.Avg { // only other bindings have those
		request := plan.Request{Operation: c.operation, Op: c.op, Root: c.root}
		own, inner := comm.Call{Request: request, Dst: bridge.View(dst), Src: bridge.View(src)}, bridge.Engine(r.Comm)
		if err := inner.Check(&own); err != nil {
			return err
		}
		return inner.Collective(r.ctx, &own)
	}
	op := tutti.Op(c.op)
	dstParts, srcParts := c.parts(r.Rank(), r.Size())
	calls := map[plan.Operation][2]func() error{
		plan.Broadcast: {func() error { return r.Broadcast(r.ctx, dst, c.root) }},
		plan.AllReduce: {func() error { return r.AllReduce(r.ctx, dst, src, op) }},
		plan.Reduce:    {func() error { return r.Reduce(r.ctx, dst, src, op, c.root) }},
		plan.ReduceScatter: {
			func() error { return r.ReduceScatter(r.ctx, dst, src, op) },
			func() error { return r.ReduceScatterV(r.ctx, dst, src, op, srcParts) },
		},
		plan.AllGather: {
			func() error { return r.AllGather(r.ctx, dst, src) },
			func() error { return r.AllGatherV(r.ctx, dst, src, dstParts) },
		},
		plan.AllToAll: {
			func() error { return r.AllToAll(r.ctx, dst, src) },
			func() error { return r.AllToAllV(r.ctx, dst, src, dstParts, srcParts) },
		},
		plan.Gather: {
			func() error { return r.Gather(r.ctx, dst, src, c.root) },
			func() error { return r.GatherV(r.ctx, dst, src, dstParts, c.root) },
		},
		plan.Scatter: {
			func() error { return r.Scatter(r.ctx, dst, src, c.root) },
			func() error { return r.ScatterV(r.ctx, dst, src, srcParts, c.root) },
		},
	}
	if c.uneven {
		return calls[c.operation][1]()
	}
	return calls[c.operation][0]()
}

// plan returns memory that holds the call's buffers, before and after it, and a function that makes the call there.
func (c call) plan(r *rank) (image, want []byte, do func(space tutti.Buffer)) {
	me, size, width := r.Rank(), r.Size(), c.typ.Size()
	sources := filled(size, func(rank int) []byte { return c.source(rank, size, r.inRankOrder()) })
	dstParts, srcParts := c.parts(me, size)
	const margin = 256
	srcAt := margin + c.shift
	dstAt := srcAt + (sum(srcParts)*width/margin+2)*margin
	if c.inPlace || c.operation == plan.Broadcast {
		if dstAt = srcAt; len(dstParts) > len(srcParts) {
			srcAt += sum(dstParts[:me]) * width
		} else if len(srcParts) > len(dstParts) {
			dstAt += sum(srcParts[:me]) * width
		}
	}
	image = bytes.Repeat([]byte{0xA5}, max(dstAt+sum(dstParts)*width, srcAt+len(sources[me]))+margin)
	copy(image[srcAt:], sources[me])
	want = slices.Clone(image)
	copy(want[dstAt:], c.result(me, sources))
	return image, want, func(space tutti.Buffer) {
		if err := c.make(r, r.view(space, dstAt, sum(dstParts), c.typ), r.view(space, srcAt, sum(srcParts), c.typ)); err != nil {
			r.Fatalf("rank %d: %+v: %v", me, c, err)
		}
	}
}

// check makes the call in space, and compares all of that, so that it also finds stray writes.
func (c call) check(r *rank, space tutti.Buffer) {
	r.Helper()
	image, want, do := c.plan(r)
	space = space.Slice(0, len(image))
	call := func() { do(space) }
	if c.replays > 0 {
		graph := r.capture(call)
		defer graph.Destroy()
		call = func() { graph.Launch(r.handle()) }
	}
	for range max(c.replays, 1) {
		r.must(cuda.Copy(r.ctx, space, tutti.Of(image)))
		if call(); !bytes.Equal(download[uint8](r, space), want) {
			expect(r, fmt.Sprintf("%v %v %v %+v", c.operation, c.typ, c.op, c), space, want...)
		}
	}
}

func (r *rank) space(bytes int) tutti.Buffer {
	b, err := cuda.Alloc[uint8](r.stream, bytes)
	r.must(err)
	return b
}

// calls returns each form of each collective.
func calls(typ elem.Type, op elem.Op, count, size int) (list []call) {
	for operation := plan.Broadcast; operation <= plan.Scatter; operation++ {
		for form := range 4 {
			c := call{operation: operation, typ: typ, count: count, inPlace: form&1 != 0, uneven: form&2 != 0}
			if c.uneven && operation <= plan.Reduce {
				continue
			}
			if operation >= plan.AllReduce && operation <= plan.ReduceScatter {
				c.op = op
			}
			if operation == plan.Broadcast || operation == plan.Reduce || operation >= plan.Gather {
				c.root = (form + 1) % size
			}
			c.shift = form % 3 * typ.Size()
			list = append(list, c)
		}
	}
	return list
}

func TestCollectives(t *testing.T) {
	run(t, layouts, oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range slices.Concat(
			calls(elem.Float32, elem.Sum, 1031, r.Size()), calls(elem.BFloat16, elem.Avg, 77, r.Size()),
			calls(elem.Int8, elem.Avg, 1, r.Size()), calls(elem.Int64, elem.Max, 0, r.Size()),
		) {
			c.check(r, space)
		}
		r.must(cuda.Free(space))
	})
}

// Calls of many pieces go round the slots of a relay, and are more than one sweep of a grid.
func TestLongCollectives(t *testing.T) {
	if testing.Short() {
		t.Skip("moves hundreds of megabytes")
	}
	list := []layout{hosts}
	if gputest.Real() {
		list = []layout{goroutines, twoProcesses, peers, localPeers, teams, hosts}
	}
	run(t, list, oneQueue(true), func(r *rank) {
		count := 1<<19 + 3
		if gputest.Real() {
			count = 1<<21/r.Size() + 3
		}
		space := r.space(2*3*r.Size()*count*8 + 4096)
		for _, c := range calls(elem.Int64, elem.Sum, count, r.Size()) {
			if c.inPlace != c.uneven && (gputest.Real() || c.operation == plan.ReduceScatter && c.inPlace || c.operation == plan.Gather && c.uneven) {
				c.check(r, space)
			}
		}
		r.must(cuda.Free(space))
	})
}

func TestTypesAndReductions(t *testing.T) {
	count := 259
	if gputest.Real() {
		count = 40003
	}
	run(t, []layout{alone, goroutines, twoProcesses, localTeams, localPeers}, oneQueue(true), func(r *rank) {
		space := r.space(1 << 20)
		for typ := elem.Int8; typ <= elem.LastType; typ++ {
			for op := elem.Sum; op <= elem.LastOp; op++ {
				if op.Takes(typ) {
					call{operation: plan.AllReduce, typ: typ, op: op, count: count}.check(r, space)
					call{operation: plan.AllReduce, typ: typ, op: op, count: 37, shift: int(op), inPlace: true}.check(r, space)
				}
			}
		}
		r.must(cuda.Free(space))
	})
}

func TestReproducibleAcrossTeams(t *testing.T) {
	t.Setenv("TUTTI_REPRODUCIBLE", "1")
	run(t, []layout{localTeams}, oneQueue(true), func(r *rank) {
		call{operation: plan.AllReduce, typ: elem.Float32, op: elem.Sum, count: 5000}.check(r, r.space(1<<20))
	})
}

func TestUnexportableMemory(t *testing.T) {
	run(t, []layout{twoProcesses, localPeers, teams}, oneQueue(true), func(r *rank) {
		const size = 1 << 20
		space := r.space(size)
		if r.Rank() != 2 {
			var err error
			space, err = r.stream.Wrap(gputest.Unexportable(r, r.driver, r.handle(), size), size, tutti.TypeOf[uint8]())
			r.must(err)
		}
		for _, c := range calls(elem.Float16, elem.Sum, 1001, r.Size()) {
			c.check(r, space)
		}
	})
}

func TestOver4GiB(t *testing.T) {
	if !gputest.Real() || testing.Short() {
		t.Skip("needs a GPU, and 9 GiB on it")
	}
	run(t, []layout{twoProcesses}, oneQueue(true), func(r *rank) {
		const n = 1<<32 + 5
		b := r.space(n)
		for _, at := range []int{0, 1 << 31, n - 2} {
			r.must(cuda.Copy(r.ctx, b.Slice(at, at+2), tutti.Of([]uint8{1, uint8(r.Rank())})))
		}
		r.must(r.AllReduce(r.ctx, b, b, tutti.Sum))
		for _, at := range []int{0, 1 << 31, n - 2} {
			expect[uint8](r, fmt.Sprint("at ", at), b.Slice(at, at+2), 2, 1)
		}
		r.must(cuda.Free(b))
	})
}
