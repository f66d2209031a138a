package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/tutti/tutti/internal/transport"
)

// One direction of a link is a ring of cells and a ring of body bytes, with one writer and one reader.
//
//   - A cell is a pair of cache lines. Its stamp is stored last, and holds the cell's number, so a small
//     message costs the reader one wait for memory, and a stale cell is never taken for a new one.
//   - A cell's body lies at the next free multiple of transport.Grain in the body ring, and never wraps. Both ends
//     work out that place. Or else it lies in a bounce buffer, and the stamp is stored again as that fills.
//   - The reader publishes how far it has come only now and then, and the writer looks only when it
//     seems to be out of room.
//   - Whoever sleeps sets a flag and then looks at the ring again. Whoever changes the ring then looks
//     at the flag, with no fence between; transport.Link.Ready says who makes up for that.

const cellCount = 512

// Bodies are cut into chunks, so that the reader starts before the writer is done. Measured by
// round trips of 16 KiB to 1 MiB between two cores of an AMD EPYC.
const (
	minChunk = 8 << 10
	maxChunk = 32 << 10
)

type cell struct {
	stamp  atomic.Uint64 // number<<32 | flags | body bytes<<8 | inline bytes
	inline [maxInline]byte
}

const maxInline = 120

// The flags of a stamp.
const (
	growing      = 1 << 28 // more of the bounce buffer's body is to come
	secondBounce = 1 << 29
	bounced      = 1 << 30
)

func inlineBytes(stamp uint32) int { return int(uint8(stamp)) }
func bodyBytes(stamp uint32) int   { return int(stamp % growing >> 8) }

// setHead copies a head into a cell, after any body, so that the line with the stamp is written last and in one go: the
// reader takes that line back whenever it can. Words go one by one, as the caller has just written them, and a wider load
// would wait for those stores.
func (c *cell) setHead(head []byte) {
	const words = 6
	if len(head) != 8*words {
		copy(c.inline[:], head)
		return
	}
	to, from := (*[words]uint64)(unsafe.Pointer(&c.inline)), (*[words]uint64)(unsafe.Pointer(&head[0]))
	to[0], to[1], to[2], to[3], to[4], to[5] = from[0], from[1], from[2], from[3], from[4], from[5]
}

