package engine

import (
	"context"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// The express path for messages that are copied directly, as long as the general path's microsecond matters.

// suitsDirect reports whether the express path can copy a message of a size directly.
func (k *contact) suitsDirect(size int) bool {
	p := k.peer
	return size >= minMapped && size <= turn && p.mapper != nil && p.express != nil && !k.closed() && !p.engine.crowded()
}

// sendDirect offers a message, and follows the receiver for as long as that takes the usual route.
func (c *Comm) sendDirect(ctx context.Context, k *contact, h *expected, src []byte, to int) (fit bool, err error) {
	if !k.suitsDirect(len(src)) {
		return false, nil
	}
	p, segment := k.peer, shared.Hold(src)
	defer segment.Release()
	if segment == nil && !p.repaysOffer(len(src), usage{}) {
		return false, nil
	}
	window, id := p.mapper.Expose(src, false), p.offered+1
	p.outgoing.window, p.outgoing.second[0] = window, id
	if h.tail = tail(frameOffer, 0, false); window == (transport.Window{}) || !p.say(h, len(src), p.outgoing.bytes(frameOffer)) {
		p.withdraw(&window, false)
		return false, nil
	}
	p.offered = id

	reply := expected{comm: c.id, key: id}
	if segment == nil || len(src) < minShared || p.putPart(ctx, &reply, src) {
		reply.tail = tail(frameTaken, 0, false)
		if _, ok := p.await(ctx, &reply, 0, 0); ok {
			p.skip()
			p.mapper.Withdraw(window, false)
			return true, nil
		}
	}
	out := c.engine.outbounds.get()
	out.head, out.src, out.parts, out.id, out.window = h.header(len(src)), src, 1, id, window
	p.offers.push(out)
	p.activate()
	x := c.engine.exchanges.get()
	x.outs, x.to = append(x.outs, out), append(x.to, to)
	return true, sendError(to, int(h.key), c.finishExchange(ctx, x))
}

// putPart copies the sender's part of src if the receiver asks for it in a moment. Unless all of that
// succeeds, the receiver's frame stays in the link.
func (p *peer) putPart(ctx context.Context, reply *expected, src []byte) bool {
	reply.tail = tail(frameAccept, 0, false)
	attached, ok := p.await(ctx, reply, 0, frameAccept.attachmentSize())
	if !ok {
		return false
	}
	from := int(attachmentAt(attached).second[0])
	if from <= 0 || from >= len(src) {
		return false
	}
	n, _ := p.mapper.Put(attachmentAt(attached).window, from, src[from:], false)
	if reply.tail = tail(frameWritten, 0, false); from+n < len(src) || !p.say(reply, 0, nil) {
		return false
	}
	p.skip()
	return true
}

// recvDirect is the other end of sendDirect.
func (c *Comm) recvDirect(ctx context.Context, k *contact, h *expected, dst []byte, from int) (fit bool, err error) {
	if !k.suitsDirect(len(dst)) {
		return false, nil
	}
	p := k.peer
	h.tail = tail(frameOffer, 0, false)
	segment := shared.Hold(dst)
	switch {
	case segment == nil:
		return len(dst) >= minOrdinary && p.habit(len(dst)).kernel && p.recvAlone(ctx, h, dst, true), nil
	case len(dst) < minShared:
		fit = p.recvAlone(ctx, h, dst, false)
	default:
		fit, err = c.recvShared(ctx, p, h, dst, from)
	}
	segment.Release()
	return fit, err
}

// awaitOffer returns the window of the expected offer, or none, and fills in the header of an answer.
func (p *peer) awaitOffer(ctx context.Context, h, reply *expected, size int) transport.Window {
	attached, ok := p.await(ctx, h, size, frameOffer.attachmentSize())
	if !ok {
		return transport.Window{}
	}
	reply.comm, reply.key = h.comm, attachmentAt(attached).second[0]
	return attachmentAt(attached).window
}

// recvAlone copies all of the expected offer, if its memory is mapped or the kernel is to read it.
func (p *peer) recvAlone(ctx context.Context, h *expected, dst []byte, kernel bool) bool {
	var reply expected
	var began timing
	window := p.awaitOffer(ctx, h, &reply, len(dst))
	if !p.mapper.Mappable(window) {
		if !kernel || window == (transport.Window{}) || p.brought&busyBit != 0 {
			return false
		}
		began = p.habit(len(dst)).time(routeKernel)
	}
	if !p.getPart(&reply, dst, window) {
		return false
	}
	if p.skip(); began != (timing{}) {
		p.learn(began, len(dst))
	}
	return true
}

// recvShared has the sender of the expected offer copy a part of it, if its memory is mapped.
func (c *Comm) recvShared(ctx context.Context, p *peer, h *expected, dst []byte, from int) (fit bool, err error) {
	habit := p.habit(len(dst))
	mine, exposed := habit.receiverPart(len(dst)), p.mapper.Expose(dst, true) // while the offer is on its way
	reply := expected{tail: tail(frameAccept, 0, false)}
	window := p.awaitOffer(ctx, h, &reply, len(dst))
	p.outgoing.window, p.outgoing.second[0] = exposed, uint64(mine)
	if !p.mapper.Mappable(window) || !p.mapper.Mappable(exposed) || p.brought&busyBit != 0 || !p.say(&reply, 0, p.outgoing.bytes(frameAccept)) {
		p.withdraw(&exposed, false)
		return p.mapper.Mappable(window) && p.recvAlone(ctx, h, dst, false), nil
	}
	p.skip()
	got := p.getPart(&reply, dst[:mine], window)
	if reply.tail = tail(frameWritten, 0, false); got {
		habit.balance(p.quiet())
		if _, ok := p.await(ctx, &reply, 0, 0); ok {
			p.skip()
			p.mapper.Withdraw(exposed, false)
			return true, nil
		}
	}
	in := c.engine.inbounds.get()
	in.peer, in.head, in.comm, in.dst, in.parts = p, h.header(len(dst)), c, dst, 1
	in.arrived, in.id, in.window, in.exposed = true, reply.key, window, exposed
	p.accepted.push(in)
	if p.activate(); !got {
		in.parts++
		p.copyPart(in, mine)
	}
	x := c.engine.exchanges.get()
	x.ins = append(x.ins, in)
	return true, recvError(from, int(h.key), c.finishExchange(ctx, x))
}

// getPart copies the start of an offer to dst and tells the sender so, or else tells it nothing.
func (p *peer) getPart(reply *expected, dst []byte, src transport.Window) bool {
	n, _ := p.mapper.Get(dst, src, 0, false)
	reply.tail = tail(frameTaken, 0, false)
	return n == len(dst) && p.say(reply, 0, nil)
}
