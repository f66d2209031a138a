package engine

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A frame waits in a peer's queue until the link has taken all of it.
type frame struct {
	links[frame]
	head       header
	attachment attachment
	body       []byte
	sent       int       // bytes of head and body
	begun      bool      // the link has seen it, so it has to go out whole
	parts      *int      // decremented when it has left
	stream     *outbound // the message whose next frame follows it
}

// An outbound is a message that is being sent.
type outbound struct {
	links[outbound]
	head   header
	src    []byte
	parts  int              // what still has to happen before src is free
	id     uint64           // of its offer
	window transport.Window // on src
	pin    shared.Pin       // of window
	pos    int              // how far src has been queued
	copy   copyJob
}

// usage describes the call that a message is part of, for the choice of how to copy it.
type usage struct {
	busy     bool // the rank has more to do than this one transfer
	reducing bool // the call is a reduction
	fold     bool // the message is an operand, and is used where it arrives
	large    bool // the destination will not stay in the cache anyway
}

// send starts to send src. The message is complete when its parts are zero; then release it.
func (c *Comm) send(rank int, head *header, src []byte, use usage) *outbound {
	e, k := c.engine, c.contact(rank)
	p, out := k.peer, e.outbounds.get()
	out.head, out.src, out.parts = *head, src, 1
	out.head.size, out.head.busy = uint64(len(src)), use.busy
	k.collective = k.collective || head.sig.kind != callMessage
	if k.closed() {
		c.failClosed(k)
		return out
	}

	p.carried += out.head.size
	var offer bool
	out.window, offer = p.sourceWindow(src, use)
	price := cost(len(src))
	if !offer && price > p.credit && price <= p.window/2 && p.link != nil {
		p.replies++ // credit may be waiting in the link
		p.pump(false)
		p.replies--
	}
	if !offer && price <= min(p.credit, p.window/2) {
		p.credit -= price
		out.head.kind = frameEager
		if (len(src) <= maxWhole || use.busy && len(src) <= maxWholeBusy) && p.post(&out.head, src) {
			out.parts = 0
			return out
		}
		f := p.frame(&out.head)
		f.body, f.parts = src, &out.parts
		p.enqueue(f)
		return out
	}
	p.offered++
	out.head.kind, out.id = frameOffer, p.offered
	p.offers.push(out)
	out.pin = shared.PinOf(src)
	p.outgoing.set(out.window, out.id)
	p.signal(&out.head, nil)
	p.activate()
	return out
}

func (e *Engine) releaseOutbound(out *outbound) {
	*out = outbound{}
	e.outbounds.put(out)
}

// onAccept handles the receiver's wish for the bytes of an offer, from some point on. If that is not
// the start, the receiver reads the rest by itself.
func (p *peer) onAccept(h *header, dst transport.Window, from uint64) error {
	out := p.offer(h.key)
	if out == nil {
		return nil // its communicator has failed
	}
	if from > uint64(len(out.src)) || out.pos != 0 || dst != (transport.Window{}) && p.direct == nil {
		return errProtocol
	}
	out.parts++
	if out.pos = int(from); out.pos == 0 {
		p.answered(out)
	}
	if dst == (transport.Window{}) {
		p.streamNext(out)
		return nil
	}
	out.copy = copyJob{out: out, window: dst, pos: out.pos, end: len(out.src), stream: h.busy}
	p.copies.push(&out.copy)
	return nil
}

// answered ends an offer: the receiver needs its window no more.
func (p *peer) answered(out *outbound) {
	p.offers.remove(out)
	p.withdraw(&out.window, false)
	out.pin.Release()
	out.parts--
}

// streamNext queues the next frame of an accepted message.
func (p *peer) streamNext(out *outbound) {
	n := min(len(out.src)-out.pos, maxData)
	f := p.frame(&header{kind: frameData, comm: out.head.comm, key: out.id, size: uint64(n)})
	f.body = out.src[out.pos:][:n]
	if out.pos += n; out.pos < len(out.src) {
		f.stream = out
	} else {
		f.parts = &out.parts
	}
	p.queue.push(f)
}

func (p *peer) frame(h *header) *frame {
	f := p.engine.frames.get()
	f.head = *h
	return f
}

// signal sends a frame without a body. If its kind has an attachment, that is in p.outgoing. parts, if not
// nil, is decremented once the frame has left.
func (p *peer) signal(h *header, parts *int) {
	switch h.kind {
	case frameOffer:
		p.source.told = transport.Window{}
	case frameAccept:
		p.target.told = transport.Window{}
	}
	if p.post(h, p.outgoing.bytes(h.kind)) {
		if parts != nil {
			*parts--
		}
		return
	}
	f := p.frame(h)
	f.attachment, f.parts = p.outgoing, parts
	f.body = f.attachment.bytes(h.kind)
	p.enqueue(f)
}

// post sends a frame in one piece if the link can take it now.
func (p *peer) post(h *header, body []byte) bool {
	if p.express == nil || p.queue.first != nil {
		return false
	}
	p.posting = *h.words()
	p.posting[wordTail] |= uint64(p.owed) << creditShift
	raceRelease()
	if !p.express.Post(&p.posting, body) {
		return false
	}
	p.owed = 0
	return true
}

// enqueue sends f at once if it can, and otherwise in its turn.
func (p *peer) enqueue(f *frame) {
	if p.queue.first == nil && p.link != nil && p.write(f) {
		p.sent(f)
		return
	}
	p.queue.push(f)
	p.activate()
}

// flush offers the link what is queued, and reports whether it took anything.
func (p *peer) flush() (moved bool) {
	for f := p.queue.first; f != nil; f = p.queue.first {
		before := f.sent
		if !p.write(f) {
			return moved || f.sent > before
		}
		p.queue.remove(f)
		next := f.stream
		p.sent(f)
		if next != nil {
			p.streamNext(next)
			return true // that was a large frame, and other links want their turn
		}
		moved = true
	}
	return moved
}

// write offers the link the rest of f, and reports whether it has all of it now.
func (p *peer) write(f *frame) bool {
	if p.mute {
		return false
	}
	if !f.begun {
		f.begun, f.head.credit, p.owed = true, uint16(p.owed), 0
	}
	raceRelease()
	n, err := p.link.Send(f.head.bytes()[min(f.sent, headerSize):], f.body[max(f.sent-headerSize, 0):])
	if err != nil {
		// What the peer sent before it went may still be unread, so the link stays open for now.
		p.mute = true
		p.engine.job.Broken(p.rank, linkError(err))
	}
	f.sent += n
	return f.sent == headerSize+len(f.body)
}

func (p *peer) sent(f *frame) {
	if f.head.kind == frameStripe {
		p.striping.StripeSends(int(f.head.size))
	}
	if f.parts != nil {
		*f.parts--
	}
	*f = frame{}
	p.engine.frames.put(f)
}

// disown parts a queued frame from its call, and reports whether it still has to go out.
func (p *peer) disown(f *frame) bool {
	f.parts, f.stream = nil, nil
	switch {
	case f.begun:
		f.body = slices.Clone(f.body)
	case f.head.kind == frameEager:
		p.credit += cost(len(f.body))
	}
	return f.begun || f.head.kind == frameAck || f.head.kind == frameTaken
}

var errProtocol = errors.New("it sent a frame that makes no sense")
