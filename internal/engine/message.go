package engine

import (
	"context"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
)

// The express path for Send and Recv.

// TrySend sends a message if it is fit for the express path, and reports whether it was. Its arguments
// have been checked.
func (c *Comm) TrySend(ctx context.Context, buf buffer.View, to, tag int) (fit bool, err error) {
	if !suitsExpress(buf, tag) {
		return false, nil
	}
	var h expected
	c.expectMessage(&h, buf, tag)
	src := buf.Bytes()
	defer shared.Hold(src).Release()
	if ctx.Err() != nil {
		return false, nil
	}
	c.engine.lock()
	switch k := c.quickContact(to); {
	case k == nil:
	case len(src) <= maxWhole:
		fit = k.give(&h, src, true)
	default:
		fit, err = c.sendMedium(ctx, k, &h, src, to)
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
	defer shared.Hold(dst).Release()
	if ctx.Err() != nil {
		return false, nil
	}
	c.engine.lock()
	switch k := c.quickContact(from); {
	case k == nil:
	case len(dst) <= maxWhole:
		fit = k.peer.fetch(ctx, &h, dst)
	default:
		fit, err = c.recvMedium(ctx, k, &h, dst, from)
	}
	c.engine.unlock()
	return fit, err
}

// expressExchange returns the sends and receives that are left when it can do no more of them.
func (c *Comm) expressExchange(ctx context.Context, recvs, sends []Message) (_, _ []Message) {
	var h expected
	for ; len(sends) > 0; sends = sends[1:] {
		m := &sends[0]
		if k := c.shortMessage(&h, m); k == nil || !k.give(&h, m.Buf.Bytes(), false) {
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
