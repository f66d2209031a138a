package gpu

import (
	"context"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
)

// A collective is one call, as this rank sees it. A buffer that does not matter on this rank is empty.
type collective struct {
	plan.Request
	dst, src mem.Region
	finish   *reduce.Spec // of a relayed all-reduce, if its results are narrower than its sources
}

// Collective queues a call on s. It is part of comm.Device.
func (s *Stream) Collective(ctx context.Context, c *comm.Comm, call comm.Call) (admitted bool, err error) {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return false, err
	}
	began := ss.startClock(s)
	op := collective{Request: call.Request}
	dst, src := call.Dst, call.Src
	if call.Operation == plan.Broadcast && c.Rank() == call.Root {
		dst, src = src, dst
	}
	if op.dst, err = s.region("dst", dst); err != nil {
		return false, s.refuse(c, err)
	}
	if src == dst {
		op.src = op.dst
	} else if op.src, err = s.region("src", src); err != nil {
		return false, s.refuse(c, err)
	}
	if admitted, err = c.Admit(ctx, &call); err != nil {
		return admitted, err
	}
	return true, ss.collective(ctx, s, capture, began, &op)
}

func (s *session) collective(ctx context.Context, stream *Stream, capture driver.Capture, began time.Time, op *collective) error {
	t, err := s.joinTeam(ctx)
	if err != nil {
		return s.abort(err)
	}
	st, err := s.begin(ctx, stream, capture, began)
	if err != nil {
		return err
	}
	sig := signatureOf(&op.Request)
	if st.graph == nil {
		st.follow(s.last)
		t.collective(st, sig, op)
		s.last, err = st.end()
		return err
	}
	s.captures++
	sig.capture = s.captures
	st.followInGraph(s.lastCaptured)
	t.collective(st, sig, op)
	if _, err = st.end(); err != nil {
		return err
	} else if capture, err = stream.capture(); err != nil {
		return s.abort(err)
	}
	s.lastCaptured = capturedCall{capture, st}
	return nil
}

// collective chooses how a call runs; the same way on all ranks.
func (t *team) collective(st *streamState, sig signature, op *collective) {
	s := t.session
	alone := len(t.LocalRanks) == s.comm.Size()
	if op.Operation == plan.AllToAll && op.InPlace && !op.Uneven && alone && t.serverGroup != nil {
		op.src = st.clone(op.src) // blocks would be overwritten before they are read
	}
	switch {
	case op.Pairwise():
		if alone && t.pulls(st) {
			t.compare(st, sig)
		} else if alone { // an empty call compares the signatures
			t.run(st, sig, &coll.Pass{Spec: kernels.Bytes}, mem.Region{}, mem.Region{})
		} else {
			st.relay(s.data, sig, &collective{Request: plan.Request{Operation: plan.Broadcast, Type: elem.Uint8}})
		}
		transfers := op.transfers(s.comm.Rank(), s.comm.Size())
		if st.flush() && st.check(s.connect(st.ctx, peersOf(transfers))) {
			st.exchangeInRounds(transfers, op.InPlace && op.Operation == plan.AllToAll)
		}
	case alone:
		p := coll.PassOf(&op.Request, s.comm.Size())
		if p.Last = true; t.pulls(st) && t.sharesOut(&p) {
			t.pullInTwo(st, sig, &p, op)
		} else {
			t.run(st, sig, &p, op.dst, op.src)
		}
	case t.combines(op):
		t.combine(st, sig, op)
	default:
		st.relay(s.data, sig, op)
	}
}

// combines reports whether the teams can lessen what leaves their GPUs.
func (t *team) combines(op *collective) bool {
	switch {
	case t.teamOf == nil || op.Op != 0 && t.session.comm.Config().Reproducible:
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
func (t *team) combine(st *streamState, sig signature, op *collective) {
	all, wide := coll.PassOf(&op.Request, t.session.comm.Size()), op.Type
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
	length := all.LengthFor(2*t.session.device.StagingBytes, wide.Size()) * all.Rails
	t.inWindows(st, sig, op, &inward, &outward, length, func(rail coll.Window, middle mem.Region) {
		among := t.alongRail(&all, wide, rail, middle)
		among.finish = finish
		st.relay(t.rail, sig, among)
	})
}

// inWindows runs two passes on each window of a length. Between them, the owners of rails have their shares in middle.
func (t *team) inWindows(st *streamState, sig signature, op *collective, inward, outward *coll.Pass, length int,
	between func(rail coll.Window, middle mem.Region),
) {
	all, last := inward.Window, outward.Last
	for i := 0; i < all.Parts(length) && st.err == nil; i++ {
		scratch, pinned := st.scratch.cursor, st.pinned.cursor
		inward.Window = all.Part(i, length)
		outward.Window, outward.Last = inward.Window, last && i+1 == all.Parts(length)
		var middle mem.Region
		if t.Me < inward.Rails {
			middle = st.takeScratch(inward.Elements(inward.Rail(t.Me)) * inward.Spec.Out.Size())
		}
		if t.run(st, sig, inward, middle, op.src); t.Me < inward.Rails {
			between(inward.Rail(t.Me), middle)
		}
		t.run(st, sig, outward, op.dst, middle)
		st.scratch.rewind(scratch)
		st.pinned.rewind(pinned)
	}
}

// alongRail returns a rail's part of a call, in place in middle.
func (t *team) alongRail(op *coll.Pass, typ elem.Type, rail coll.Window, middle mem.Region) *collective {
	r := plan.Request{Operation: op.Operation, Type: typ, Op: op.Op, Root: t.teamOf[op.Root], Count: rail.Clip(op.Count)}
	if r.Op == elem.Avg {
		r.Op = elem.Sum
	}
	if !op.Operation.HasBlocks() {
		return &collective{Request: r, dst: middle, src: middle}
	}
	r.Uneven, r.Count, r.Counts = true, 0, make([]int, t.rail.Size())
	for rank, team := range t.teamOf {
		r.Counts[team] += rail.Clip(op.CountOf(rank))
	}
	me, among := t.rail.Rank(), coll.PassOf(&r, t.rail.Size())
	own := middle.Slice(among.Before(me, coll.Everything)*typ.Size(), r.Counts[me]*typ.Size())
	if op.Operation == plan.AllGather {
		return &collective{Request: r, dst: middle, src: own}
	}
	return &collective{Request: r, dst: own, src: middle}
}

// transfers returns the messages of a pairwise call.
func (op *collective) transfers(rank, ranks int) (list []transfer) {
	for i, r := range [2]mem.Region{op.dst, op.src} {
		send, offset := i == 1, 0
		for peer := range ranks {
			if send && op.Sends(rank, peer) || !send && op.Sends(peer, rank) {
				count := op.Between(rank, peer, send)
				list = append(list, transfer{r.Slice(offset, count*op.Type.Size()), route{peer, blockTag(&op.Request), send}, payload{count: count, typ: op.Type}})
				offset += count * op.Type.Size()
			}
		}
	}
	return list
}
