package p2p

import (
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// Recv starts to receive size bytes into dst, which is nil for an Operand. r is woken when they have come, and for an
// operand whenever some have.
func (ch *Channel) Recv(env *Envelope, dst []byte, size int, use Use, r *progress.Request) *Transfer {
	ep, k := ch.ep, key{ch.context, env.Tag}
	t := ep.unexpected.find(k)
	if t == nil {
		t = ch.newTransfer(posted)
		t.head.set(frameEager, ch.context, env, size)
		t.buf, t.use, t.request = dst, use, r
		ep.posted.add(k, t)
		if ep.connect(); ch.peerClosed {
			ch.owner.Fail(ErrPeerClosed)
		}
		ep.source.Activate()
		return t
	}

	t.unlist()
	if stays := t.proxyFor; stays != nil {
		t.drop()
		t = stays
	}
	var want header
	want.set(frameEager, ch.context, env, size)
	t.buf, t.use, t.request = dst, use, r
	if t.head.agrees(&want) {
		t.match()
	} else {
		t.reject(&t.head, &want)
	}
	if t.state != done {
		if ep.source.Activate(); ep.state == closed && ch.peerClosed && t.Waiting() {
			ch.owner.Fail(ErrPeerClosed)
		}
	}
	return t
}

// onMessage handles the header of an eager message, or an RTS.
func (ep *endpoint) onMessage(h *header) bool {
	eager := h.kind() == frameEager
	if eager && h.size > uint64(ep.window*creditUnit) || int64(h.size) < 0 {
		return false
	}
	ep.carried += h.size
	if eager {
		ep.in.left = int(h.size)
	}
	k := key{h.context, h.tag}
	t := ep.posted.find(k)
	switch {
	case t == nil:
		if ch := ep.worker.handler.Channel(h.context, ep.rank); ch != nil {
			t = ch.newTransfer(unexpected)
			t.head = *h
			ep.unexpected.add(k, t)
		}
	case t.head.agrees(h):
		t.unlist()
		t.head.tail = h.tail
	default:
		t.reject(h, &t.head)
		t = nil
	}

	switch {
	case t == nil && eager:
		ep.owe(int(h.size))
		return true
	case t == nil:
		return true
	case !eager:
		t.remote, t.number = ep.in.rendezvous.window, ep.in.rendezvous.number
	case h.size > 0:
		ep.in.current = t
	}
	ep.arrivals++
	if t.arrival, t.unpaid = ep.arrivals, eager; t.state == posted {
		t.match()
	}
	return true
}

func (t *Transfer) reject(got, want *header) {
	t.channel.owner.Mismatch(got.envelope(), want.envelope())
	t.drop()
}

// match goes on with a message that has both arrived and been posted.
func (t *Transfer) match() {
	if t.state = receiving; t.head.kind() == frameRTS {
		t.answer()
	} else if t.pos > 0 || t.head.size == 0 {
		t.arrived()
	}
}

// arrived is called when more of a message's bytes have come through the link.
func (t *Transfer) arrived() {
	switch {
	case t.state != receiving:
	case t.use&Operand != 0 && t.head.size > 0:
		t.request.Wake()
	case t.pos == int(t.head.size):
		if t.spill != nil {
			reduce.Copy(t.buf, t.spill, t.use&Large != 0)
		}
		t.complete()
	}
}

// answer starts to fetch the message of an RTS.
func (t *Transfer) answer() {
	ep := t.channel.ep
	t.head.tail = tail(frameData, t.head.digest()) // it has been answered
	switch route := ep.chooseRoute(t); {
	case t.head.size == 0:
		t.finish(frameFIN)
	case route == routeStaged || route == routeSender:
		t.clear(route == routeSender)
	case t.use&Operand != 0 && !t.bounced:
		t.request.Wake()
	default:
		ep.copies.Push(&t.copying, t)
	}
}

// clear sends the CTS. If it can, it lets the sender write to t's buffer.
func (t *Transfer) clear(write bool) {
	ep := t.channel.ep
	if t.remote, t.pos = (transport.Window{}), 0; write {
		t.expose(ep.direct.Expose(t.buf, true))
	}
	ep.cleared.add(key{t.head.context, t.number}, t)
	ep.out.head.set(frameCTS, t.head.context, &Envelope{Tag: t.number}, 0)
	if ep.out.rendezvous = (rendezvous{window: t.local}); t.use&Large != 0 {
		ep.out.rendezvous.number = 1
	}
	ep.emit(ep.out.rendezvous.bytes(), t)
	ep.source.Activate()
}

// finish sends the frame that ends a rendezvous, and completes t once that has left.
func (t *Transfer) finish(kind frameKind) {
	if t.channel.ep.signal(kind, t.head.context, t.number, 0, t) {
		t.complete()
	}
}

// onDelivery handles the sender's answer to a CTS.
func (ep *endpoint) onDelivery(h *header) bool {
	t, data := ep.cleared.find(key{h.context, h.tag}), h.kind() == frameData
	switch {
	case data && (h.size == 0 || h.size > maxData):
		return false
	case t == nil: // its channel has been purged
	case t.frame != nil || data && h.size > t.head.size-uint64(t.pos) || !data && t.local == (transport.Window{}):
		return false
	case data:
		if t.conceal(); t.pos+int(h.size) == int(t.head.size) {
			t.unlist() // no further frame is awaited
		}
		ep.in.current = t
	default:
		t.unlist()
		t.pin.Collect(t.buf)
		t.conceal()
		t.complete()
	}
	if data {
		ep.in.left = int(h.size)
	}
	return true
}

// Available returns the next bytes of an operand, which has elements of a size: at least one element, or nothing.
// They are valid until Consume, or the next turn.
func (t *Transfer) Available(element int) []byte {
	switch ep := t.channel.ep; {
	case t.state != receiving:
	case t.spill != nil:
		return t.spill[t.used:t.pos]
	case t.bounced && t.pos == len(t.buf):
		return t.buf[t.used:]
	case ep.link == nil || t.bounced:
	case ep.in.current == t:
		return ep.peekBody(element)
	case t.remote != (transport.Window{}):
		mem, ok, refused := t.channel.Map(t.remote, int(t.head.size))
		if ok {
			return mem[t.used:]
		} else if refused && t.used == 0 {
			t.clear(false)
		}
	}
	return nil
}

// Consume marks the first n available bytes of an operand as used.
func (t *Transfer) Consume(n int) {
	ep, mapped := t.channel.ep, t.remote != (transport.Window{})
	if t.spill == nil && !mapped {
		ep.consume(n)
		ep.advanceBody(n)
	}
	switch t.used += n; {
	case t.used < int(t.head.size):
	case !mapped:
		t.complete()
	case t.bounced || t.channel.Valid(t.remote):
		t.finish(frameFIN)
	}
}
