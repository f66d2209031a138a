package engine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
)

// A Message is one send or receive, whose arguments have been checked.
type Message struct {
	Buf       buffer.View
	Peer, Tag int
}

// An exchange is the task of several sends and receives that proceed side by side.
type exchange struct {
	request
	ins      []*inbound
	outs     []*outbound
	to       []int // the peer of each of outs
	received int   // ins before this are complete
	sent     int
	begun    bool // other parts were done before
}

// Exchange does all of recvs and sends, on the device that holds their buffers if there is one.
func (c *Comm) Exchange(ctx context.Context, recvs, sends []Message) error {
	var began time.Time
	if c.engine.recorder != nil {
		began = time.Now()
	}
	err := c.exchange(ctx, recvs, sends)
	if c.engine.recorder != nil {
		c.recordExchange(recvs, sends, began, err != nil)
	}
	if err == nil {
		return nil
	}
	switch {
	case len(recvs) == 1 && len(sends) == 0:
		return recvError(recvs[0].Peer, recvs[0].Tag, err)
	case len(recvs) == 0 && len(sends) == 1:
		return sendError(sends[0].Peer, sends[0].Tag, err)
	}
	return callError("Exchange", 0, err)
}

func sendError(to, tag int, err error) error {
	if err == nil {
		return nil
	}
	return callError(fmt.Sprintf("Send to rank %d, tag %d", to, tag), 0, err)
}

func recvError(from, tag int, err error) error {
	if err == nil {
		return nil
	}
	return callError(fmt.Sprintf("Recv from rank %d, tag %d", from, tag), 0, err)
}

func (c *Comm) exchange(ctx context.Context, recvs, sends []Message) error {
	var few [4]*shared.Segment
	held := hold(hold(few[:0], recvs), sends)
	defer func() {
		for _, s := range held {
			s.Release()
		}
	}()
	e := c.engine
	e.lock()
	defer e.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if ctx.Err() != nil {
		return cancellation(ctx, nil)
	}
	if device := deviceOfMessages(recvs, sends); device != nil {
		e.unlock()
		defer e.lock()
		return device.Exchange(ctx, c, slices.Clone(recvs), slices.Clone(sends))
	}

	use, begun := usage{busy: len(recvs)+len(sends) > 1}, false
	if use.busy {
		all := len(recvs) + len(sends)
		if recvs, sends = c.expressExchange(ctx, recvs, sends); len(recvs)+len(sends) == 0 {
			return nil
		}
		begun = len(recvs)+len(sends) < all
	}
	x := e.exchanges.get()
	x.begun = begun
	for _, m := range recvs {
		head, dst := x.prepare(c, m)
		use.large = e.outgrowsCache(len(dst), e.thresholds.largeMessage)
		x.ins = append(x.ins, c.receive(m.Peer, &head, dst, len(dst), use))
	}
	for _, m := range sends {
		head, src := x.prepare(c, m)
		use.large = e.outgrowsCache(len(src), e.thresholds.largeMessage)
		x.outs, x.to = append(x.outs, c.send(m.Peer, &head, src, use)), append(x.to, m.Peer)
	}
	return c.finishExchange(ctx, x)
}

// finishExchange waits for the messages of x, and recycles it.
func (c *Comm) finishExchange(ctx context.Context, x *exchange) error {
	e := c.engine
	err := e.await(ctx, x.begin(c, x))
	if err != nil && c.group.err() != nil {
		c.group.reported = true
	}
	x.recycle(e, err == nil)
	return err
}

func deviceOfMessages(recvs, sends []Message) Device {
	for _, list := range [2][]Message{recvs, sends} {
		for i := range list {
			if d := list[i].Buf.Device(); d != nil {
				return d.(Device)
			}
		}
	}
	return nil
}

// hold holds the segments that messages lie in, and appends them to held.
func hold(held []*shared.Segment, messages []Message) []*shared.Segment {
	for i := range messages {
		if buf := messages[i].Buf; buf.OnHost() {
			if s := shared.Hold(buf.Bytes()); s != nil {
				held = append(held, s)
			}
		}
	}
	return held
}

func (x *exchange) prepare(c *Comm, m Message) (header, []byte) {
	return header{sig: signature{kind: callMessage}.sized(m.Buf.Len(), m.Buf.Type()), comm: c.id, key: uint64(m.Tag)}, m.Buf.Bytes()
}

// recycle returns x to its pool. The messages of one that failed are left to the garbage collector.
func (x *exchange) recycle(e *Engine, complete bool) {
	if complete {
		for _, in := range x.ins {
			e.releaseInbound(in)
		}
		for _, out := range x.outs {
			e.releaseOutbound(out)
		}
	}
	clear(x.ins)
	clear(x.outs)
	x.ins, x.outs, x.to, x.received, x.sent = x.ins[:0], x.outs[:0], x.to[:0], 0, 0
	x.comm, x.begun = nil, false
	e.exchanges.put(x)
}

func (x *exchange) advance() (moved, done bool) {
	for x.received < len(x.ins) && x.ins[x.received].parts == 0 {
		x.received++
	}
	for x.sent < len(x.outs) && x.outs[x.sent].parts == 0 {
		x.sent++
	}
	return false, x.received == len(x.ins) && x.sent == len(x.outs)
}

func (x *exchange) awaited(ranks []int) []int {
	for _, in := range x.ins {
		if in.parts > 0 {
			ranks = append(ranks, x.comm.group.rankOf(in.peer.rank))
		}
	}
	for i, out := range x.outs {
		if out.parts > 0 {
			ranks = append(ranks, x.to[i])
		}
	}
	return ranks
}

func (x *exchange) abandon() {
	for _, in := range x.ins {
		in.peer.repay(in)
	}
}

// withdraw takes back receives that no message has matched. No peer knows of those.
func (x *exchange) withdraw() bool {
	if x.begun || len(x.outs) > 0 || slices.ContainsFunc(x.ins, func(in *inbound) bool { return in.arrived }) {
		return false
	}
	for _, in := range x.ins {
		in.peer.posted.remove(in)
	}
	return true
}

// String describes the first part that is not complete.
func (x *exchange) String() string {
	if x.received < len(x.ins) {
		h := &x.ins[x.received].head
		return fmt.Sprintf("Recv(%v, tag %d)", h.sig, h.key)
	}
	h := &x.outs[min(x.sent, len(x.outs)-1)].head
	return fmt.Sprintf("Send(%v, tag %d)", h.sig, h.key)
}
