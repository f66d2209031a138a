package shm

import (
	"errors"
	"sync/atomic"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// One direction of a link is a ring of cells and a ring of body bytes, with one writer and one reader.
//
//   - A cell is one cache line. Its stamp is stored last, and holds the cell's number, so a small
//     message costs the reader one cache miss, and a stale cell is never taken for a new one.
//   - A cell's body lies at the next free multiple of transport.Grain in the body ring and never
//     wraps. Both ends work out that place for themselves.
//   - The reader publishes how far it has come only now and then, and the writer looks only when it
//     seems to be out of room.
//   - Whoever sleeps sets a flag and then looks at the ring again. Whoever changes the ring then looks
//     at the flag. Both use sequentially consistent atomics, so one of them sees the other.

const cellCount = 512

// Bodies are cut into chunks, so that the reader starts before the writer is done. Measured by
// round trips of 16 KiB to 1 MiB between two cores of an AMD EPYC.
const (
	minChunk = 8 << 10
	maxChunk = 32 << 10
)

type cell struct {
	stamp  atomic.Uint64 // number<<32 | body bytes<<8 | inline bytes
	inline [transport.MaxHead]byte
}

// line pads a word to a pair of cache lines, which processors fetch together.
type line struct {
	atomic.Uint64
	_ [120]byte
}

// ring is the part of a direction that has a fixed size.
type ring struct {
	consumed     line // cells<<32 | body bytes, both modulo 2^32
	readerAsleep line
	writerAsleep line
	cells        [cellCount]cell
}

// position counts cells and body bytes since the link opened, modulo 2^32.
type position struct{ cells, bytes uint32 }

func (p *position) advance(body int) {
	p.cells++
	p.bytes += uint32(body+transport.Grain-1) &^ (transport.Grain - 1)
}

type writer struct {
	*ring
	bodies   []byte // its length is a power of two
	at, seen position
}

// room returns how many body bytes the next cell can carry, or -1 if there is no cell. It asks the
// reader only if it knows of fewer than want.
func (w *writer) room(want int) int {
	size := uint32(len(w.bodies))
	if w.at.cells-w.seen.cells == cellCount || int(size-(w.at.bytes-w.seen.bytes)) < want {
		consumed := w.consumed.Load()
		w.seen = position{uint32(consumed >> 32), uint32(consumed)}
		if w.at.cells-w.seen.cells == cellCount {
			return -1
		}
	}
	return int(min(size-(w.at.bytes-w.seen.bytes), size-w.at.bytes&(size-1)))
}

// write takes all of head or none, and as much of body as fits in the ring.
func (w *writer) write(head, body []byte) int {
	if n := len(head) + len(body); n <= transport.MaxHead {
		if n == 0 || w.room(0) < 0 {
			return 0
		}
		c := &w.cells[w.at.cells%cellCount]
		copy(c.inline[copy(c.inline[:], head):], body)
		w.publish(c, n, 0)
		return n
	}
	chunk := min(max(len(body)/8&^(minChunk-1), minChunk), maxChunk)
	taken := 0
	for len(body) > 0 && taken < len(w.bodies) {
		n := min(len(body), chunk)
		if n = min(n, w.room(n)); n <= 0 {
			break
		}
		reduce.Copy(w.bodies[int(w.at.bytes)&(len(w.bodies)-1):][:n], body[:n], false)
		c := &w.cells[w.at.cells%cellCount]
		w.publish(c, copy(c.inline[:], head), n)
		taken += len(head) + n
		head, body = nil, body[n:]
	}
	return taken
}

func (w *writer) publish(c *cell, inline, body int) {
	w.at.advance(body)
	c.stamp.Store(uint64(w.at.cells)<<32 | uint64(body)<<8 | uint64(inline))
}

type reader struct {
	*ring
	bodies       []byte
	at, told     position
	inline, body []byte // what is left of the cell before at
}

var errCorrupt = errors.New("the shared-memory ring is corrupt")

// ready reports whether peek has something to return.
func (r *reader) ready() bool {
	return len(r.inline)+len(r.body) > 0 || uint32(r.cells[r.at.cells%cellCount].stamp.Load()>>32) == r.at.cells+1
}

func (r *reader) peek() ([]byte, error) {
	if len(r.inline)+len(r.body) == 0 {
		c := &r.cells[r.at.cells%cellCount]
		stamp := c.stamp.Load()
		if uint32(stamp>>32) != r.at.cells+1 {
			return nil, nil
		}
		inline, body := int(uint8(stamp)), int(uint32(stamp)>>8)
		rest := r.bodies[int(r.at.bytes)&(len(r.bodies)-1):]
		if inline > len(c.inline) || body > len(rest) {
			return nil, errCorrupt
		}
		r.inline, r.body = c.inline[:inline], rest[:body]
		r.at.advance(body)
	}
	if len(r.inline) > 0 {
		return r.inline, nil
	}
	return r.body, nil
}

// release consumes n bytes, and reports whether it has told the writer of more room.
func (r *reader) release(n int) bool {
	if len(r.inline) > 0 {
		r.inline = r.inline[n:]
	} else {
		r.body = r.body[n:]
	}
	if len(r.inline)+len(r.body) > 0 ||
		r.at.cells-r.told.cells < cellCount/8 && int(r.at.bytes-r.told.bytes) < len(r.bodies)/8 {
		return false
	}
	r.told = r.at
	r.consumed.Store(uint64(r.at.cells)<<32 | uint64(r.at.bytes))
	return true
}
