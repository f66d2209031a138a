package p2p

import "github.com/tutti/tutti/internal/transport"

// MaxInline is the longest message that Peek is worth trying for. Links hand longer ones over in parts.
const MaxInline = 4 << 10

// Peek is the receiver's half of a message that fits, which needs no Transfer. If the message that Recv would get is
// next in the link and whole, Peek returns its bytes, and Take must follow. Otherwise it has changed nothing.
//
// With wait set it spins for a moment, if the rank has nothing else to do.
func (ch *Channel) Peek(env *Envelope, size int, wait bool) (body []byte, ok bool) {
	ep, k := ch.ep, key{ch.context, env.Tag}
	if ep.link == nil || ep.in.left > 0 || size > MaxInline || ep.posted.has(k) || ep.unexpected.has(k) {
		return nil, false
	}
	for spins := 0; !ep.in.headed && !ep.readHeader(); spins++ {
		if !wait || ep.link == nil || !ep.worker.engine.Spin(spins) {
			return nil, false
		}
	}
	h := &ep.in.head
	if h.kind() != frameEager || (key{h.context, h.tag}) != k || h.signature != env.Signature || h.size != uint64(size) || h.digest() != env.Digest {
		return nil, false
	}
	if len(ep.in.view)-ep.in.used < size {
		if len(ep.peek(min(size, transport.Grain), size)) < size {
			return nil, false
		}
	}
	return ep.in.view[ep.in.used : ep.in.used+size], true
}

// Take consumes the message that Peek has returned.
func (ch *Channel) Take(size int) {
	ep := ch.ep
	if ep.in.headed = false; size > 0 {
		ep.consume(size)
	}
	ep.carried += uint64(size)
	ep.owe(size)
}

// RecvInline receives a message into dst if it fits, in the sense of Peek, and reports whether it has.
func (ch *Channel) RecvInline(env *Envelope, dst []byte, wait bool) bool {
	body, ok := ch.Peek(env, len(dst), wait)
	if ok {
		copy(dst, body)
		ch.Take(len(dst))
	}
	return ok
}
