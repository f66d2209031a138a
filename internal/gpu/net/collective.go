package net

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// pieceBytes returns the most that goes to the network at once, among so many ranks. Between two ranks on loopback,
// pieces of 4, 2 and 1 MiB took 158, 150 and 137 ms for 256 MiB; but more pieces fill the driver's queue sooner, and
// a call that finds it full must wait.
func pieceBytes(ranks int) int { return min(ranks, 16) << 20 }

// depth is how many pieces are under way: one leaves the GPU, one crosses the network, and one returns.
const depth = 3

// A pipeline runs a collective as a series of the host's own, each on one piece of every block. The stream copies a
// piece to pinned memory and pushes a trigger, and copies the result back once that trigger is done.
type pipeline struct {
	plan.Request
	net      *comm.Comm
	step     int // the elements that a piece takes from a block
	dst, src side
	finish   *reduce.Spec
}

// A side is one buffer of a pipeline: its blocks, and room for a piece of them in each of the slots.
type side struct {
	addr   driver.Ptr
	counts []int
	size   int // of an element
	room   int // bytes
	pinned []byte
	at     driver.Ptr // of pinned
}

// Collective queues one among the ranks of net.
func (n *Relay) Collective(st *stream.State, net *comm.Comm, sig coll.Signature, op *coll.Call) {
	if st.IsCaptured() { // a rank that is not capturing would otherwise wait for ever
		if !st.AwaitCollectives() || !st.Check(n.agree(st.Ctx, net, sig)) {
			return
		}
		net = n.replayed(net)
	}
	r := newPipeline(net, op)
	longest := max(r.Count, 1)
	for _, n := range r.Counts {
		longest = max(longest, n)
	}
	pieces := (longest + r.step - 1) / r.step
	for _, s := range []*side{&r.dst, &r.src} {
		s.room = r.bytes(s, 0)
		s.pinned, s.at = st.TakePinned(min(pieces, depth) * s.room)
	}
	handle := func(ctx context.Context, t stream.Trigger) error {
		if t.A == 0 {
			if err := n.agree(ctx, net, sig); err != nil {
				return err
			}
		}
		return r.run(ctx, int(t.A))
	}
	if !st.Assign(stream.Task{Triggers: pieces, Handle: handle}) {
		return
	}
	var done [depth]stream.FlagValue
	overlaps := pieces > depth && !st.IsCaptured() && n.session.Device.Server == nil && r.dst.room > 0 && r.src.room > 0
	for piece := 0; piece < pieces+depth && !st.Failed(); piece++ {
		if back := piece - depth; back >= 0 {
			copyBack := func() {
				st.Wait(done[back%depth].Flag, done[back%depth].Value)
				r.parts(&r.dst, back, func(gpu, host driver.Ptr, bytes int) { st.Copy(gpu, host, bytes) })
			}
			if overlaps {
				st.Beside(copyBack)
				st.Wait(done[back%depth].Flag, done[back%depth].Value)
			} else {
				copyBack()
			}
		}
		if piece < pieces {
			r.parts(&r.src, piece, func(gpu, host driver.Ptr, bytes int) { st.Load(host, op.Src, int(gpu-op.Src.Addr), bytes) })
		}
		if overlaps { // before the host fills that slot again, or the call ends
			st.AwaitBeside()
		}
		if piece < pieces {
			done[piece%depth] = st.Handled(st.Push(stream.Trigger{A: uint64(piece)}))
		}
	}
}

