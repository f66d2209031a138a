package gpu

import (
	"context"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// A collective is one call, as this rank sees it. A buffer that does not matter on this rank is empty.
type collective struct {
	plan.Request
	dst, src region
	finish   *reduce.Spec // of a relayed all-reduce, if its results are narrower than its sources
}

// Collective queues a call on s. It is part of comm.Device.
func (s *Stream) Collective(ctx context.Context, c *comm.Comm, call comm.Call) error {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return err
	}
	began := ss.startClock(s)
	op := collective{Request: call.Request}
	dst, src := call.Dst, call.Src
	if call.Operation == plan.Broadcast && c.Rank() == call.Root {
		dst, src = src, dst
	}
	if op.dst, err = s.region("dst", dst); err != nil {
		return s.refuse(c, err)
	}
	if src == dst {
		op.src = op.dst
	} else if op.src, err = s.region("src", src); err != nil {
		return s.refuse(c, err)
	}
	t, err := ss.joinTeam(ctx)
	if err != nil {
		return ss.abort(err)
	}
	l, err := ss.begin(ctx, s, capture, began)
	if err != nil {
		return err
	}
	sig := signatureOf(&op.Request)
	if l.graph == nil {
		l.follow(ss.last)
		t.collective(l, sig, &op)
		ss.last, err = l.end()
		return err
	}
	ss.captures++
	sig.capture = ss.captures
	l.followInGraph(ss.lastCaptured)
	t.collective(l, sig, &op)
	if _, err = l.end(); err == nil {
		capture, err = s.capture()
		ss.lastCaptured = capturedCall{capture, l}
	}
	return err
}

// collective chooses how a call runs; the same way on all ranks.
func (t *team) collective(l *lane, sig signature, op *collective) {
	s := t.session
	alone := len(t.mates) == s.comm.Size()
	if op.Operation == plan.AllToAll && op.InPlace && (op.Uneven || alone && t.party != nil) {
		op.src = l.clone(op.src) // blocks would be overwritten before they are read
	}
	switch {
	case op.Pairwise():
		if alone { // an empty call compares the signatures
			t.run(l, sig, &pass{spec: kernels.Spec{In: elem.Uint8, Out: elem.Uint8}}, region{}, region{})
		} else {
			l.relay(s.data, sig, &collective{Request: plan.Request{Operation: plan.Broadcast, Type: elem.Uint8}})
		}
		transfers := op.transfers(s.comm.Rank())
		if l.flush() && l.check(s.connect(l.ctx, peersOf(transfers))) {
			l.exchangeInRounds(transfers)
		}
	case alone:
		p := t.passOf(op)
		if p.last = true; t.pulls(l) && t.sharesOut(&p) {
			t.pullInTwo(l, sig, &p, op)
		} else {
			t.run(l, sig, &p, op.dst, op.src)
		}
	case t.combines(op):
		t.combine(l, sig, op)
	default:
		l.relay(s.data, sig, op)
	}
}

// passOf returns the one pass in which a team of all ranks would make a call.
func (t *team) passOf(op *collective) pass {
	all := blocksOf(&op.Request)
	return pass{
		shape: shapeOf(op.Operation), spec: t.specOf(op), blocks: all, ranks: t.session.comm.Size(), window: window{0, all.longest()},
		rooted: op.Operation == plan.Broadcast || op.Operation == plan.Scatter, root: op.Root,
	}
}

func (t *team) specOf(op *collective) kernels.Spec {
	spec := kernels.Spec{In: op.Type, Out: op.Type, Op: op.Op}
	if op.Op == elem.Avg {
		spec.Divide = t.session.comm.Size()
	}
	return spec
}

// combines reports whether the teams can lessen what leaves their GPUs.
func (t *team) combines(op *collective) bool {
	switch {
	case t.teamOf == nil || op.Op != 0 && t.session.comm.Config().Reproducible:
		return false
	case op.Operation == plan.AllGather || op.Operation == plan.ReduceScatter:
		return t.contiguous
	}
	return shapeOf(op.Operation) == whole
}

// leastRailBytes is what another rail is worth: less crosses a network in about the time of its latency.
const leastRailBytes = 32 << 10

