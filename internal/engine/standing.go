package engine

import (
	"context"
	"encoding/binary"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// standing is what a link's latest offers, or its latest acceptances, have left behind. A pipeline sends from and receives
// into the same buffers without end, and such a message needs no search, no new window and no long frame.
type standing struct {
	window transport.Window // on the latest mapped buffer that the express path had
	mark   shared.Mark      // where that begins
	size   int              // its length, or 0 if the window must not be used again
	upsets uint64           // of the engine, when it was made

	told  transport.Window // in the last frame to the peer; none if signal sent that, whose queue may yet drop it
	heard transport.Window // in the last frame from the peer
}

// hold is shared.Hold. If it returns a segment, and buf has least bytes, s.window is what Expose gives for buf. The caller
// must then see the peer use that, or forget it.
func (s *standing) hold(p *peer, buf []byte, least int, write bool) *shared.Segment {
	if len(buf) <= s.size && s.upsets == p.engine.upsets && s.mark.Hold(buffer.Address(buf)) {
		return s.mark.Segment
	}
	segment := shared.Hold(buf)
	if segment != nil && len(buf) >= least {
		s.window, s.mark, s.size, s.upsets = p.mapper.Expose(buf, write), segment.Mark(buf), len(buf), p.engine.upsets
		if !s.window.Mappable() {
			s.forget()
		}
	}
	return segment
}

// forget is for a window that may not have reached the peer, or that the general path takes over: an early
// withdrawal there must not end another message too.
func (s *standing) forget() { s.size = 0 }

// tell sends an offer or an acceptance, if that can be done at once.
func (s *standing) tell(p *peer, h *expected, size int, w transport.Window, number uint64) bool {
	plain := h.tail
	if w == s.told {
		h.tail |= uint64(again) << kindShift
	}
	p.outgoing.set(w, number)
	said := p.say(h, size, p.outgoing.bytes(kindOf(h.tail)))
	if h.tail = plain; said {
		s.told = w
	}
	return said
}

// hear awaits an offer or an acceptance, whose window is then s.heard. The frame stays in the link.
func (s *standing) hear(ctx context.Context, p *peer, h *expected, size int) (number uint64, ok bool) {
	attached, ok := p.awaitSignal(ctx, h, size)
	if !ok {
		return 0, false
	}
	if len(attached) > windowSize {
		s.heard = attachmentAt(attached).window
	}
	return binary.LittleEndian.Uint64(attached[len(attached)-8:]), true
}

// recall is hear for a frame on the general path, which it gives its long form.
func (s *standing) recall(h *header, a *attachment) {
	if h.kind&again == 0 {
		s.heard = a.window
	}
	h.kind, a.window = h.kind&^again, s.heard
}
