package engine

import (
	"context"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// The express path for Send and Recv. It takes short messages, and those that are copied directly as long as the
// general path's microsecond matters.

// TrySend sends a message if it is fit for the express path, and reports whether it was. It takes any arguments.
func (c *Comm) TrySend(ctx context.Context, buf buffer.View, to, tag int) (fit bool, err error) {
	if !suitsExpress(buf, tag) {
		return false, nil
	}
	var h expected
	c.expectMessage(&h, buf, tag)
	src := buf.Bytes()
	if ctx.Err() != nil {
		return false, nil
	}
	c.engine.lock()
	switch k := c.quickContact(to); {
	case k == nil:
	case len(src) <= maxWhole:
		fit = k.give(&h, src)
	default:
		fit, err = c.sendDirect(ctx, k, &h, src, to)
	}
	c.engine.unlock()
	return fit, err
}

// TryRecv is like TrySend for receiving.
func (c *Comm) TryRecv(ctx context.Context, buf buffer.View, from, tag int) (fit bool, err error) {
	if !suitsExpress(buf, tag) {
		return false, nil
	}
	var h expected
	c.expectMessage(&h, buf, tag)
	dst := buf.Bytes()
	if ctx.Err() != nil {
		return false, nil
	}
	c.engine.lock()
	switch k := c.quickContact(from); {
	case k == nil:
	case len(dst) <= maxWhole:
		fit = k.peer.fetch(ctx, &h, dst)
	default:
		fit, err = c.recvDirect(ctx, k, &h, dst, from)
	}
	c.engine.unlock()
	return fit, err
}

// expressExchange returns the sends and receives that are left when it can do no more of them.
func (c *Comm) expressExchange(ctx context.Context, recvs, sends []Message) (_, _ []Message) {
	var h expected
	for ; len(sends) > 0; sends = sends[1:] {
		m := &sends[0]
		if k := c.shortMessage(&h, m); k == nil || !k.give(&h, m.Buf.Bytes()) {
			return recvs, sends
		}
	}
	for ; len(recvs) > 0; recvs = recvs[1:] {
		m := &recvs[0]
		if k := c.shortMessage(&h, m); k == nil || !k.peer.fetch(ctx, &h, m.Buf.Bytes()) {
			break
		}
	}
	return recvs, nil
}

// shortMessage fills in h and returns the peer, if m is short and the express path is open to it.
func (c *Comm) shortMessage(h *expected, m *Message) *contact {
	if !suitsExpress(m.Buf, m.Tag) || m.Buf.Size() > maxWhole {
		return nil
	}
	c.expectMessage(h, m.Buf, m.Tag)
	return c.quickContact(m.Peer)
}

func suitsExpress(buf buffer.View, tag int) bool { return buf.Len() > 0 && buf.OnHost() && tag >= 0 }

func (c *Comm) expectMessage(h *expected, buf buffer.View, tag int) {
	h.count, h.form, h.comm = uint64(buf.Len()), uint64(callMessage)<<32|uint64(buf.Type())<<40, c.id
	h.key, h.tail = uint64(tag), uint64(frameEager)<<kindShift
}

// quickContact returns the contact for a rank, if the express path is open to it.
func (c *Comm) quickContact(rank int) *contact {
	if !c.group.express || uint(rank) >= uint(len(c.byRank)) {
		return nil
	}
	return c.byRank[rank]
}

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
	p, segment := k.peer, shared.Hold(dst)
	defer segment.Release()
	if segment == nil && (len(dst) < minOrdinary || !p.habit(len(dst)).kernel) {
		return false, nil
	}
	h.tail = tail(frameOffer, 0, false)
	attached, ok := p.await(ctx, h, len(dst), frameOffer.attachmentSize())
	if !ok {
		return false, nil
	}
	window, reply := attachmentAt(attached).window, expected{comm: c.id, key: attachmentAt(attached).second[0]}
	switch mapped, busy := p.mapper.Mappable(window), p.brought&busyBit != 0; {
	case !mapped && (segment != nil || busy || window == transport.Window{}):
		return false, nil
	case !mapped:
		began := p.habit(len(dst)).time(routeKernel)
		if fit = p.getPart(&reply, dst, window); fit {
			p.skip()
			if began != (timing{}) {
				p.learn(began, len(dst))
			}
		}
		return fit, nil
	case segment == nil || busy || len(dst) < minShared:
		if fit = p.getPart(&reply, dst, window); fit {
			p.skip()
		}
		return fit, nil
	}

	habit := p.habit(len(dst))
	mine, exposed := habit.receiverPart(len(dst)), p.mapper.Expose(dst, true)
	p.outgoing.window, p.outgoing.second[0], reply.tail = exposed, uint64(mine), tail(frameAccept, 0, false)
	if exposed == (transport.Window{}) || !p.say(&reply, 0, p.outgoing.bytes(frameAccept)) {
		p.withdraw(&exposed, false)
		return false, nil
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
