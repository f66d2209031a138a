package p2p

import (
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/transport"
)

// Send starts to send src. It returns nil if the message fitted, and is complete. Otherwise r is woken when it is.
func (ch *Channel) Send(env *Envelope, src []byte, use Use, r *progress.Request) *Transfer {
	ep := ch.ep
	if ch.peerClosed {
		ch.owner.Fail(ErrPeerClosed)
		return ch.newSend(env, src, r)
	}
	ep.carried += uint64(len(src))
	var window transport.Window
	eager := true
	if len(src) >= ep.worker.copying.minDirect && ep.direct != nil {
		window, eager = ep.sourceWindow(src, use)
	}
	if price := cost(len(src)); eager && price <= ep.window/2 && (price <= ep.credit || ep.collectCredit(price)) {
		ep.credit -= price
		ep.out.head.set(frameEager, ch.context, env, len(src))
		f := ep.emit(src, nil)
		if f == nil {
			return nil
		}
		t := ch.newSend(env, src, r)
		t.frame, f.transfer = f, t
		return t
	}

	t := ch.newSend(env, src, r)
	ep.lastNumber++
	t.number = ep.lastNumber
	t.expose(window)
	ep.offered.add(key{ch.context, t.number}, t)
	ep.out.head.set(frameRTS, ch.context, env, len(src))
	ep.out.rendezvous = rendezvous{window, t.number}
	ep.emit(ep.out.rendezvous.bytes(), t)
	ep.source.Activate()
	return t
}

func (ch *Channel) newSend(env *Envelope, src []byte, r *progress.Request) *Transfer {
	t := ch.newTransfer(sending)
	t.head.set(frameEager, ch.context, env, len(src))
	t.buf, t.request = src, r
	return t
}

// collectCredit looks for credit that is waiting in the link, and reports whether there is enough now.
func (ep *endpoint) collectCredit(price int) bool {
	if ep.link != nil && ep.offered.count == 0 { // or else the link is being read anyway
		ep.controls++
		ep.pump(false)
		ep.controls--
	}
	return price <= ep.credit
}

// onAnswer handles the receiver's answer to an RTS.
func (ep *endpoint) onAnswer(h *header) bool {
	t := ep.offered.find(key{h.context, h.tag})
	if t == nil {
		return true // its channel has been purged
	}
	cts := &ep.in.rendezvous
	if t.frame != nil || h.kind() == frameCTS && cts.window != (transport.Window{}) && ep.direct == nil {
		return false
	}
	t.unlist()
	t.conceal()
	switch {
	case h.kind() == frameFIN:
		t.complete()
	case cts.window == (transport.Window{}):
		t.streamNext()
	default:
		if t.remote = cts.window; cts.number != 0 {
			t.use |= Large
		}
		ep.copies.Push(&t.copying, t)
	}
	return true
}

// streamNext queues the next frame of a message that its receiver has asked for.
func (t *Transfer) streamNext() {
	ep, n := t.channel.ep, min(len(t.buf)-t.pos, maxData)
	ep.out.head.set(frameData, t.head.context, &Envelope{Tag: t.number}, n)
	ep.enqueue(t.buf[t.pos:][:n], t)
	t.pos += n
}
