package gpu

import (
	"context"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
)

// A collective is one call, as this rank sees it. A buffer that does not matter on this rank is empty.
type collective struct {
	plan.Request
	dst, src region
}

// Collective queues a call on s. It is part of comm.Device.
func (s *Stream) Collective(ctx context.Context, c *comm.Comm, call comm.Call) error {
	ss, err := s.sessionOf(c)
	if err != nil {
		return err
	}
	op := collective{Request: call.Request}
	dst, src := call.Dst, call.Src
	if call.Operation == plan.Broadcast && c.Rank() == call.Root {
		dst, src = src, dst
	}
	if op.dst, err = s.region("dst", dst); err != nil {
		return s.refuse(c, err)
	}
	if op.src, err = s.region("src", src); err != nil {
		return s.refuse(c, err)
	}
	t, err := ss.joinTeam(ctx)
	if err != nil {
		return ss.abort(err)
	}
	l, err := ss.begin(ctx, s)
	if err != nil {
		return err
	}
	l.follow(ss.last)
	t.collective(l, &op)
	ss.last, err = l.end()
	return err
}

// shapeOf returns how an operation's blocks move.
func shapeOf(o plan.Operation) shape {
	switch dst, src := o.Extents(true); {
	case dst == plan.AllBlocks && src == plan.AllBlocks:
		return transpose
	case dst == plan.AllBlocks:
		return collect
	case src == plan.AllBlocks:
		return distribute
	}
	return whole
}

func blocksOf(r *plan.Request) blocks {
	if r.Uneven {
		return blocks{counts: r.Counts}
	}
	return blocks{count: r.Count}
}

// collective chooses how a call runs; the same way on all ranks.
func (t *team) collective(l *lane, op *collective) {
	s, sig := t.session, signatureOf(&op.Request)
	alone := len(t.mates) == s.comm.Size()
	if op.Operation == plan.AllToAll && op.InPlace && (alone || op.Uneven) {
		op.src = l.stage(op.src, false) // blocks would be overwritten before they are read
	}
	switch {
	case op.Pairwise():
		if alone { // an empty call compares the signatures
			t.run(l, sig, pass{spec: kernels.Spec{In: elem.Uint8, Out: elem.Uint8}}, region{}, region{})
		} else {
			l.relay(s.data, sig, &collective{Request: plan.Request{Operation: plan.Broadcast, Type: elem.Uint8}})
		}
		transfers := op.transfers(s.comm.Rank())
		if l.flush() && l.check(s.connect(l.ctx, peersOf(transfers))) {
			l.exchange(transfers)
		}
	case alone:
		t.run(l, sig, pass{shapeOf(op.Operation), t.specOf(op), blocksOf(&op.Request)}, op.dst, op.src)
	case t.combines(op):
		t.combine(l, sig, op)
	default:
		l.relay(s.data, sig, op)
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
	case t.leaders == nil || op.Op != 0 && t.session.comm.Config().Reproducible:
		return false
	case op.Operation == plan.AllGather || op.Operation == plan.ReduceScatter:
		return t.contiguous
	}
	return shapeOf(op.Operation) == whole
}

// combine runs a call in three steps: each team combines its sources in its leader's scratch memory, the leaders
// relay that, and each team takes its results from there. Sums stay wide until the last step.
func (t *team) combine(l *lane, sig signature, op *collective) {
	finish := t.specOf(op)
	if op.Op != 0 {
		finish.In = op.Type.Partial(op.Op)
	}
	all := blocksOf(&op.Request)
	total := blocks{count: op.Count}
	if shapeOf(op.Operation) != whole {
		total.count = all.before(len(t.teamOf))
	}
	inward := pass{whole, kernels.Spec{In: op.Type, Out: finish.In, Op: op.Op}, total}
	outward := pass{whole, finish, total}
	switch op.Operation {
	case plan.AllGather:
		inward.shape, inward.blocks = collect, all
	case plan.ReduceScatter:
		outward.shape, outward.blocks = distribute, all
	}

	var middle region
	if t.me == 0 {
		middle = l.takeScratch(total.count * finish.In.Size())
	}
	t.run(l, sig, inward, middle, op.src)
	if t.me == 0 {
		l.relay(t.leaders, sig, t.amongLeaders(op, finish.In, middle))
	}
	t.run(l, sig, outward, op.dst, middle)
}

// amongLeaders returns the leaders' part of a call, in place in middle.
func (t *team) amongLeaders(op *collective, typ elem.Type, middle region) *collective {
	r := plan.Request{Operation: op.Operation, Type: typ, Op: op.Op, Root: t.teamOf[op.Root], Count: op.Count}
	if r.Op == elem.Avg {
		r.Op = elem.Sum
	}
	if shapeOf(op.Operation) == whole {
		return &collective{r, middle, middle}
	}
	r.Uneven, r.Count, r.Counts = true, 0, make([]int, t.leaders.Size())
	for rank, team := range t.teamOf {
		r.Counts[team] += blocksOf(&op.Request).of(rank)
	}
	me := t.leaders.Rank()
	own := middle.slice(blocksOf(&r).before(me)*typ.Size(), r.Counts[me]*typ.Size())
	if op.Operation == plan.AllGather {
		return &collective{r, middle, own}
	}
	return &collective{r, own, middle}
}

// transfers returns the messages of a pairwise call.
func (op *collective) transfers(rank int) (list []transfer) {
	add := func(r region, send bool, first int, counts ...int) {
		for i, offset := 0, 0; i < len(counts); i++ {
			bytes := counts[i] * op.Type.Size()
			list = append(list, transfer{r.slice(offset, bytes), route{first + i, blockTag, send}, payload{counts[i], op.Type}})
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
