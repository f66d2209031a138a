package gpu

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// A transfer is this rank's end of one message.
type transfer struct {
	mem.Region
	route
	payload
}

// A route is a sequence of messages that are matched in order.
type route struct {
	peer, tag int
	send      bool
}

// blockTag marks the messages of a pairwise collective, so that they match no other's. The program's tags are not negative.
func blockTag(r *plan.Request) int { return ^(r.Root<<8 | int(r.Operation)) }

// A payload is what both ends of a message must agree on.
type payload struct {
	count   int
	typ     elem.Type
	capture uint64 // which of its route's captured messages it is, from 1; otherwise zero
}

// An end describes one end of a message, for errors.
type end struct {
	payload
	tag  int
	send bool
}

func (e end) String() string {
	verb := map[bool]string{false: "Recv", true: "Send"}[e.send]
	if e.tag < 0 {
		return fmt.Sprintf("a block to %s of %v x %d on a GPU%s", verb, e.typ, e.count, captured(e.capture))
	}
	return fmt.Sprintf("%s(%v x %d, tag %d) on a GPU%s", verb, e.typ, e.count, e.tag, captured(e.capture))
}

// agreeOn fails the communicator unless the peer's end of t has the same payload.
func (s *session) agreeOn(t *transfer, theirs payload) error {
	if theirs == t.payload || theirs.count == 0 && t.count == 0 && theirs.capture == t.capture {
		return nil
	}
	return s.mismatch(s.comm.Rank(), end{t.payload, t.tag, t.send}, t.peer, end{theirs, t.tag, !t.send})
}

// Exchange queues receives and sends on s. It is part of comm.Device.
func (s *Stream) Exchange(ctx context.Context, c *comm.Comm, recvs, sends []comm.Message) error {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return err
	}
	began := ss.startClock(s)
	transfers, perPeer := make([]transfer, 0, len(recvs)+len(sends)), map[int]int{}
	for i, m := range slices.Concat(recvs, sends) {
		r, err := s.region("a message", m.Buf)
		if err != nil {
			return s.refuse(c, err)
		}
		if perPeer[m.Peer]++; perPeer[m.Peer] > pairEntries {
			return fmt.Errorf("more than %d messages on a GPU are for rank %d; split the exchange", pairEntries, m.Peer)
		}
		transfers = append(transfers, transfer{r, route{m.Peer, m.Tag, i >= len(recvs)}, payload{count: m.Buf.Len(), typ: m.Buf.Type()}})
	}
	c.Mark(recvs, sends)
	ss.requestPairs(transfers)
	if err := ss.connect(ctx, peersOf(transfers)); err != nil {
		return ss.abort(err)
	}
	st, err := ss.begin(ctx, s, capture, began)
	if err != nil {
		return err
	}
	oneWay := len(recvs) == 0 || len(sends) == 0 // so the peer may be waiting for this rank's next call
	if oneWay && st.graph != nil {
		st.graph.awaitLaterCalls()
	}
	if waits := st.exchange(transfers, st.mustNotBlock(transfers)); waits && oneWay {
		st.pacing.on = false
	}
	_, err = st.end()
	return err
}

func peersOf(transfers []transfer) (peers []int) {
	for _, t := range transfers {
		peers = append(peers, t.peer)
	}
	return peers
}

