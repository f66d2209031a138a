package gpu

import (
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// combines reports whether the teams can lessen what leaves their GPUs.
func (t *team) combines(op *coll.Call) bool {
	switch {
	case t.teamOf == nil || op.Op != 0 && t.session.Comm.Config().Reproducible:
		return false
	case op.Operation == plan.AllGather || op.Operation == plan.ReduceScatter:
		return t.contiguous
	}
	return !op.Operation.HasBlocks()
}

// leastRailBytes is what another rail is worth: less crosses a network in about the time of its latency.
const leastRailBytes = 32 << 10

// combine runs a call window by window, in three steps. Each team combines its sources, in the scratch memory of as
// many local ranks as there are rails. Each of those relays its share, with the local ranks of that place in the other
// teams. Then each team takes its results from there. Sums stay wide until they are complete.
func (t *team) combine(st state, sig coll.Signature, op *coll.Call) {
	all, wide := coll.PassOf(&op.Request, t.session.Comm.Size()), op.Type
	if op.Op != 0 {
		wide = op.Type.Partial(op.Op)
	}
	all.Rails = min(all.Elements(coll.Everything)*wide.Size()/leastRailBytes+1, t.rails)
	inward, outward := all, all
	inward.Inward, inward.Spec, outward.Spec.In = true, kernels.Spec{In: op.Type, Out: wide, Op: op.Op}, wide
	var finish *reduce.Spec
	if op.Operation == plan.AllReduce && wide != op.Type && op.Count*wide.Size() >= leastRailBytes {
		finish = &reduce.Spec{Type: op.Type, Op: op.Op, Divide: all.Spec.Divide}
		outward.Spec = kernels.Spec{In: op.Type, Out: op.Type}
	}
	length := all.LengthFor(2*t.session.Device.StagingBytes, wide.Size()) * all.Rails
	t.inWindows(st, sig, op, &inward, &outward, length, func(rail coll.Window, middle mem.Region) {
		among := t.alongRail(&all, wide, rail, middle)
		among.Finish = finish
		t.session.relay.Collective(st.State, t.rail, sig, among)
	})
}

// inWindows runs two passes on each window of a length. Between them, the owners of rails have their shares in middle.
func (t *team) inWindows(st state, sig coll.Signature, op *coll.Call, inward, outward *coll.Pass, length int,
	between func(rail coll.Window, middle mem.Region),
) {
	all, last := inward.Window, outward.Last
	for i := 0; i < all.Parts(length) && !st.Failed(); i++ {
		used := st.Used()
		inward.Window = all.Part(i, length)
		outward.Window, outward.Last = inward.Window, last && i+1 == all.Parts(length)
		var middle mem.Region
		if t.Me < inward.Rails {
			middle = st.TakeScratch(inward.Elements(inward.Rail(t.Me)) * inward.Spec.Out.Size())
		}
		if t.run(st, sig, inward, middle, op.Src); t.Me < inward.Rails {
			between(inward.Rail(t.Me), middle)
		}
		t.run(st, sig, outward, op.Dst, middle)
		st.Rewind(used)
	}
}

// alongRail returns a rail's part of a call, in place in middle.
func (t *team) alongRail(op *coll.Pass, typ elem.Type, rail coll.Window, middle mem.Region) *coll.Call {
	r := plan.Request{Operation: op.Operation, Type: typ, Op: op.Op, Root: t.teamOf[op.Root], Count: rail.Clip(op.Count)}
	if r.Op == elem.Avg {
		r.Op = elem.Sum
	}
	if !op.Operation.HasBlocks() {
		return &coll.Call{Request: r, Dst: middle, Src: middle}
	}
	r.Uneven, r.Count, r.Counts = true, 0, make([]int, t.rail.Size())
	for rank, team := range t.teamOf {
		r.Counts[team] += rail.Clip(op.CountOf(rank))
	}
	me, among := t.rail.Rank(), coll.PassOf(&r, t.rail.Size())
	own := middle.Slice(among.Before(me, coll.Everything)*typ.Size(), r.Counts[me]*typ.Size())
	if op.Operation == plan.AllGather {
		return &coll.Call{Request: r, Dst: middle, Src: own}
	}
	return &coll.Call{Request: r, Dst: own, Src: middle}
}
