package gpu

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// Exchange queues receives and sends on s. It is part of comm.Device.
func (s *Stream) Exchange(ctx context.Context, c *comm.Comm, recvs, sends []comm.Message) error {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return err
	}
	began := ss.StartClock(s.Stream)
	transfers, perPeer := make([]coll.Transfer, 0, len(recvs)+len(sends)), map[int]int{}
	for i, m := range slices.Concat(recvs, sends) {
		r, err := s.Region("a message", m.Buf)
		if err != nil {
			return s.Refuse(c, err)
		}
		if perPeer[m.Peer]++; perPeer[m.Peer] > pairEntries {
			return fmt.Errorf("more than %d messages on a GPU are for rank %d; split the exchange", pairEntries, m.Peer)
		}
		transfers = append(transfers, coll.Transfer{Region: r, Route: coll.Route{Peer: m.Peer, Tag: m.Tag, Send: i >= len(recvs)}, Payload: coll.Payload{Count: m.Buf.Len(), Type: m.Buf.Type()}})
	}
	c.Mark(recvs, sends)
	ss.requestPairs(transfers)
	if err := ss.connect(ctx, peersOf(transfers)); err != nil {
		return ss.Abort(err)
	}
	st, err := ss.Begin(ctx, s.Stream, capture, began)
	if err != nil {
		return err
	}
	oneWay := len(recvs) == 0 || len(sends) == 0 // so the peer may be waiting for this rank's next call
	if oneWay && st.IsCaptured() {
		st.AwaitLaterCalls()
	}
	if waits := (state{st, ss}).exchange(transfers, oneWay, false); waits && oneWay {
		st.SkipPacing()
	}
	return st.End()
}

func peersOf(transfers []coll.Transfer) (peers []int) {
	for _, t := range transfers {
		peers = append(peers, t.Peer)
	}
	return peers
}

// exchange queues transfers whose peers are connected. All that waits for nobody comes first. It reports whether
// some peer may have yet to call.
func (st state) exchange(transfers []coll.Transfer, oneWay, goesOn bool) (early bool) {
	var near []rendezvous
	var far []coll.Transfer
	var served []driver.Part
	x := stream.Steps{GoesOn: goesOn}
	s, foreign := st.session, slices.ContainsFunc(transfers, func(t coll.Transfer) bool { return t.In.Foreign })
	if foreign && st.IsCaptured() && len(transfers) > 1 {
		return st.exchangeCopies(transfers, oneWay)
	}
	transfers = st.copyOwn(transfers, &x)
	for _, t := range transfers {
		if st.IsCaptured() {
			t.Capture = s.countCapture(t.Route)
		}
		if p := s.pairWith(t.Peer); p != nil {
			near = append(near, rendezvous{Transfer: t, pair: p})
		} else if p := s.serverGroupWith(t.Peer); p != nil {
			served = append(served, s.part(p, t))
		} else {
			far = append(far, t)
		}
	}
	share := st.stagingShare(transfers)
	st.prepareMessages(near, share, &x)
	x.InKernel = len(near) > 1 && len(far) == 0 && !foreign && !s.SharesGPU.Load() && !s.SharesProcess
	st.RunFirst(&x)
	st.post(near)
	st.addSteps(near, &x)
	s.relay.Messages(st.State, far, share, &x)
	st.meet(served)
	x.InKernel, x.Entangled = x.InKernel || oneWay && !foreign && st.MustNotBlock(), x.Entangled && len(transfers) > 1
	st.RunSteps(&x)
	return len(x.Waits) > 0
}

// exchangeCopies is exchange for a capture with another GPU's memory. Only a kernel could take a replay's pieces in any
// order, and it needs buffers that it can reach.
func (st state) exchangeCopies(transfers []coll.Transfer, oneWay bool) (early bool) {
	copies := slices.Clone(transfers)
	for i, t := range transfers {
		if t.In.Foreign {
			if copies[i].Region = st.Borrow(t.Bytes); t.Send {
				st.Copy(copies[i].Addr, t.Addr, t.Bytes)
			}
		}
	}
	if st.Failed() {
		return false
	}
	early = st.exchange(slices.Clone(copies), oneWay, true)
	for i, t := range transfers {
		if t.In.Foreign && !t.Send {
			st.Copy(t.Addr, copies[i].Addr, t.Bytes)
		}
	}
	return early
}

// stagingShare returns the most bytes that each transfer of an exchange may stage or pin at once. Several are staged whole
// if they can be, since their pieces take a kernel that waits.
func (st state) stagingShare(transfers []coll.Transfer) int {
	staging, unit, total := st.session.Device.StagingBytes, st.session.Device.LeastPiece(), 0
	for _, t := range transfers {
		total += t.Bytes
	}
	switch {
	case len(transfers) == 0 || transfers[0].Tag < 0 || len(transfers) > 1 && total <= 3*staging:
		return math.MaxInt
	case len(transfers) == 1:
		return staging
	}
	return max(3*staging/len(transfers)/unit, 1) * unit
}

// exchangeInRounds is exchange for the blocks of a collective. Each round has one piece of every block, which bounds
// the memory that is staged or pinned. No round waits for a later one, since all ranks are in the same call.
func (st state) exchangeInRounds(transfers []coll.Transfer, inPlace bool) {
	piece := stream.RoundUp(max(2*st.session.Device.StagingBytes/st.session.Comm.Size(), st.session.Device.LeastPiece()), coll.Unit)
	for !st.Failed() && len(transfers) > 0 {
		var rest []coll.Transfer
		used := st.Used()
		for i, t := range transfers {
			if t.Bytes > piece {
				transfers[i].Region, t.Region = t.Slice(0, piece), t.Slice(piece, t.Bytes-piece)
				rest = append(rest, t)
			}
			if inPlace && t.Send && t.Peer != st.session.Comm.Rank() { // the peer's piece would overwrite it
				transfers[i].Region = st.Clone(transfers[i].Region)
			}
		}
		st.exchange(transfers, false, len(rest) > 0)
		st.Rewind(used)
		transfers = rest
	}
}

func (s *Session) countCapture(r coll.Route) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.capturedMessages[r]++
	return s.capturedMessages[r]
}

// copyOwn adds the copies of the messages of which both ends are among the transfers, and returns the other transfers.
func (st state) copyOwn(transfers []coll.Transfer, x *stream.Steps) []coll.Transfer {
	me := st.session.Comm.Rank()
	for i := 0; i < len(transfers); i++ {
		recv := transfers[i]
		if recv.Peer != me || recv.Send {
			continue
		}
		j := slices.IndexFunc(transfers, func(t coll.Transfer) bool { return t.Route == coll.Route{Peer: me, Tag: recv.Tag, Send: true} })
		if j < 0 {
			continue
		}
		if send := transfers[j]; st.Check(st.session.relay.AgreeOn(&recv, send.Payload)) && recv.Addr != send.Addr {
			x.First = append(x.First, stream.Step{Pieces: kernels.Whole(recv.Addr, send.Addr, recv.Bytes)})
		}
		transfers = slices.Delete(transfers, max(i, j), max(i, j)+1)
		transfers = slices.Delete(transfers, min(i, j), min(i, j)+1)
		i = min(i, j) - 1
	}
	return transfers
}
