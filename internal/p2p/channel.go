package p2p

import (
	"errors"

	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// An Owner is told why a transfer of its channel will never complete, in the way that a Handler is.
type Owner interface {
	// Mismatch says that a message and its receive disagree.
	Mismatch(got, want Envelope)

	// Fail gives any other cause: ErrPeerClosed, transport.ErrWithdrawn, or a fault of this process.
	Fail(cause error)
}

// ErrPeerClosed says that a transfer needs a peer that has closed the channel.
var ErrPeerClosed = errors.New("has closed the communicator")

// A Channel is the traffic of one context with one peer.
type Channel struct {
	Rank int // the peer's, as the owner counts

	ep         *endpoint
	context    uint64
	owner      Owner
	peerClosed bool
	transfers  list.List[Transfer] // those that are not done
	exposed    []*shared.Segment   // that the peer was allowed to write when a transfer was given up
}

// Init makes ch the channel of a context to a rank of the job. It opens no link.
func (w *Worker) Init(ch *Channel, context uint64, rank int, owner Owner) {
	ch.ep, ch.context, ch.owner = w.endpoint(rank), context, owner
}

// Connect starts to open the link, and reports whether there is no more to wait for: it is open, or a transfer will
// find out why not. All requests are woken when a link opens or closes.
func (ch *Channel) Connect() bool {
	ch.ep.connect()
	return ch.ep.state == linked || ch.ep.state == closed || ch.peerClosed
}

// Backlogged reports whether a short message waits for room in the link, behind all others.
func (ch *Channel) Backlogged() bool {
	f := ch.ep.out.queue.Last()
	return ch.ep.state == linked && f != nil && f.transfer != nil && f.transfer.channel == ch && f.head.size < minDirect
}

// HungUp reports whether it has closed for good.
func (ch *Channel) HungUp() bool { return ch.ep.state == closed }

// Control sends the peer's Handler a code and an envelope, after all that has been sent so far. It takes no credit,
// and leaves even if the channel is purged.
func (ch *Channel) Control(code uint8, env *Envelope) {
	ch.ep.worker.Control(ch.context, ch.ep.rank, code, env)
}

// Control is [Channel.Control] for a context that has no channel.
func (w *Worker) Control(context uint64, rank int, code uint8, env *Envelope) {
	ep := w.endpoint(rank)
	ep.out.head.set(frameControl, context, env, int(code))
	ep.emit(nil, nil)
}

// Expect adds to the number of reasons to read the link although no transfer needs it.
func (ch *Channel) Expect(reasons int) {
	ch.ep.controls += reasons
	ch.ep.source.Activate()
}

// ClosedByPeer notes that the peer will send and receive no more, and reports whether a transfer needs it to. One that
// is under way counts only if the peer is gone.
func (ch *Channel) ClosedByPeer(gone bool) (needed bool) {
	ch.peerClosed = true
	for t := range ch.transfers.All {
		if t.table == &ch.ep.posted || t.table == &ch.ep.announced || gone && t.state != unexpected && t.Waiting() {
			return true
		}
	}
	return false
}

// PeerClosed reports whether ClosedByPeer has been called.
func (ch *Channel) PeerClosed() bool { return ch.peerClosed }

// Has reports whether a message with a tag has come that no receive has asked for.
func (ch *Channel) Has(tag uint64) bool { return ch.ep.unexpected.find(key{ch.context, tag}) != nil }

// Unexpected yields the envelopes of all such messages.
func (ch *Channel) Unexpected(yield func(Envelope) bool) {
	for t := range ch.transfers.All {
		if t.table == &ch.ep.unexpected && !yield(t.head.envelope()) {
			return
		}
	}
}

// Purge drops all transfers, which then never complete. Afterwards the link touches none of their buffers, but the
// peer may yet write to those that Exposed returns.
func (ch *Channel) Purge() {
	for t := range ch.transfers.All {
		t.drop()
	}
}

// Exposed returns the segments that the peer was allowed to write when a transfer or a window was given up.
func (ch *Channel) Exposed() []*shared.Segment { return ch.exposed }

// Expose lets the peer map p, and returns the zero Window if it cannot.
func (ch *Channel) Expose(p []byte, write bool) transport.Window {
	if m := ch.ep.mapper; m != nil {
		return m.Expose(p, write)
	}
	return transport.Window{}
}

// Revoke takes back a window that the peer has not said it is done with. written is its memory, if the peer may write that.
func (ch *Channel) Revoke(w transport.Window, written []byte) {
	if w == (transport.Window{}) {
		return
	}
	if s := shared.Find(written); s != nil {
		ch.exposed = append(ch.exposed, s)
	}
	if ch.ep.direct != nil {
		ch.ep.direct.Withdraw(w, true)
	}
}

// Map returns the first n bytes of the peer's window, until the next turn. refused says that this process cannot map
// them. With neither, the owner or the job has been told why.
func (ch *Channel) Map(w transport.Window, n int) (mem []byte, ok, refused bool) {
	if !ch.mappable() {
		return nil, false, false
	}
	mem, err := ch.ep.mapper.Map(w, n)
	if refused = errors.Is(err, transport.ErrRefused); err != nil && !refused {
		ch.directFailed(err)
	}
	return mem, err == nil, refused
}

// Valid reports whether the peer has still not revoked a window, and tells the owner if it has. Ask before writing
// to it, and after reading from it.
func (ch *Channel) Valid(w transport.Window) bool {
	if !ch.mappable() {
		return false
	}
	valid := ch.ep.mapper.Exposed(w)
	if !valid {
		ch.owner.Fail(transport.ErrWithdrawn)
	}
	return valid
}

// mappable reports whether the link is still there. No transfer may be under way to show that the peer is needed.
func (ch *Channel) mappable() bool {
	if ch.ep.mapper == nil && ch.peerClosed {
		ch.owner.Fail(ErrPeerClosed)
	}
	return ch.ep.mapper != nil
}

// directFailed handles an error in reaching the peer's memory.
func (ch *Channel) directFailed(err error) {
	if errors.Is(err, transport.ErrWithdrawn) || ownFault(err) {
		ch.owner.Fail(err)
	} else {
		ch.ep.Fail(err)
	}
}

// Poll gives the link one turn, for transfers that nobody drives.
func (ch *Channel) Poll() { ch.ep.Poll(false) }
