package gpu

import (
	"context"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/remote/protocol"
)

// A transfer is this rank's end of one message.
type transfer struct {
	region
	route
	payload
}

// A route is a sequence of messages that are matched in order.
type route struct {
	peer, tag int
	send      bool
}

// blockTag marks the messages of a pairwise collective. The program's tags are not negative.
const blockTag = -1

// A payload is what both ends of a message must agree on.
type payload struct {
	count int
	typ   elem.Type
}

// An end describes one end of a message, for errors.
type end struct {
	payload
	tag  int
	send bool
}

func (e end) String() string {
	verb := map[bool]string{false: "Recv", true: "Send"}[e.send]
	if e.tag == blockTag {
		return fmt.Sprintf("a block to %s of %v x %d on a GPU", verb, e.typ, e.count)
	}
	return fmt.Sprintf("%s(%v x %d, tag %d) on a GPU", verb, e.typ, e.count, e.tag)
}

// agreeOn fails the communicator unless the peer's end of t has the same payload.
func (s *session) agreeOn(t *transfer, theirs payload) error {
	if theirs == t.payload || theirs.count == 0 && t.count == 0 {
		return nil
	}
	return s.mismatch(s.comm.Rank(), end{t.payload, t.tag, t.send}, t.peer, end{theirs, t.tag, !t.send})
}

// Exchange queues receives and sends on s. It is part of comm.Device.
func (s *Stream) Exchange(ctx context.Context, c *comm.Comm, recvs, sends []comm.Message) error {
	ss, err := s.sessionOf(c)
	if err != nil {
		return err
	}
	transfers, perPeer := make([]transfer, 0, len(recvs)+len(sends)), map[int]int{}
	for i, m := range slices.Concat(recvs, sends) {
		r, err := s.region("a message", m.Buf)
		if err != nil {
			return s.refuse(c, err)
		}
		if perPeer[m.Peer]++; perPeer[m.Peer] > pairEntries {
			return fmt.Errorf("more than %d messages on a GPU are for rank %d; split the exchange", pairEntries, m.Peer)
		}
		transfers = append(transfers, transfer{r, route{m.Peer, m.Tag, i >= len(recvs)}, payload{m.Buf.Len(), m.Buf.Type()}})
	}
	c.Mark(recvs, sends)
	ss.ringStrangers(transfers)
	if err := ss.connect(ctx, peersOf(transfers)); err != nil {
		return ss.abort(err)
	}
	l, err := ss.begin(ctx, s)
	if err != nil {
		return err
	}
	l.exchange(transfers)
	_, err = l.end()
	return err
}

func peersOf(transfers []transfer) (peers []int) {
	for _, t := range transfers {
		peers = append(peers, t.peer)
	}
	return peers
}

// exchange queues transfers whose peers are connected. All that waits for nobody comes first.
func (l *lane) exchange(transfers []transfer) {
	var near []meeting
	var far []transfer
	var served []protocol.Part
	for _, t := range l.copyOwn(transfers) {
		if p := l.session.pairWith(t.peer); p != nil {
			near = append(near, meeting{transfer: t, pair: p})
		} else if p := l.session.partyWith(t.peer); p != nil {
			served = append(served, l.session.part(p, t))
		} else {
			far = append(far, t)
		}
	}
	l.post(near)
	flows := l.startFlows(far)
	l.serve(near)
	l.meet(served)
	l.finishFlows(flows)
	for _, m := range near {
		if m.match == nil && l.err == nil {
			l.wait(m.pair.done(m.pair.side, m.entry), m.round)
		}
	}
}

// copyOwn copies the messages of which both ends are among the transfers, and returns the other transfers.
func (l *lane) copyOwn(transfers []transfer) []transfer {
	me := l.session.comm.Rank()
	for i := 0; i < len(transfers); i++ {
		recv := transfers[i]
		if recv.peer != me || recv.send {
			continue
		}
		j := slices.IndexFunc(transfers, func(t transfer) bool { return t.route == route{me, recv.tag, true} })
		if j < 0 {
			continue
		}
		if send := transfers[j]; l.check(l.session.agreeOn(&recv, send.payload)) && recv.addr != send.addr {
			l.copy(recv.addr, send.addr, recv.bytes)
		}
		transfers = slices.Delete(transfers, max(i, j), max(i, j)+1)
		transfers = slices.Delete(transfers, min(i, j), min(i, j)+1)
		i = min(i, j) - 1
	}
	return transfers
}
