package gpu

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// Collective queues a call on s. It is part of comm.Device.
func (s *Stream) Collective(ctx context.Context, c *comm.Comm, call comm.Call) (admitted bool, err error) {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return false, err
	}
	began := ss.StartClock(s.Stream)
	op := coll.Call{Request: call.Request}
	dst, src := call.Dst, call.Src
	if call.Operation == plan.Broadcast && c.Rank() == call.Root {
		dst, src = src, dst
	}
	if op.Dst, err = s.Region("dst", dst); err != nil {
		return false, s.Refuse(c, err)
	}
	if src == dst {
		op.Src = op.Dst
	} else if op.Src, err = s.Region("src", src); err != nil {
		return false, s.Refuse(c, err)
	}
	if call.Factor != nil && call.Factor.Device() != nil {
		if _, err := s.Region("the factor", *call.Factor); err != nil {
			return false, s.Refuse(c, err)
		}
	}
	if admitted, err = c.Admit(ctx, &call); err != nil {
		return admitted, err
	}
	t, err := ss.joinTeam(ctx)
	if err != nil {
		return true, ss.Abort(err)
	}
	st, err := ss.Begin(ctx, s.Stream, capture, began)
	if err != nil {
		return true, err
	}
	sig := coll.Signature{Signature: call.Signature()}
	if st.FollowCollectives(); st.IsCaptured() {
		ss.captures++
		if sig.Capture = ss.captures; len(t.LocalRanks) < c.Size() {
			st.FollowLaunches()
		}
	}
	if call.Factor != nil && op.Src.Bytes > 0 {
		st.Scale(op.Src, *call.Factor)
	}
	t.collective(state{st, ss}, sig, &op)
	return true, st.EndCollective()
}

// collective chooses how a call runs; the same way on all ranks.
func (t *team) collective(st state, sig coll.Signature, op *coll.Call) {
	s := t.session
	alone := len(t.LocalRanks) == s.Comm.Size()
	if op.Operation == plan.AllToAll && !op.Uneven && alone && t.serverGroup != nil && op.Src.Bytes > t.longestCopy() {
		op.Counts = slices.Repeat([]int{op.Count}, s.Comm.Size()) // some rank may be in place, which takes rounds
		op.Uneven, op.RecvCounts = true, op.Counts
	}
	switch {
	case op.Pairwise():
		if alone && t.pulls(st) {
			t.compare(st, sig)
		} else if alone { // an empty call compares the signatures
			t.run(st, sig, &coll.Pass{Spec: kernels.Bytes}, mem.Region{}, mem.Region{})
		} else {
			s.relay.Collective(st.State, s.relay.Data, sig, &coll.Call{Request: plan.Request{Operation: plan.Broadcast, Type: elem.Uint8}})
		}
		transfers := op.Transfers(s.Comm.Rank(), s.Comm.Size())
		if st.Flush() && st.Check(s.connect(st.Ctx, peersOf(transfers))) {
			st.exchangeInRounds(transfers, op.InPlace && op.Operation == plan.AllToAll)
		}
	case alone:
		p := coll.PassOf(&op.Request, s.Comm.Size())
		if p.Last = true; t.pulls(st) && t.sharesOut(&p) {
			t.pullInTwo(st, sig, &p, op)
		} else {
			t.run(st, sig, &p, op.Dst, op.Src)
		}
	case t.combines(op):
		t.combine(st, sig, op)
	default:
		s.relay.Collective(st.State, s.relay.Data, sig, op)
	}
}