// exchange queues transfers whose peers are connected. All that waits for nobody comes first. It reports whether
// some peer may have yet to call.
func (st *streamState) exchange(transfers []transfer, mustNotBlock bool) (early bool) {
	var near []rendezvous
	var far []transfer
	var served []driver.Part
	var x steps
	s, foreign := st.session, slices.ContainsFunc(transfers, func(t transfer) bool { return t.In.Foreign })
	transfers = st.copyOwn(transfers, &x)
	for _, t := range transfers {
		if st.graph != nil {
			t.capture = s.countCapture(t.route)
		}
		if p := s.pairWith(t.peer); p != nil {
			near = append(near, rendezvous{transfer: t, pair: p})
		} else if p := s.serverGroupWith(t.peer); p != nil {
			served = append(served, s.part(p, t))
		} else {
			far = append(far, t)
		}
	}
	share := st.stagingShare(transfers)
	if foreign && st.graph != nil { // neither a kernel nor the host could take the pieces in any order
		share = math.MaxInt
	}
	st.prepareMessages(near, share, &x)
	x.inKernel = len(near) > 1 && len(far) == 0 && !foreign && !s.sharesGPU.Load() && !s.sharesProcess
	st.runFirst(&x)
	st.post(near)
	st.addSteps(near, &x)
	st.startFlows(far, share, &x)
	st.meet(served)
	x.inKernel, x.entangled = x.inKernel || mustNotBlock, x.entangled && len(transfers) > 1
	st.runSteps(&x)
	return len(x.waits) > 0
}

// leastPiece returns the unit of staging and of relaying.
func (st *streamState) leastPiece() int { return min(256<<10, st.session.device.StagingBytes) }

// stagingShare returns the most bytes that each transfer of an exchange may stage or pin at once. Several are staged whole
// if they can be, since their pieces take a kernel that waits.
func (st *streamState) stagingShare(transfers []transfer) int {
	staging, unit, total := st.session.device.StagingBytes, st.leastPiece(), 0
	for _, t := range transfers {
		total += t.Bytes
	}
	switch {
	case len(transfers) == 0 || transfers[0].tag < 0 || len(transfers) > 1 && total <= 3*staging:
		return math.MaxInt
	case len(transfers) == 1:
		return staging
	}
	return max(3*staging/len(transfers)/unit, 1) * unit
}

// exchangeInRounds is exchange for the blocks of a collective. Each round has one piece of every block, which bounds
// the memory that is staged or pinned. No round waits for a later one, since all ranks are in the same call.
func (st *streamState) exchangeInRounds(transfers []transfer, inPlace bool) {
	piece := roundUp(max(2*st.session.device.StagingBytes/st.session.comm.Size(), st.leastPiece()), coll.Unit)
	for st.err == nil && len(transfers) > 0 {
		var rest []transfer
		scratch, pinned := st.scratch.cursor, st.pinned.cursor
		for i, t := range transfers {
			if t.Bytes > piece {
				transfers[i].Region, t.Region = t.Slice(0, piece), t.Slice(piece, t.Bytes-piece)
				rest = append(rest, t)
			}
			if inPlace && t.send && t.peer != st.session.comm.Rank() { // the peer's piece would overwrite it
				transfers[i].Region = st.clone(transfers[i].Region)
			}
		}
		st.goesOn = len(rest) > 0
		st.exchange(transfers, false)
		st.scratch.rewind(scratch)
		st.pinned.rewind(pinned)
		transfers = rest
	}
	st.goesOn = false
}

func (s *session) countCapture(r route) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.capturedMessages[r]++
	return s.capturedMessages[r]
}

// copyOwn adds the copies of the messages of which both ends are among the transfers, and returns the other transfers.
func (st *streamState) copyOwn(transfers []transfer, x *steps) []transfer {
	me := st.session.comm.Rank()
	for i := 0; i < len(transfers); i++ {
		recv := transfers[i]
		if recv.peer != me || recv.send {
			continue
		}
		j := slices.IndexFunc(transfers, func(t transfer) bool { return t.route == route{me, recv.tag, true} })
		if j < 0 {
			continue
		}
		if send := transfers[j]; st.check(st.session.agreeOn(&recv, send.payload)) && recv.Addr != send.Addr {
			x.first = append(x.first, step{Pieces: kernels.Whole(recv.Addr, send.Addr, recv.Bytes)})
		}
		transfers = slices.Delete(transfers, max(i, j), max(i, j)+1)
		transfers = slices.Delete(transfers, min(i, j), min(i, j)+1)
		i = min(i, j) - 1
	}
	return transfers
}
