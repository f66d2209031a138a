package p2p

import (
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

const (
	// Turn is about the most bytes that one link or one task handles before others have their turn, and before the
	// caller's context is looked at.
	Turn = 256 << 10

	// minDirectRead is the least that is worth a system call of its own to save a copy.
	minDirectRead = 4 << 10
)

// input is the receiving half of an endpoint.
type input struct {
	view []byte // what the link last showed,
	used int    // of which it has yet to be told that so many bytes are consumed

	head       header // of the frame that is being read
	rendezvous rendezvous
	headed     bool      // it has been read and not yet handled,
	left       int       // or so many bytes of its body are next,
	current    *Transfer // which belong to this message, or to none
	heldAt     int       // left, when the body last had to wait
}

// peek returns at least least bytes of the stream, or none.
func (ep *endpoint) peek(least, want int) []byte {
	if len(ep.in.view)-ep.in.used < least {
		ep.refill(least, want)
	}
	return ep.in.view[ep.in.used:]
}

func (ep *endpoint) refill(least, want int) {
	if ep.in.used > 0 {
		ep.release()
	}
	view, err := ep.link.Peek(least, want)
	if ep.in.view = view; err != nil {
		ep.Fail(err)
	}
}

// consume takes the first n bytes that peek returned.
func (ep *endpoint) consume(n int) {
	if ep.in.used += n; ep.in.used == len(ep.in.view) {
		ep.release()
	}
}

func (ep *endpoint) release() {
	in := &ep.in
	if in.view = in.view[:0]; in.used > 0 {
		ep.link.Release(in.used)
		in.used = 0
	}
}

// pump takes frames from the link while one is expected, and reports whether it moved anything.
//
// The body of a message that nobody can use yet is best left in the link, where it will be used with no copy. It is
// set aside only if it holds up something else, or if drain is set.
func (ep *endpoint) pump(drain bool) (moved bool) {
	in := &ep.in
	for budget := Turn; budget > 0 && ep.link != nil; moved = true {
		var n int
		if in.left > 0 {
			n = ep.readBody(drain)
		} else if (ep.expected() > 0 || drain || in.headed) && ep.readFrame() {
			n = Turn / 256
		}
		if n == 0 {
			break
		}
		budget -= n
	}
	if moved && in.current != nil && in.current.use&Large != 0 {
		reduce.Fence() // another goroutine may copy the rest, and the lock does not order these stores
	}
	return moved
}

// readHeader makes in.head that of the next frame, and reports whether there is one.
func (ep *endpoint) readHeader() bool {
	in := &ep.in
	if len(in.view)-in.used < headerSize {
		if ep.refill(headerSize, headerSize); len(in.view) == 0 {
			return false
		}
	}
	raceAcquire()
	in.head, in.headed = *headerAt(&in.view[in.used]), true
	ep.credit += in.head.credit()
	ep.consume(headerSize)
	return true
}

// readFrame handles the next frame, if its header is there.
func (ep *endpoint) readFrame() bool {
	in := &ep.in
	h := &in.head
	if !in.headed && !ep.readHeader() {
		return false
	}
	if kind := h.kind(); kind == frameRTS || kind == frameCTS {
		b := ep.peek(rendezvousSize, rendezvousSize)
		if len(b) == 0 {
			return false
		}
		ep.consume(copy(in.rendezvous.bytes(), b))
	}
	in.headed, in.heldAt = false, 0
	if !ep.dispatch(h) {
		ep.Fail(errProtocol)
	}
	return true
}

// dispatch reports whether a frame makes sense.
func (ep *endpoint) dispatch(h *header) bool {
	switch h.kind() {
	case frameEager, frameRTS:
		return ep.onMessage(h)
	case frameFIN, frameCTS:
		return ep.onAnswer(h)
	case frameData, frameWritten:
		return ep.onDelivery(h)
	case frameStripe:
		return ep.onStripe(h)
	case frameControl:
		ep.worker.handler.Control(h.context, ep.rank, uint8(h.size), h.envelope())
		return true
	}
	return h.kind() == frameCredit
}

// readBody moves bytes of the current frame to where they belong, and returns how many.
func (ep *endpoint) readBody(drain bool) (n int) {
	in := &ep.in
	switch t := in.current; {
	case t == nil:
		if n = len(ep.peekBody(1)); n > 0 {
			ep.consume(n)
			in.left -= n
		}
		return n
	case t.spill != nil:
		n = ep.readInto(t.spill[t.pos:][:in.left], false)
	case t.state == receiving && t.use&Operand == 0:
		n = ep.readInto(t.buf[t.pos:][:in.left], t.use&Large != 0)
	case len(ep.peekBody(1)) == 0:
	case drain || ep.holdsUp():
		t.spill = ep.worker.buffers.get(int(t.head.size))
		n = ep.readInto(t.spill[t.pos:][:in.left], false)
	default:
		t.request.Wake()
	}
	if n > 0 {
		t := in.current
		ep.copied += uint64(n)
		ep.advanceBody(n)
		t.arrived()
	}
	return n
}

// holdsUp reports whether the current frame is stuck in front of one that a request is waiting for. Later messages
// with its own tag do not count: they have to wait for it in any case.
func (ep *endpoint) holdsUp() bool {
	in := &ep.in
	if in.heldAt != in.left {
		in.heldAt = in.left
		return false
	}
	return ep.expected() > ep.posted.countOf(key{in.current.head.context, in.current.head.tag})
}

// peekBody returns bytes of the current frame's body.
func (ep *endpoint) peekBody(least int) []byte {
	left := ep.in.left
	b := ep.peek(min(least, left, transport.Grain), left)
	return b[:min(len(b), left)]
}

func (ep *endpoint) readInto(dst []byte, large bool) int {
	if ep.reader != nil && len(dst) >= minDirectRead {
		ep.release()
		n, err := ep.reader.Read(dst)
		if err != nil {
			ep.Fail(err)
		}
		return n
	}
	b := ep.peekBody(1)
	switch {
	case len(b) == 0:
		return 0
	case len(b) < len(dst):
		reduce.CopyPart(dst, b, large)
	default:
		reduce.Copy(dst, b, large)
	}
	ep.consume(len(b))
	return len(b)
}

// advanceBody counts n bytes of the current message.
func (ep *endpoint) advanceBody(n int) {
	in := &ep.in
	in.current.pos += n
	if in.left -= n; in.left == 0 {
		in.current = nil
	}
}
