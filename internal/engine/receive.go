package engine

import (
	"fmt"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// An inbound is a message that is expected, has begun to arrive, or both. Whichever comes first makes
// it, and puts it in its peer's posted or early list, where the other finds it.
type inbound struct {
	links[inbound]
	peer *peer
	head header // what arrived; until then, what is expected

	// Set when it is posted.
	comm    *Comm
	dst     []byte // nil for an operand
	use     usage
	parts   int      // what still has to happen before it is complete
	sibling *inbound // the next operand of the same step

	// Set when it arrives.
	arrived   bool
	id        uint64           // of its offer
	window    transport.Window // on the sender's bytes
	exposed   transport.Window // on dst
	pin       shared.Pin       // of exposed
	from      int              // the sender writes dst from here on
	stash     []byte           // bytes used to got, where they had to leave the link before they were needed
	got, used int
	unpaid    bool // the sender's credit has not been returned
	copy      copyJob
	timing    timing
	order     uint64 // counts its peer's messages

	detached bool     // a receive has given it up, and all of it goes to the stash
	proxyFor *inbound // if it only keeps the place of such a one
}

// receive posts a receive of size bytes into dst or, for an operand, to be taken by available and
// consume. The message is complete when its parts are zero; then release it.
func (c *Comm) receive(rank int, want *header, dst []byte, size int, use usage) *inbound {
	k := c.contact(rank)
	p := k.peer
	want.size = uint64(size)
	in := p.early.first
	for in != nil && !in.head.sameChannel(want) {
		in = in.next
	}
	if in != nil && in.proxyFor != nil {
		p.early.remove(in)
		p.attach(in.proxyFor, c, want, dst)
		return in.proxyFor
	}
	if in == nil {
		in = c.engine.inbounds.get()
		in.peer, in.head = p, *want
		p.posted.push(in)
		if k.closed() {
			c.failClosed(k)
		}
	} else {
		p.early.remove(in)
	}
	in.comm, in.dst, in.use, in.parts = c, dst, use, 1
	if in.arrived {
		p.match(in, want)
	}
	p.activate()
	return in
}

func (e *Engine) releaseInbound(in *inbound) {
	in.peer.learn(in.timing, len(in.dst))
	*in = inbound{}
	e.inbounds.put(in)
}

// onMessage handles the header of an eager message or an offer.
func (p *peer) onMessage(h *header, a *attachment) error {
	if h.kind == frameEager {
		if h.size > uint64(p.window*creditUnit) {
			return errProtocol
		}
		p.left = int(h.size)
	}
	p.carried += h.size
	in := p.posted.first
	for in != nil && !in.head.sameChannel(h) {
		in = in.next
	}
	var want header
	if in != nil {
		p.posted.remove(in)
		want = in.head
	} else {
		in = p.engine.inbounds.get()
	}
	p.arrivals++
	in.peer, in.head, in.arrived, in.order = p, *h, true, p.arrivals
	if h.kind == frameOffer {
		in.window, in.id = a.window, a.number()
	} else if in.unpaid = true; p.left > 0 {
		p.current = in
	}
	if in.comm != nil {
		p.match(in, &want)
	} else if c := p.engine.find(h.comm); c != nil && c.group.err() == nil {
		p.early.push(in)
	} else {
		p.discard(in)
	}
	return nil
}

// match goes on with a message that has both arrived and been posted.
func (p *peer) match(in *inbound, want *header) {
	h := &in.head
	switch {
	case h.sig != want.sig || h.key != want.key || h.size != want.size || h.history != want.history:
		in.comm.reject(p, h, want)
		p.discard(in)
	case h.kind == frameOffer:
		p.answer(in)
	case h.size == 0:
		p.complete(in)
	case !in.use.fold && in.stash != nil:
		reduce.Copy(in.dst[:in.got], in.stash[:in.got], false)
		p.engine.stashes.put(in.stash)
		if in.stash = nil; in.got == len(in.dst) {
			p.complete(in)
		}
	case !h.busy:
		in.timing = p.onUnoffered(in.dst, in.use.large)
	}
}

// reject fails c because a peer sent a message other than the one that is wanted.
func (c *Comm) reject(p *peer, got, want *header) {
	g := c.group
	theirs := g.rankOf(p.rank)
	switch {
	case got.sig.kind == callMessage:
		what := fmt.Sprintf("the message with tag %d from rank %d to rank %d", got.key, theirs, g.rank)
		g.announce(fault.Mismatch(what, theirs, got.sig.String()+" to send", g.rank, "room for "+want.sig.String()))
	case got.key == want.key && got.sig != want.sig:
		g.announce(callMismatch(got.key, theirs, got.sig, g.rank, want.sig))
	default:
		c.stray(p, got)
	}
}

// discard drops a message, which then never completes.
func (p *peer) discard(in *inbound) {
	if p.current == in {
		p.current = nil
	}
	in.arrived = false
	p.repay(in)
}

// complete notes that all bytes of a message have been delivered or used.
func (p *peer) complete(in *inbound) {
	in.parts--
	p.repay(in)
}

// repay frees what a message held here, and returns the sender's credit.
func (p *peer) repay(in *inbound) {
	p.engine.stashes.put(in.stash)
	in.stash = nil
	if !in.unpaid {
		return
	}
	in.unpaid = false
	p.owe(int(in.head.size))
}

// owe notes that an eager message of a size has been used.
func (p *peer) owe(size int) {
	if p.owed += cost(size); p.owed >= p.window/4 {
		p.returnCredit()
	}
}

func (p *peer) returnCredit() {
	if p.queue.last == nil || p.queue.last.begun { // any other frame would carry it as well
		p.sendCredit()
	}
}

func (p *peer) sendCredit() {
	if p.link != nil {
		p.signal(&header{kind: frameCredit, size: uint64(p.stagedIn)}, nil)
	}
}

// available returns the next bytes of an operand, which has elements of a size: at least one element,
// or nothing. They are valid until consume, or the next progress.
func (in *inbound) available(element int) []byte {
	p := in.peer
	switch {
	case !in.arrived || p.link == nil && in.stash == nil:
		return nil
	case in.stash != nil:
		return in.stash[in.used:in.got]
	case in.window != (transport.Window{}):
		mem, err := p.mapper.Map(in.window, int(in.head.size))
		if err != nil {
			p.directFailed(in.comm, err)
			return nil
		}
		return mem[in.used:]
	case p.current == in:
		return p.peekBody(element)
	}
	return nil
}

// consume marks the first n available bytes of an operand as used.
func (in *inbound) consume(n int) {
	p := in.peer
	mapped := in.window != (transport.Window{})
	if in.stash == nil && !mapped {
		p.link.Release(n)
		p.advanceBody(n)
	}
	if in.used += n; in.used < int(in.head.size) {
		return
	}
	switch {
	case !mapped:
		p.complete(in)
	case p.mapper.Exposed(in.window):
		p.signal(&header{kind: frameTaken, comm: in.head.comm, key: in.id}, &in.parts)
	default:
		p.directFailed(in.comm, transport.ErrWithdrawn)
	}
}
