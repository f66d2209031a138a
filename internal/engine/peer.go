package engine

import (
	"cmp"
	"context"
	"errors"
	"math/bits"

	"github.com/tutti/tutti/internal/transport"
)

// A peer is another rank of the job, or this one, and the traffic with it of all communicators.
type peer struct {
	engine *Engine
	rank   int // in the job

	state     peerState
	abandon   context.CancelFunc // stops connecting
	transport string
	link      transport.Link // nil unless state is linked
	reader    transport.Reader
	express   transport.Express
	direct    transport.Direct
	mapper    transport.Mapper
	striping  *striping
	carried   uint64           // bytes of messages since the last tick
	armed     transport.Wakeup // what the poller is watching for, if polled
	polled    bool
	fired     bool // the poller has seen that
	stirred   bool // the link had something to do when it was armed
	isActive  bool

	// Sending.
	queue    list[frame]
	posting  transport.Head // here, and not on a stack, since an interface is given their addresses
	outgoing attachment
	mute     bool // the link takes no more, though it may still deliver
	window   int  // the credit that each end starts with
	credit   int
	offers   list[outbound] // those that await an answer
	offered  uint64         // the number of the latest

	// Receiving.
	head     header // of the frame that is being read
	incoming attachment
	attached bool     // its attachment is next
	left     int      // or so many bytes of its body,
	current  *inbound // which belong to this message, or to none
	heldAt   int      // left, when the body last had to wait
	owed     int      // credit to return
	brought  uint64   // the last word of the header that await returned
	arrivals uint64   // of messages
	posted   list[inbound]
	early    list[inbound]
	accepted list[inbound] // offers whose bytes the peer is to deliver
	replies  int           // other frames that are awaited

	source, target standing // of offers, and of acceptances

	copies    list[copyJob]
	habits    *[bits.UintSize]habit // by the bits of a message's size
	stagedIn  sizeClasses           // of ordinary memory, that this rank has asked not to be offered
	stagedOut sizeClasses           // and that the peer has
	fusing    *contact              // the one that the latest frame of a fused call was for
}

type peerState uint8

const (
	unlinked peerState = iota
	dialling
	accepting
	linked
	closed // for good
)

func (e *Engine) peer(rank int) *peer {
	if p := e.peers[rank]; p != nil {
		return p
	}
	p := &peer{engine: e, rank: rank, window: networkCredit}
	if e.near(rank) {
		p.window = sharedCredit
	}
	if _, gone := e.gone[rank]; gone {
		p.state = closed
	}
	p.credit = p.window
	e.peers[rank], e.known = p, append(e.known, p)
	return p
}

// near reports whether this rank shares memory with another.
func (e *Engine) near(rank int) bool {
	return e.job.Member(rank).Node == e.job.Member(e.job.Rank()).Node
}

// activate has the driver look at p until nothing more is expected of it.
func (p *peer) activate() {
	if !p.isActive {
		p.isActive = true
		p.engine.active = append(p.engine.active, p)
	}
}

// awaitsReply reports whether a frame other than a new message is expected.
func (p *peer) awaitsReply() bool {
	return p.replies > 0 || p.offers.first != nil || p.accepted.first != nil
}

// expecting reports whether a request is waiting for a frame that has not begun to arrive.
func (p *peer) expecting() bool { return p.posted.first != nil || p.awaitsReply() }

func (p *peer) idle() bool {
	return !p.expecting() && p.queue.first == nil && p.copies.first == nil && (p.current == nil || p.current.comm == nil)
}

// progress does what can be done on the link without waiting, and reports whether that was anything.
func (p *peer) progress(drain bool) bool {
	if p.link == nil {
		return false
	}
	moved := p.queue.first != nil && p.flush()
	moved = p.pump(drain) || moved
	return p.copies.first != nil && p.copyDirectly() || moved
}

// broken gives the link up. The job decides what became of the peer: if it failed because of another
// rank, that is the news that requests should end with.
func (p *peer) broken(err error) {
	if errors.Is(err, errProtocol) || errors.Is(err, transport.ErrCorrupt) {
		p.engine.job.Exclude(p.rank, err)
	} else {
		p.engine.job.Broken(p.rank, err)
	}
	p.hangUp()
}

func (p *peer) hangUp() {
	if p.abandon != nil {
		p.abandon()
	}
	if p.link != nil {
		p.engine.upsets++
		p.engine.poller.forget(p)
		p.engine.job.UnwatchSocket(p.rank)
		_ = p.link.Close() // nothing could be done about it
	}
	p.state, p.link, p.reader, p.express, p.direct, p.mapper, p.striping = closed, nil, nil, nil, nil, nil, nil
}

// purge drops all that a group has under way with p. Afterwards the link touches none of its buffers.
func (p *peer) purge(g *group) {
	mine := func(h *header) bool { return h.comm&^laneMask == g.id }
	if job := p.copies.first; job != nil && mine(job.head()) && p.direct != nil {
		p.direct.Abandon()
	}
	p.copies.removeIf(func(job *copyJob) bool { return mine(job.head()) })
	p.queue.removeIf(func(f *frame) bool { return mine(&f.head) && !p.disown(f) })
	p.offers.removeIf(func(out *outbound) bool {
		if mine(&out.head) {
			p.withdraw(&out.window, true)
			out.pin.Release()
		}
		return mine(&out.head)
	})
	p.posted.removeIf(func(in *inbound) bool { return mine(&in.head) })
	p.early.removeIf(func(in *inbound) bool {
		if mine(&in.head) {
			p.repay(cmp.Or(in.proxyFor, in))
		}
		return mine(&in.head)
	})
	p.accepted.removeIf(func(in *inbound) bool {
		if mine(&in.head) {
			g.noteExposed(p, in.dst, in.exposed)
			p.withdraw(&in.exposed, true)
			in.pin.Release()
		}
		return mine(&in.head)
	})
	p.fusing = nil
	if p.current != nil && mine(&p.current.head) {
		p.current = nil
	}
}

func (p *peer) withdraw(w *transport.Window, early bool) {
	if *w != (transport.Window{}) && p.direct != nil {
		p.direct.Withdraw(*w, early)
		if early {
			p.engine.upsets++
		}
	}
	*w = transport.Window{}
}

// offer returns the offer to p with a number, unless its communicator has failed.
func (p *peer) offer(id uint64) *outbound {
	out := p.offers.first
	for out != nil && out.id != id {
		out = out.next
	}
	return out
}

// acceptance is the same for an offer from p.
func (p *peer) acceptance(id uint64) *inbound {
	in := p.accepted.first
	for in != nil && in.id != id {
		in = in.next
	}
	return in
}