// combine runs a call window by window, in three steps. Each team combines its sources, in the scratch memory of as
// many mates as there are rails. Each of those relays its share, with the mates of that place in the other teams. Then
// each team takes its results from there. Sums stay wide until they are complete.
func (t *team) combine(l *lane, sig signature, op *collective) {
	all, wide := t.passOf(op), op.Type
	if op.Op != 0 {
		wide = op.Type.Partial(op.Op)
	}
	all.rails = min(all.elements(everything)*wide.Size()/leastRailBytes+1, t.rails)
	inward, outward := all, all
	inward.inward, inward.spec, outward.spec.In = true, kernels.Spec{In: op.Type, Out: wide, Op: op.Op}, wide
	var finish *reduce.Spec
	switch {
	case op.Operation == plan.AllGather:
		outward.shape = blockwise
	case op.Operation == plan.ReduceScatter:
		inward.shape = blockwise
	case op.Operation == plan.AllReduce && wide != op.Type && all.blocks.count*wide.Size() >= leastRailBytes:
		finish = &reduce.Spec{Type: op.Type, Op: op.Op, Divide: all.spec.Divide}
		outward.spec = kernels.Spec{In: op.Type, Out: op.Type}
	}
	length := all.lengthFor(2*t.session.device.StagingBytes, wide.Size()) * all.rails
	t.inWindows(l, sig, op, &inward, &outward, length, func(rail window, middle region) {
		among := t.alongRail(op, wide, rail, middle)
		among.finish = finish
		l.relay(t.rail, sig, among)
	})
}

// inWindows runs two passes on each window of a length. Between them, the owners of rails have their shares in middle.
func (t *team) inWindows(l *lane, sig signature, op *collective, inward, outward *pass, length int, between func(rail window, middle region)) {
	all, last := inward.window, outward.last
	for i := 0; i < all.parts(length) && l.err == nil; i++ {
		scratch, pinned := l.scratch.cursor, l.pinned.cursor
		inward.window = all.part(i, length)
		outward.window, outward.last = inward.window, last && i+1 == all.parts(length)
		var middle region
		if t.me < inward.rails {
			middle = l.takeScratch(inward.elements(inward.rail(t.me)) * inward.spec.Out.Size())
		}
		if t.run(l, sig, inward, middle, op.src); t.me < inward.rails {
			between(inward.rail(t.me), middle)
		}
		t.run(l, sig, outward, op.dst, middle)
		l.scratch.rewind(scratch)
		l.pinned.rewind(pinned)
	}
}

// alongRail returns a rail's part of a call, in place in middle.
func (t *team) alongRail(op *collective, typ elem.Type, rail window, middle region) *collective {
	r := plan.Request{Operation: op.Operation, Type: typ, Op: op.Op, Root: t.teamOf[op.Root], Count: rail.clip(op.Count)}
	if r.Op == elem.Avg {
		r.Op = elem.Sum
	}
	if shapeOf(op.Operation) == whole {
		return &collective{Request: r, dst: middle, src: middle}
	}
	r.Uneven, r.Count, r.Counts = true, 0, make([]int, t.rail.Size())
	for rank, team := range t.teamOf {
		r.Counts[team] += rail.clip(blocksOf(&op.Request).of(rank))
	}
	me := t.rail.Rank()
	own := middle.slice(blocksOf(&r).before(me, everything)*typ.Size(), r.Counts[me]*typ.Size())
	if op.Operation == plan.AllGather {
		return &collective{Request: r, dst: middle, src: own}
	}
	return &collective{Request: r, dst: own, src: middle}
}

// transfers returns the messages of a pairwise call.
func (op *collective) transfers(rank int) (list []transfer) {
	add := func(r region, send bool, first int, counts ...int) {
		for i, offset := 0, 0; i < len(counts); i++ {
			bytes := counts[i] * op.Type.Size()
			list = append(list, transfer{r.slice(offset, bytes), route{first + i, blockTag, send}, payload{count: counts[i], typ: op.Type}})
			offset += bytes
		}
	}
	root := rank == op.Root
	if root && op.Operation != plan.AllToAll {
		op.Count = op.Counts[rank]
	}
	switch op.Operation {
	case plan.AllToAll:
		add(op.dst, false, 0, op.RecvCounts...)
		add(op.src, true, 0, op.Counts...)
	case plan.Gather:
		if add(op.src, true, op.Root, op.Count); root {
			add(op.dst, false, 0, op.Counts...)
		}
	case plan.Scatter:
		if add(op.dst, false, op.Root, op.Count); root {
			add(op.src, true, 0, op.Counts...)
		}
	}
	return list
}
