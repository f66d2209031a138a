package gpu

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// pieceBytes returns the most that goes to the network at once, among so many ranks. Between two ranks on loopback,
// pieces of 4, 2 and 1 MiB took 158, 150 and 137 ms for 256 MiB; but more pieces fill the driver's queue sooner, and
// a call that finds it full must wait.
func pieceBytes(ranks int) int { return min(ranks, 16) << 20 }

// depth is how many pieces are under way: one leaves the GPU, one crosses the network, and one returns.
const depth = 3

// A task is the host's part of one call: what the stream's proxy does for each of the call's triggers.
type task struct {
	triggers   int
	handle     func(ctx context.Context, t trigger) error
	collective bool
}

// assign gives the proxy a task, before its triggers are pushed.
func (st *streamState) assign(t task) bool {
	if st.graph != nil {
		st.record(t)
		return st.err == nil
	}
	if st.tasks == nil {
		st.tasks = make(chan task, 256)
		st.session.running.Go(st.proxy)
	}
	if st.await(func() bool { return len(st.tasks) < cap(st.tasks) }) {
		st.tasks <- t
	}
	return st.err == nil
}

// push has the stream push a trigger, and returns the value that the queue's done flag has once it is handled.
func (st *streamState) push(t trigger) uint64 {
	if st.graph != nil {
		return st.pushRecorded(t)
	}
	q, ticket := &st.queue, st.pushed
	if st.pushed++; st.pushed > streamStateSlots {
		st.wait(q.done, st.pushed-streamStateSlots)
	}
	i, lap := q.place(ticket)
	at := q.addr + driver.Ptr(i*slotBytes)
	st.add(driver.FlagOp{Flag: at, Value: t.a | lap})
	st.add(driver.FlagOp{Flag: at + 8, Value: t.b | lap})
	return st.pushed
}

// proxy consumes the stream's queue. It sleeps while it has no task, and ends with the session or its failure.
func (st *streamState) proxy() {
	s, ctx := st.session, context.Background()
	for {
		var next task
		select {
		case next = <-st.tasks:
		case <-s.quit:
			return
		}
		for range next.triggers {
			var t trigger
			err := s.await(ctx, func() (ok bool) { t, ok = st.queue.take(); return ok })
			if err == nil {
				err = next.handle(ctx, t)
			}
			if err != nil {
				s.explain(err) // a rail's communicator numbers the ranks differently
				return
			}
			st.queue.finish()
		}
	}
}

// A relay runs a collective as a series of the host's own, each on one piece of every block. The stream copies a
// piece to pinned memory and pushes a trigger, and copies the result back once that trigger is done.
type relay struct {
	plan.Request
	net      *comm.Comm
	step     int // the elements that a piece takes from a block
	dst, src side
	finish   *reduce.Spec
}

// A side is one buffer of a relay: its blocks, and room for a piece of them in each of the slots.
type side struct {
	addr   driver.Ptr
	counts []int
	size   int // of an element
	room   int // bytes
	pinned []byte
	at     driver.Ptr // of pinned
}

// relay queues a collective among the ranks of net.
func (st *streamState) relay(net *comm.Comm, sig signature, op *collective) {
	s := st.session
	if st.graph != nil { // a rank that is not capturing would otherwise wait for ever
		if !st.await(s.last.passed) || !st.check(s.agree(st.ctx, net, sig)) {
			return
		}
		net = s.replayed(net)
	}
	r := newRelay(net, op)
	longest := max(r.Count, 1)
	for _, n := range r.Counts {
		longest = max(longest, n)
	}
	pieces := (longest + r.step - 1) / r.step
	for _, s := range []*side{&r.dst, &r.src} {
		s.room = r.bytes(s, 0)
		s.pinned, s.at = st.takePinned(min(pieces, depth) * s.room)
	}
	handle := func(ctx context.Context, t trigger) error {
		if t.a == 0 {
			if err := s.agree(ctx, net, sig); err != nil {
				return err
			}
		}
		return r.run(ctx, int(t.a))
	}
	if !st.assign(task{pieces, handle, true}) {
		return
	}
	var done [depth]uint64
	overlaps := pieces > depth && st.graph == nil && s.device.server == nil && r.dst.room > 0 && r.src.room > 0
	for piece := 0; piece < pieces+depth && st.err == nil; piece++ {
		if back := piece - depth; back >= 0 {
			copyBack := func() {
				st.wait(st.queue.done, done[back%depth])
				r.parts(&r.dst, back, func(gpu, host driver.Ptr, bytes int) { st.copy(gpu, host, bytes) })
			}
			if overlaps {
				st.beside(copyBack)
				st.wait(st.queue.done, done[back%depth])
			} else {
				copyBack()
			}
		}
		if piece < pieces {
			r.parts(&r.src, piece, func(gpu, host driver.Ptr, bytes int) { st.load(host, op.src, int(gpu-op.src.Addr), bytes) })
		}
		if overlaps { // before the host fills that slot again, or the call ends
			st.wait(st.returned, st.returning)
		}
		if piece < pieces {
			done[piece%depth] = st.push(trigger{a: uint64(piece)})
		}
	}
}

// beside queues a piece's return on a second stream, so that copies in both directions overlap. Each of its waits has
// a twin on the call's stream, next in the order of queueing, so it is safe on any hardware queue where that is.
func (st *streamState) beside(copyBack func()) {
	if st.returns == 0 && st.err == nil {
		var err error
		st.returns, err = st.driver.NewStream(false)
		st.check(err)
	}
	if st.onReturns = st.flush(); st.onReturns {
		copyBack()
		st.write(st.returned, st.returning+1)
		if st.flush() {
			st.returning++
		}
		st.onReturns = false
	}
}

func newRelay(net *comm.Comm, op *collective) *relay {
	r := &relay{Request: op.Request, net: net, finish: op.finish}
	r.dst, r.src = side{addr: op.dst.Addr, size: r.Type.Size()}, side{addr: op.src.Addr, size: r.Type.Size()}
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
func (r *relay) clip(count, piece int) int { return min(max(count-piece*r.step, 0), r.step) }

func (r *relay) bytes(s *side, piece int) (sum int) {
	for _, n := range s.counts {
		sum += r.clip(n, piece) * s.size
	}
	return sum
}

// parts visits a piece's part of each block, with its addresses on the GPU and in the piece's slot.
func (r *relay) parts(s *side, piece int, visit func(gpu, host driver.Ptr, bytes int)) {
	size := s.size
	gpu, host := s.addr+driver.Ptr(piece*r.step*size), s.at+driver.Ptr(piece%depth*s.room)
	for _, n := range s.counts {
		bytes := r.clip(n, piece) * size
		visit(gpu, host, bytes)
		gpu, host = gpu+driver.Ptr(n*size), host+driver.Ptr(bytes)
	}
}

// run is the host's collective on one piece.
func (r *relay) run(ctx context.Context, piece int) error {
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
func (r *relay) narrow(ctx context.Context, dst, src []byte) error {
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