// storeRelease makes earlier stores visible before this one. On amd64 any store does.
func storeRelease(to *atomic.Uint64, value uint64) {
	if runtime.GOARCH == "amd64" {
		*(*uint64)(unsafe.Pointer(to)) = value
	} else {
		to.Store(value)
	}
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

// cell returns the one that follows so many. They are shuffled, or else the reader's processor would fetch ahead, and take
// the line that the writer has claimed. On an AMD EPYC that saves up to a quarter of an all-reduce of 8 B.
func (r *ring) cell(count uint32) *cell { return &r.cells[count*(2*count+1)*167%cellCount] }

// position counts cells and body bytes since the link opened, modulo 2^32.
type position struct{ cells, bytes uint32 }

func (p *position) advance(body int) {
	p.cells++
	p.bytes += padded(body)
}

func padded(body int) uint32 { return uint32(body+transport.Grain-1) &^ (transport.Grain - 1) }

// rest returns the body ring from a position to its end.
func rest(bodies []byte, at position) []byte { return bodies[int(at.bytes)&(len(bodies)-1):] }

type writer struct {
	*ring
	bodies   []byte // its length is a power of two
	at, seen position
	wideAt   uint32 // the latest cell that needed both its lines
	bounce   *bounceBuffers
	stores   storeTuner
}

// free returns how many body bytes are free, or -1 if no cell is. It asks the reader only if it knows of
// fewer than want.
func (w *writer) free(want int) int {
	n := len(w.bodies) - int(w.at.bytes-w.seen.bytes)
	if n >= want && w.at.cells-w.seen.cells < cellCount {
		return n
	}
	consumed := w.consumed.Load()
	if w.seen = (position{uint32(consumed >> 32), uint32(consumed)}); w.at.cells-w.seen.cells == cellCount {
		return -1
	}
	return len(w.bodies) - int(w.at.bytes-w.seen.bytes)
}

// write takes all of head or none, and as much of body as fits.
func (w *writer) write(head, body []byte) int {
	n := len(head) + len(body)
	switch {
	case n == 0 || w.at.cells-w.seen.cells == cellCount && w.free(0) < 0:
		return 0
	case n <= maxInline:
		c := w.cell(w.at.cells)
		if n > transport.Grain-8 {
			w.wideAt = w.at.cells
		}
		copy(c.inline[len(head):], body)
		c.setHead(head)
		w.publish(c, n, 0)
		return n
	case len(head) > 0 && w.bounce.takes(len(body)):
		w.writeBounced(head, body)
		return n
	}
	return w.writeChunks(head, body)
}

func (w *writer) writeChunks(head, body []byte) (taken int) {
	chunk := min(max(len(body)/8&^(minChunk-1), minChunk), maxChunk)
	for len(body) > 0 && taken < len(w.bodies) {
		to := rest(w.bodies, w.at)
		n := min(len(body), len(to), chunk)
		if n = min(n, w.free(n)); n <= 0 {
			break
		}
		w.stores.copy(to, body[:n])
		c := w.cell(w.at.cells)
		c.setHead(head)
		w.publish(c, len(head), n)
		taken += len(head) + n
		head, body = nil, body[n:]
	}
	return taken
}

func (w *writer) publish(c *cell, inline, body int) {
	w.at.advance(body)
	storeRelease(&c.stamp, uint64(w.at.cells)<<32|uint64(body)<<8|uint64(inline))
}

// claimAhead is for a writer that sends short messages and gets no answers. Its next atomic instruction would otherwise
// wait for the lines of each. That halves the time of a broadcast of 8 B or 1 KiB between two chiplets of an EPYC.
func (w *writer) claimAhead(body int) {
	const cells, bytes = 3, 8 << 10
	if w.claim(w.at.cells + cells); body > maxInline && body <= bytes/2 {
		claim(&rest(w.bodies, position{bytes: w.at.bytes + bytes})[0], body)
	}
}

// claim asks for the cell that follows so many: for both its lines, if a recent one needed them.
func (w *writer) claim(count uint32) {
	bytes := 1
	if w.at.cells-w.wideAt < 4 {
		bytes = maxInline
	}
	claim(&w.cell(count).inline[0], bytes)
}

type reader struct {
	*ring
	bodies   []byte
	bounce   *bounceBuffers
	at, told position

	// The cell before at: its inline bytes, and then its body.
	current     *cell
	stamp       uint32 // as last seen, but for its number
	body        []byte // from its start to the end of the memory that it is in
	taken, size int    // of both
}

// ready reports whether there are bytes to take.
func (r *reader) ready() bool {
	switch {
	case r.taken < r.size:
		return true
	case r.stamp&growing != 0:
		return uint32(r.current.stamp.Load()) != r.stamp
	}
	return uint32(r.cell(r.at.cells).stamp.Load()>>32) == r.at.cells+1
}

// peek returns the next bytes, if there are any. sane is false if the writer has broken the rules.
func (r *reader) peek() (p []byte, sane bool) {
	switch {
	case r.taken < r.size:
	case r.stamp&growing != 0:
		if !r.grow() {
			return nil, false
		}
	default:
		c := r.cell(r.at.cells)
		stamp := c.stamp.Load()
		if uint32(stamp>>32) != r.at.cells+1 {
			return nil, true
		}
		n := bodyBytes(uint32(stamp))
		if inlineBytes(uint32(stamp)) > maxInline || n > 0 && !r.findBody(uint32(stamp)) {
			return nil, false
		}
		r.at.cells++
		r.current, r.stamp, r.taken, r.size = c, uint32(stamp), 0, inlineBytes(uint32(stamp))+n
	}
	inline := inlineBytes(r.stamp)
	if r.taken < inline {
		return r.current.inline[r.taken:inline], true
	}
	return r.body[r.taken-inline : r.size-inline], true
}

// findBody goes to the body of the next cell, and reports whether that can be so long.
func (r *reader) findBody(stamp uint32) bool {
	if stamp&bounced != 0 {
		r.body = r.bounce.mem[bounceOf(stamp)]
	} else {
		r.body = rest(r.bodies, r.at)
		r.at.bytes += padded(bodyBytes(stamp))
	}
	return bodyBytes(stamp) <= len(r.body)
}

// release consumes n bytes, and reports whether that ended a cell.
func (r *reader) release(n int) bool {
	r.taken += n
	return r.taken == r.size && r.stamp&growing == 0
}

// tell publishes the position if enough has been consumed since it last did, and reports whether it has.
func (r *reader) tell() bool {
	if r.at.cells-r.told.cells < cellCount/8 && int(r.at.bytes-r.told.bytes) < len(r.bodies)/8 {
		return false
	}
	r.told = r.at
	storeRelease(&r.consumed.Uint64, uint64(r.at.cells)<<32|uint64(r.at.bytes))
	return true
}