func newPipeline(net *comm.Comm, op *coll.Call) *pipeline {
	r := &pipeline{Request: op.Request, net: net, finish: op.Finish}
	r.dst, r.src = side{addr: op.Dst.Addr, size: r.Type.Size()}, side{addr: op.Src.Addr, size: r.Type.Size()}
	if r.finish != nil { // in place, a piece of the results then lies over sources that have left
		r.dst.size = r.finish.Type.Size()
	}
	r.InPlace = false
	every, ranks := r.Counts, net.Size()
	if !r.Operation.HasBlocks() {
		ranks = 1
	}
	if !r.Uneven {
		every = slices.Repeat([]int{r.Count}, ranks)
	}
	r.step = max(pieceBytes(net.Size())/r.Type.Size()/ranks, 1)
	dst, src := r.Operation.Extents(net.Rank() == r.Root)
	if r.Operation == plan.Broadcast && src != plan.Unused {
		dst = plan.Unused
	}
	own := every[net.Rank()%ranks:][:1]
	counts := [...][]int{plan.Unused: nil, plan.OneBlock: own, plan.AllBlocks: every}
	r.dst.counts, r.src.counts = counts[dst], counts[src]
	return r
}

// clip returns how many of a block's elements are in a piece.
func (r *pipeline) clip(count, piece int) int { return min(max(count-piece*r.step, 0), r.step) }

func (r *pipeline) bytes(s *side, piece int) (sum int) {
	for _, n := range s.counts {
		sum += r.clip(n, piece) * s.size
	}
	return sum
}

// parts visits a piece's part of each block, with its addresses on the GPU and in the piece's slot.
func (r *pipeline) parts(s *side, piece int, visit func(gpu, host driver.Ptr, bytes int)) {
	size := s.size
	gpu, host := s.addr+driver.Ptr(piece*r.step*size), s.at+driver.Ptr(piece%depth*s.room)
	for _, n := range s.counts {
		bytes := r.clip(n, piece) * size
		visit(gpu, host, bytes)
		gpu, host = gpu+driver.Ptr(n*size), host+driver.Ptr(bytes)
	}
}

// run is the host's collective on one piece.
func (r *pipeline) run(ctx context.Context, piece int) error {
	dst, src := r.dst.pinned[piece%depth*r.dst.room:][:r.bytes(&r.dst, piece)], r.src.pinned[piece%depth*r.src.room:][:r.bytes(&r.src, piece)]
	if r.finish != nil {
		return r.narrow(ctx, dst, src)
	}
	call := comm.Call{Request: r.Request, Dst: buffer.FromBytes(dst, r.Type), Src: buffer.FromBytes(src, r.Type)}
	call.Count, call.Counts = r.clip(r.Count, piece), nil
	for _, n := range r.Counts {
		call.Counts = append(call.Counts, r.clip(n, piece))
	}
	if r.Operation == plan.Broadcast && r.dst.counts == nil {
		call.Dst, call.Src = call.Src, call.Dst
	}
	return r.net.Collective(ctx, &call)
}

// narrow is an all-reduce in its two halves. Each rank rounds its share of the sums between them, so that the second
// half carries the narrow type.
func (r *pipeline) narrow(ctx context.Context, dst, src []byte) error {
	count, ranks, me := len(src)/r.src.size, r.net.Size(), r.net.Rank()
	counts := make([]int, ranks)
	for i := range counts {
		counts[i] = (i+1)*count/ranks - i*count/ranks
	}
	at := me * count / ranks
	sums, results := src[at*r.src.size:][:counts[me]*r.src.size], dst[at*r.dst.size:][:counts[me]*r.dst.size]
	request := plan.Request{Operation: plan.ReduceScatter, Type: r.Type, Op: r.Op, Uneven: true, Counts: counts, InPlace: true}
	if err := r.net.Collective(ctx, &comm.Call{Request: request, Dst: buffer.FromBytes(sums, r.Type), Src: buffer.FromBytes(src, r.Type)}); err != nil {
		return err
	}
	reduce.Fold(*r.finish, [][]byte{results}, []reduce.Source{{Data: sums, Wide: true}}, counts[me])
	request.Operation, request.Type, request.Op = plan.AllGather, r.finish.Type, 0
	return r.net.Collective(ctx, &comm.Call{Request: request, Dst: buffer.FromBytes(dst, request.Type), Src: buffer.FromBytes(results, request.Type)})
}
