package engine

import (
	"context"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// The express path for medium messages: those that take more than one cell or frame, but for which the general path's
// microsecond still matters.

// suitsMedium reports whether it is open to a message of a size.
func (k *contact) suitsMedium(size int) bool {
	p := k.peer
	return size <= turn && p.mapper != nil && p.express != nil && !k.closed() && !p.engine.crowded()
}

func (c *Comm) sendMedium(ctx context.Context, k *contact, h *expected, src []byte, to int) (fit bool, err error) {
	if !k.suitsMedium(len(src)) {
		return false, nil
	}
	p := k.peer
	segment := p.source.hold(p, src, minMapped, false)
	if segment != nil && len(src) >= minMapped {
		fit, err = c.sendOffer(ctx, p, h, src, to, p.source.window)
	} else if p.repaysOffer(len(src), usage{}) {
		fit, err = c.sendOffer(ctx, p, h, src, to, p.mapper.Expose(src, false))
	} else {
		fit = k.give(h, src, true)
	}
	if !fit {
		err = c.sendPlain(ctx, h, src, to)
	}
	segment.Release()
	return true, err
}

// sendPlain leaves the choice of a route to the general path.
func (c *Comm) sendPlain(ctx context.Context, h *expected, src []byte, to int) error {
	head := h.header(len(src))
	out := c.send(to, &head, src, usage{})
	if out.parts > 0 {
		return c.finishSend(ctx, out, to)
	}
	c.engine.releaseOutbound(out)
	return nil
}

// sendOffer offers a message, and follows the receiver for as long as that takes the usual route.
func (c *Comm) sendOffer(ctx context.Context, p *peer, h *expected, src []byte, to int, window transport.Window) (fit bool, err error) {
	id := p.offered + 1
	if h.tail = tail(frameOffer, 0, false); window == (transport.Window{}) || !p.source.tell(p, h, len(src), window, id) {
		p.source.forget()
		return false, nil
	}
	p.offered = id

	reply := expected{comm: c.id, key: id}
	if !window.Mappable() || len(src) < minShared || p.putPart(ctx, &reply, src) {
		reply.tail = tail(frameTaken, 0, false)
		if _, ok := p.await(ctx, &reply, 0, 0); ok {
			p.skip()
			return true, nil
		}
	}
	p.source.forget()
	out := c.engine.outbounds.get()
	out.head, out.src, out.parts, out.id, out.window = h.header(len(src)), src, 1, id, window
	p.offers.push(out)
	out.pin = shared.PinOf(src)
	p.activate()
	return true, c.finishSend(ctx, out, to)
}

// finishSend leaves the rest of a message to the general path.
func (c *Comm) finishSend(ctx context.Context, out *outbound, to int) error {
	x, tag := c.engine.exchanges.get(), int(out.head.key)
	x.outs, x.to = append(x.outs, out), append(x.to, to)
	return sendError(to, tag, c.finishExchange(ctx, x))
}

// putPart copies the sender's part of src if the receiver asks for it in a moment. Unless all of that
// succeeds, the receiver's frame stays in the link.
func (p *peer) putPart(ctx context.Context, reply *expected, src []byte) bool {
	reduce.Prefetch(src[len(src)/2:])
	reply.tail = tail(frameAccept, 0, false)
	cut, ok := p.target.hear(ctx, p, reply, 0)
	from := int(cut)
	if !ok || from <= 0 || from >= len(src) {
		return false
	}
	n, _ := p.mapper.Put(p.target.heard, from, src[from:], false)
	if reply.tail = tail(frameWritten, 0, false); from+n < len(src) || !p.say(reply, 0, nil) {
		return false
	}
	p.skip()
	return true
}

func (c *Comm) recvMedium(ctx context.Context, k *contact, h *expected, dst []byte, from int) (fit bool, err error) {
	if !k.suitsMedium(len(dst)) {
		return false, nil
	}
	p := k.peer
	segment := p.target.hold(p, dst, minShared, true)
	switch {
	case segment == nil && len(dst) >= minOrdinary && p.habit(len(dst)).kernel:
		fit = p.recvAlone(ctx, h, dst, true)
	case segment == nil || len(dst) < minMapped:
		fit, err = c.recvStaged(ctx, p, h, dst, from)
	case len(dst) < minShared:
		fit = p.recvAlone(ctx, h, dst, false)
	default:
		fit, err = c.recvShared(ctx, p, h, dst, from)
	}
	segment.Release()
	return fit, err
}

// recvStaged receives the expected message if it is eager. It goes on by itself while the chunks keep coming.
func (c *Comm) recvStaged(ctx context.Context, p *peer, h *expected, dst []byte, from int) (fit bool, err error) {
	chunk, ok := p.await(ctx, h, len(dst), anyLength)
	if !ok || len(chunk) > len(dst) {
		return !p.quiet() && p.recvAlone(ctx, h, dst, false), nil // the sender's memory may be mapped
	}
	var began timing
	if p.brought&busyBit == 0 {
		began = p.onUnoffered(dst, false)
	}
	got := len(chunk)
	reduce.Copy(dst, chunk, false)
	p.skip()
	for looks := 0; got < len(dst) && looks < awaitSpins; looks++ {
		if chunk, _ = p.link.Peek(1, len(dst)-got); len(chunk) > 0 { // an error is left for the general path to meet
			n := min(len(chunk), len(dst)-got)
			reduce.Copy(dst[got:], chunk[:n], false)
			p.link.Release(n)
			got += n
		}
	}
	if got == len(dst) {
		p.owe(len(dst))
		p.learn(began, len(dst))
		return true, nil
	}
	in := c.arrived(p, h, dst)
	in.got, in.unpaid, in.timing = got, true, began
	p.left, p.current = len(dst)-got, in
	return true, c.finishRecv(ctx, in, from)
}

// arrived makes the record of a message that the express path has begun to receive.
func (c *Comm) arrived(p *peer, h *expected, dst []byte) *inbound {
	in := c.engine.inbounds.get()
	in.peer, in.head, in.comm, in.dst, in.parts, in.arrived = p, h.header(len(dst)), c, dst, 1, true
	p.arrivals++
	in.order = p.arrivals
	p.activate()
	return in
}

// finishRecv leaves the rest of a message to the general path.
func (c *Comm) finishRecv(ctx context.Context, in *inbound, from int) error {
	x, tag := c.engine.exchanges.get(), int(in.head.key)
	x.ins = append(x.ins, in)
	return recvError(from, tag, c.finishExchange(ctx, x))
}

// awaitOffer returns the window of the expected offer, or none, and fills in the header of an answer.
func (p *peer) awaitOffer(ctx context.Context, h, reply *expected, size int) transport.Window {
	h.tail = tail(frameOffer, 0, false)
	id, ok := p.source.hear(ctx, p, h, size)
	if !ok {
		return transport.Window{}
	}
	reply.comm, reply.key = h.comm, id
	return p.source.heard
}

// recvAlone copies all of the expected offer, if its memory is mapped or the kernel is to read it.
func (p *peer) recvAlone(ctx context.Context, h *expected, dst []byte, kernel bool) bool {
	var reply expected
	var began timing
	window := p.awaitOffer(ctx, h, &reply, len(dst))
	if !window.Mappable() {
		if !kernel || window == (transport.Window{}) || p.brought&busyBit != 0 {
			return false
		}
		began = p.habit(len(dst)).time(routeKernel)
	}
	if !p.getPart(&reply, dst, window) {
		return false
	}
	p.skip()
	p.learn(began, len(dst))
	return true
}

// recvShared has the sender of the expected offer copy a part of it, if its memory is mapped.
func (c *Comm) recvShared(ctx context.Context, p *peer, h *expected, dst []byte, from int) (fit bool, err error) {
	habit := p.habit(len(dst))
	mine, exposed := habit.receiverPart(len(dst)), p.target.window
	reduce.Prefetch(dst[:8<<10]) // more would delay the answer
	reply := expected{tail: tail(frameAccept, 0, false)}
	window := p.awaitOffer(ctx, h, &reply, len(dst))
	if !window.Mappable() || !exposed.Mappable() || p.brought&busyBit != 0 || !p.target.tell(p, &reply, 0, exposed, uint64(mine)) {
		p.target.forget()
		return window.Mappable() && p.recvAlone(ctx, h, dst, false), nil
	}
	p.skip()
	got := p.getPart(&reply, dst[:mine], window)
	if reply.tail = tail(frameWritten, 0, false); got {
		if reply.key%5 == 0 { // a look costs a fiftieth of the message
			habit.balance(p.quiet())
		}
		if _, ok := p.await(ctx, &reply, 0, 0); ok {
			p.skip()
			return true, nil
		}
	}
	p.target.forget()
	in := c.arrived(p, h, dst)
	in.id, in.window, in.exposed = reply.key, window, exposed
	in.pin, in.from = shared.PinOf(dst), mine
	if p.accepted.push(in); !got {
		in.parts++
		p.copyPart(in, mine)
	}
	return true, c.finishRecv(ctx, in, from)
}

// getPart copies the start of an offer to dst and tells the sender so, or else tells it nothing.
func (p *peer) getPart(reply *expected, dst []byte, src transport.Window) bool {
	n, _ := p.mapper.Get(dst, src, 0, false)
	reply.tail = tail(frameTaken, 0, false)
	return n == len(dst) && p.say(reply, 0, nil)
}
