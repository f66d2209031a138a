package engine

import (
	"errors"
	"fmt"
	"io"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

const (
	// turn is about the most bytes that one link or one step handles before others have their turn, and
	// before the caller's context is looked at.
	turn = 256 << 10

	// minDirectRead is the least that is worth a system call of its own to save a copy.
	minDirectRead = 4 << 10
)

// pump takes frames from the link while one is expected, and reports whether it moved anything.
//
// The body of a message that nobody can use yet is best left in the link, where it will be used with no
// copy. It is set aside only if it holds up something else, or if drain is set.
func (p *peer) pump(drain bool) (moved bool) {
	for budget := turn; budget > 0 && p.link != nil; moved = true {
		var n int
		switch {
		case p.left > 0:
			n = p.readBody(drain)
		case (p.attached || drain || p.expecting()) && p.readHead(drain):
			n = turn / 256
		}
		if n == 0 {
			break
		}
		budget -= n
	}
	if moved && p.current != nil && p.current.use.large {
		reduce.Fence() // another goroutine may copy the rest, and the lock does not order these stores
	}
	return moved
}

func (p *peer) peek(least, want int) []byte {
	b, err := p.link.Peek(least, want)
	if err != nil {
		p.broken(linkError(err))
		return nil
	}
	return b
}

func linkError(err error) error {
	if err == io.EOF {
		return errors.New("closed its link")
	}
	return fmt.Errorf("lost its link: %w", err)
}

// readHead handles the next header and its attachment, if they are there.
func (p *peer) readHead(drain bool) bool {
	if p.express != nil && !p.attached && !drain {
		if there, handled := p.readSignal(); handled || !there {
			return handled
		}
	}
	if !p.attached {
		b := p.peek(headerSize, headerSize)
		if len(b) == 0 {
			return false
		}
		raceAcquire()
		*p.head.bytes() = [headerSize]byte(b)
		p.link.Release(headerSize)
		p.credit += int(p.head.credit)
	}
	if size := p.head.kind.attachmentSize(); size > 0 {
		b := p.peek(size, size)
		if p.attached = len(b) == 0; p.attached {
			return false
		}
		p.link.Release(copy(p.incoming.bytes(p.head.kind), b))
	}
	p.handle()
	return true
}

// readSignal looks for the next frame on an express link, and handles it if it has no body.
func (p *peer) readSignal() (there, handled bool) {
	w, rest := p.express.Await(0)
	if w == nil {
		return false, false
	}
	kind := kindOf(w[wordTail])
	if kind == frameEager || kind == frameData || len(rest) != kind.attachmentSize() {
		return true, false
	}
	raceAcquire()
	*p.head.words() = *w
	copy(p.incoming.bytes(kind), rest)
	p.credit += creditOf(w[wordTail])
	p.express.Skip()
	p.handle()
	return true, true
}

func (p *peer) handle() {
	p.heldAt = 0
	if err := p.dispatch(&p.head, &p.incoming); err != nil {
		p.broken(linkError(err))
	}
}

func (p *peer) dispatch(h *header, a *attachment) error {
	switch h.kind {
	case frameEager:
		return p.onMessage(h, a)
	case frameOffer, frameOffer | again:
		p.source.recall(h, a)
		return p.onMessage(h, a)
	case frameAccept, frameAccept | again:
		p.target.recall(h, a)
		return p.onAccept(h, a.window, a.number())
	case frameTaken:
		if out := p.offer(h.key); out != nil {
			p.answered(out)
		}
	case frameData:
		return p.onData(h)
	case frameWritten:
		if in := p.acceptance(h.key); in != nil {
			p.accepted.remove(in)
			p.withdraw(&in.exposed, false)
			in.pin.Collect(in.dst[in.from:])
			in.pin.Release()
			p.complete(in)
		}
	case frameInvite, frameInvite | again, frameShare:
		p.onFusion(h, a)
	case frameBye, frameAck, frameClosed:
		p.onFarewell(h)
	case frameStripe:
		return p.onStripe(h)
	case frameCredit:
		p.stagedOut = sizeClasses(h.size)
	default:
		return errProtocol
	}
	return nil
}

func (p *peer) onData(h *header) error {
	in := p.acceptance(h.key)
	if h.size > maxData || in != nil && (h.size > in.head.size-uint64(in.got) || h.size == 0 && in.head.size > 0) {
		return errProtocol
	}
	if p.left = int(h.size); in == nil {
		return nil
	}
	if in.got+p.left == int(in.head.size) {
		p.accepted.remove(in) // no further frame is awaited
	}
	if p.left == 0 {
		p.complete(in)
	} else {
		p.current = in
	}
	return nil
}

// readBody moves bytes of the current frame to where they belong, and returns how many.
func (p *peer) readBody(drain bool) (n int) {
	in := p.current
	switch {
	case in == nil:
		if n = len(p.peekBody(1)); n > 0 {
			p.link.Release(n)
		}
	case in.comm != nil && !in.use.fold && !in.detached:
		n = p.readInto(in.dst[in.got:][:p.left], in.use.large)
	case in.stash != nil:
		n = p.readInto(in.stash[in.got:][:p.left], false)
	case (drain || p.holdsUp()) && len(p.peekBody(1)) > 0:
		in.stash = p.engine.stashes.get(int(in.head.size))
		n = p.readInto(in.stash[in.got:][:p.left], false)
	}
	if n > 0 {
		p.advanceBody(n)
		if in != nil && in.comm != nil && !in.use.fold && in.got == len(in.dst) {
			p.deliver(in)
		}
	}
	return n
}

// holdsUp reports whether the current frame is stuck in front of one that a request is waiting for.
// Later messages of its own channel do not count: they have to wait for it in any case.
func (p *peer) holdsUp() bool {
	if p.heldAt != p.left {
		p.heldAt = p.left
		return false
	}
	for in := p.posted.first; in != nil; in = in.next {
		if !in.head.sameChannel(&p.current.head) {
			return true
		}
	}
	return p.awaitsReply()
}

// peekBody returns bytes of the current frame's body.
func (p *peer) peekBody(least int) []byte {
	b := p.peek(min(least, p.left, transport.Grain), p.left)
	return b[:min(len(b), p.left)]
}

func (p *peer) readInto(dst []byte, large bool) int {
	if p.reader != nil && len(dst) >= minDirectRead {
		n, err := p.reader.Read(dst)
		if err != nil {
			p.broken(linkError(err))
		}
		return n
	}
	b := p.peekBody(1)
	switch {
	case len(b) == 0:
		return 0
	case len(b) < len(dst):
		reduce.CopyPart(dst, b, large)
	default:
		reduce.Copy(dst, b, large)
	}
	p.link.Release(len(b))
	return len(b)
}

func (p *peer) advanceBody(n int) {
	if p.current != nil {
		p.current.got += n
	}
	if p.left -= n; p.left == 0 {
		p.current = nil
	}
}
