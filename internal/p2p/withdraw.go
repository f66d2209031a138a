package p2p

import "github.com/tutti/tutti/internal/transport"

// Matched reports whether a message has been given to the receive t.
func (t *Transfer) Matched() bool { return t.state != posted }

// Withdraw takes back a receive that is no operand, so that nothing is lost, and reports whether it could. t is
// then no longer the caller's.
//
// A message that is coming through the link goes on into a buffer of its own, where it stays until it is whole however
// many receives come and go. So polling copies each byte at most twice more. A direct copy cannot be redirected, and a
// message may not be put back behind a later receive; those have to be finished.
func (t *Transfer) Withdraw() bool {
	ch := t.channel
	ep, k := ch.ep, key{t.head.context, t.head.tag}
	switch {
	case t.state == posted:
		t.drop()
		return true
	case t.state != receiving || t.head.size == 0 || t.remote != (transport.Window{}) || t.local != (transport.Window{}) || ep.posted.find(k) != nil:
		return false
	}
	if t.spill == nil {
		t.spill = ep.worker.buffers.get(len(t.buf))
		copy(t.spill, t.buf[:t.pos])
	}
	t.state, t.buf, t.use, t.request = unexpected, nil, 0, nil

	proxy := ch.newTransfer(unexpected) // t itself may be in the table of those that await more frames
	proxy.head, proxy.arrival, proxy.proxyFor = t.head, t.arrival, t
	ep.unexpected.putBack(k, proxy)
	return true
}
