package p2p

import (
	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A Use says what a message is for, and so how it is best copied.
type Use uint8

const (
	// Operand is a message that is reduced where it arrives. Its receiver takes it by Available and Consume.
	Operand Use = 1 << iota

	// Large is a destination that will not stay in the cache anyway.
	Large
)

// A Transfer is a message under way. An incoming one is made by its receive or by its arrival, whichever comes first.
//
// What a short message needs comes first, since many of them outgrow the cache.
type Transfer struct {
	key   key
	slot  list.Node[Transfer] // in table
	table *table
	head  header // what arrived or is being sent; until it arrives, what is expected

	state   transferState
	use     Use
	bounced bool // it is an operand that a card reads into buf, a bounce buffer
	unpaid  bool // the sender's credit has not been returned
	channel *Channel
	request *progress.Request   // to wake
	member  list.Node[Transfer] // of channel.transfers
	buf     []byte
	pos     int    // the bytes that have arrived, been copied, or been queued
	arrival uint64 // its place among the messages that the link has brought
	spill   []byte // where the bytes go that had to leave the link before a receive could take them
	frame   *frame // the one that it has queued

	Next     *Transfer           // for its user to chain them by
	used     int                 // of an operand's bytes
	number   uint64              // of its rendezvous
	remote   transport.Window    // on the peer's end of it
	local    transport.Window    // on buf
	pin      shared.Pin          // of local
	proxyFor *Transfer           // a message whose receive was withdrawn
	copying  list.Node[Transfer] // of endpoint.copies
}

type transferState uint8

const (
	sending    transferState = iota
	posted                   // a receive that no message has matched
	unexpected               // a message that no receive has
	receiving
	dropped
	done
)

func (ch *Channel) newTransfer(state transferState) *Transfer {
	t := ch.ep.worker.transfers.Get()
	*t = Transfer{} // here and not in Release, where a peer would be waiting for it
	t.channel, t.state = ch, state
	ch.transfers.Push(&t.member, t)
	return t
}

// Done reports whether t has completed: a send's buffer is free, or a receive's is full.
func (t *Transfer) Done() bool { return t.state == done }

// Release recycles a transfer that is done.
func (t *Transfer) Release() {
	t.buf = nil
	t.channel.ep.worker.transfers.Put(t)
}

// Rank returns that of its channel.
func (t *Transfer) Rank() int { return t.channel.Rank }

// Envelope returns what it was sent or posted with.
func (t *Transfer) Envelope() Envelope { return t.head.envelope() }

// Waiting reports whether t cannot go on without its peer.
func (t *Transfer) Waiting() bool {
	if t.state != receiving || t.use&Operand == 0 {
		return t.state != done
	}
	if t.channel.HungUp() { // only what is all here still counts
		return t.spill == nil || t.pos < int(t.head.size)
	}
	return len(t.Available(1)) == 0
}

// Passive reports whether t is done, or a receive that its peer can serve without an answer. Unexpected
// messages may have taken the credit for that.
func (t *Transfer) Passive() bool {
	ep := t.channel.ep
	return t.state == done || t.state == posted && ep.state == linked && ep.unexpected.count == 0 &&
		t.head.size < uint64(ep.worker.copying.minDirect)
}

func (t *Transfer) complete() {
	t.state = done
	t.channel.transfers.Remove(&t.member)
	t.repay()
	t.request.Wake()
}

// repay frees what a message held here, and returns the sender's credit.
func (t *Transfer) repay() {
	ep := t.channel.ep
	t.unbounce()
	if t.spill != nil {
		ep.worker.buffers.put(t.spill)
		t.spill = nil
	}
	if t.unpaid {
		t.unpaid = false
		ep.owe(int(t.head.size))
	}
}

func (t *Transfer) unbounce() {
	if t.bounced {
		t.channel.ep.worker.bounce.put(t.buf)
		t.buf, t.bounced = nil, false
	}
}

// drop parts t from the link, whatever it has come to.
func (t *Transfer) drop() {
	ch := t.channel
	ep := ch.ep
	t.unlist()
	if t.copying.Listed() {
		if ep.copies.First() == t && ep.direct != nil || ep.prefetcher != nil {
			ep.direct.Abandon()
		}
		ep.copies.Remove(&t.copying)
	}
	if t.frame != nil {
		ep.disown(t.frame)
	}
	if t.state == sending {
		ch.Revoke(t.local, nil)
	} else {
		ch.Revoke(t.local, t.buf)
	}
	t.pin.Release()
	if ep.in.current == t {
		ep.in.current = nil
	}
	t.state = dropped
	ch.transfers.Remove(&t.member)
	t.repay()
}

// expose gives t a window on its buffer, which may be none.
func (t *Transfer) expose(w transport.Window) {
	if t.local = w; w != (transport.Window{}) {
		t.pin = shared.PinOf(t.buf)
	}
}

// conceal ends that window, which the peer is done with.
func (t *Transfer) conceal() {
	if direct := t.channel.ep.direct; t.local != (transport.Window{}) && direct != nil {
		direct.Withdraw(t.local, false)
	}
	t.local = transport.Window{}
	t.pin.Release()
}
