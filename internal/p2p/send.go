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
	if len(src) >= ep.worker.copying.minDirect {
		if window, eager := ep.sourceWindow(src, use); !eager || cost(len(src)) > ep.window/2 {
			return ch.newSend(env, src, r).sendRTS(window)
		}
	}
	if cost(len(src)) > ep.credit && ep.out.queue.Empty() { // behind other frames, the credit counts when its turn comes
		if ep.collectCredit(); cost(len(src)) > ep.credit {
			return ch.newSend(env, src, r).sendRTS(transport.Window{})
		}
	}
	ep.out.head.set(frameEager, ch.context, env, len(src))
	f := ep.emit(src, nil)
	if f == nil {
		return nil
	}
	t := ch.newSend(env, src, r)
	t.frame, f.transfer = f, t
	return t
}

// sendRTS begins a rendezvous, with a window on t's buffer or none.
func (t *Transfer) sendRTS(window transport.Window) *Transfer {
	ep := t.channel.ep
	t.rendezvous(window, &ep.out.head, &ep.out.rendezvous)
	ep.emit(ep.out.rendezvous.bytes(), t)
	ep.source.Activate()
	return t
}

// rendezvous gives a send its number, and fills in its RTS.
func (t *Transfer) rendezvous(window transport.Window, head *header, body *rendezvous) {
	ep := t.channel.ep
	ep.lastNumber++
	t.number = ep.lastNumber
	t.expose(window)
	ep.announced.add(key{t.head.context, t.number}, t)
	*head, *body = t.head, rendezvous{window, t.number}
	head.tail = tail(frameRTS, t.head.digest())
}

func (ch *Channel) newSend(env *Envelope, src []byte, r *progress.Request) *Transfer {
	t := ch.newTransfer(sending)
	t.head.set(frameEager, ch.context, env, len(src))
	t.buf, t.request = src, r
	return t
}

// collectCredit takes in any that is waiting in the link.
func (ep *endpoint) collectCredit() {
	if ep.link != nil && ep.announced.count == 0 { // or else the link is being read anyway
		ep.controls++
		ep.pump(false)
		ep.controls--
	}
}

// onAnswer handles the receiver's answer to an RTS.
func (ep *endpoint) onAnswer(h *header) bool {
	t := ep.announced.find(key{h.context, h.tag})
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
