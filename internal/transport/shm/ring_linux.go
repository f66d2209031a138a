package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/tutti/tutti/internal/contest"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// One direction of a link is a ring of cells and a ring of body bytes, with one writer and one reader.
//
//   - A cell is a pair of cache lines. Its stamp is stored last, and holds the cell's number, so a small
//     message costs the reader one wait for memory, and a stale cell is never taken for a new one.
//   - A cell's body lies at the next free multiple of transport.Grain in the body ring or, if
//     its stamp says so, at the next page or the start. It never wraps. Both ends work out that place.
//     Or else the body lies in a shuttle, and the stamp is stored again as that fills.
//   - The reader publishes how far it has come only now and then, and the writer looks only when it
//     seems to be out of room.
//   - Whoever sleeps sets a flag and then looks at the ring again. Whoever changes the ring then looks
//     at the flag, but with no fence between, which would stall each message for a cache miss. So the
//     sleeper makes up for it: it waits out the peer's store buffer before it looks.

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

const (
	maxInline = 120
	headSize  = int(unsafe.Sizeof(transport.Head{}))
)

// The flags of a stamp.
const (
	restart       = 1 << 7  // the body lies at the start of the ring
	growing       = 1 << 28 // more of the shuttle's body is to come
	secondShuttle = 1 << 29
	shuttled      = 1 << 30
	paged         = 1 << 31 // the body lies at the start of a page
)

func bodyBytes(stamp uint32) int { return int(stamp % growing >> 8) }

func bytesOf(head *transport.Head) []byte { return (*[headSize]byte)(unsafe.Pointer(head))[:] }

func (c *cell) head() *transport.Head { return (*transport.Head)(unsafe.Pointer(&c.inline)) }

// setHead goes word by word, as the caller has just written them: a wider load would wait for those stores.
func (c *cell) setHead(head *transport.Head) {
	to := c.head()
	to[0], to[1], to[2], to[3], to[4], to[5] = head[0], head[1], head[2], head[3], head[4], head[5]
}

// setBody does the same, if the body is whole words. It goes backward, so that the line with the stamp is written
// in one go: the reader takes that line back whenever it can.
func (c *cell) setBody(body []byte) {
	to := c.inline[headSize:][:len(body)]
	if len(body)%8 != 0 {
		copy(to, body)
		return
	}
	dst, src := unsafe.Pointer(unsafe.SliceData(to)), unsafe.Pointer(unsafe.SliceData(body))
	for at := len(body) - 8; at >= 0; at -= 8 {
		*(*[8]byte)(unsafe.Add(dst, at)) = *(*[8]byte)(unsafe.Add(src, at))
	}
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
	p.bytes += uint32(body+transport.Grain-1) &^ (transport.Grain - 1)
}

// A reader's processor fetches ahead to the end of a page, and so takes the lines that the next body would
// go to. So while there is room to spare, a posted body has pages of its own, and the writer claims the
// start of the next one early. On an AMD EPYC that takes a quarter off a call of 1 KiB.
const (
	page       = 4 << 10
	maxClaimed = 2 << 10
)

// toPage returns the bytes from p to the next start of a page.
func (p position) toPage() int { return int(-p.bytes % page) }

type writer struct {
	*ring
	bodies   []byte // its length is a power of two
	at, seen position
	wideAt   uint32 // the latest cell that may have been posted with both its lines
	shuttles *shuttles
	stores   contest.Contest // cached against non-temporal
	untimed  int             // bytes until the next round of it
}

const (
	minStreamed = 8 << 10
	timeEvery   = 128 << 10
	tryEvery    = 16 << 20 // the slower stores, at least
)

// fill copies a body into the ring. A cached store has to take each line back from the reader, which is
// quick if the two share a cache. If not, the way through memory is faster, though the reader pays for it too.
func (w *writer) fill(to, body []byte) {
	if len(body) < minStreamed {
		copy(to, body)
		return
	}
	if w.untimed -= len(body); w.untimed > 0 {
		reduce.Copy(to, body, w.stores.Leader() == 1)
		return
	}
	way, began := w.stores.Next(tryEvery/timeEvery), contest.Now()
	reduce.Copy(to, body, way == 1)
	w.stores.Record(way, reduce.HandoverCost(contest.Now()-began, way == 1), len(body))
	w.untimed = timeEvery
}

// free returns how many body bytes are free, or -1 if no cell is. It asks the reader only if it knows of
// fewer than want.
func (w *writer) free(want int) int {
	n := len(w.bodies) - int(w.at.bytes-w.seen.bytes)
	if n >= want && w.at.cells-w.seen.cells < cellCount {
		return n
	}
	if w.refresh(); w.at.cells-w.seen.cells == cellCount {
		return -1
	}
	return len(w.bodies) - int(w.at.bytes-w.seen.bytes)
}

// refresh finds out how far the reader has come.
func (w *writer) refresh() {
	consumed := w.consumed.Load()
	w.seen = position{uint32(consumed >> 32), uint32(consumed)}
}

// rest returns the body ring from a position to its end.
func rest(bodies []byte, at position) []byte { return bodies[int(at.bytes)&(len(bodies)-1):] }

// post takes a head and a body in one cell, or neither.
func (w *writer) post(head *transport.Head, body []byte) bool {
	if len(body) > maxInline-headSize {
		return w.postBody(head, body)
	}
	if w.at.cells-w.seen.cells == cellCount && w.free(0) < 0 {
		return false
	}
	c := w.cell(w.at.cells)
	if len(body) == 8 {
		*(*[8]byte)(c.inline[headSize:]) = [8]byte(body)
	} else if len(body) > 0 {
		c.setBody(body)
		w.wideAt = w.at.cells
	}
	c.setHead(head)
	w.publish(c, uint32(headSize+len(body)), 0)
	return true
}

// claimNext asks for the next cell: for both its lines, if a recent one needed them.
func (w *writer) claimNext() {
	bytes := 1
	if w.at.cells-w.wideAt < 4 {
		bytes = maxInline
	}
	claim(&w.cell(w.at.cells).inline[0], bytes)
}

// postBody is post for a body that goes into the ring.
func (w *writer) postBody(head *transport.Head, body []byte) bool {
	if w.canShuttle(len(body)) {
		w.shuttle(bytesOf(head), body, len(body))
		return true
	}
	to, skipped, inline, n := rest(w.bodies, w.at), 0, uint32(headSize), len(body)
	if gap, half := w.at.toPage(), len(w.bodies)/2; gap+n <= len(to) && w.free(half+n) >= half+n {
		to, skipped, inline = to[gap:], gap, inline|paged
	} else if len(to) < n {
		to, skipped, inline = w.bodies, len(to), inline|restart
	}
	if w.free(skipped+n) < skipped+n {
		return false
	}
	w.at.bytes += uint32(skipped)
	w.fill(to, body)
	c := w.cell(w.at.cells)
	c.setHead(head)
	if w.publish(c, inline, n); inline&paged != 0 {
		claim(&w.bodies[(int(w.at.bytes)+w.at.toPage())&(len(w.bodies)-1)], min(n, maxClaimed))
	}
	return true
}

// write takes all of head or none, and as much of body as fits in the ring.
func (w *writer) write(head, body []byte) int {
	if n := len(head) + len(body); n <= maxInline {
		if n == 0 || w.free(0) < 0 {
			return 0
		}
		c := w.cell(w.at.cells)
		copy(c.inline[copy(c.inline[:], head):], body)
		w.publish(c, uint32(n), 0)
		return n
	}
	if len(head) > 0 && w.canShuttle(len(body)) {
		w.shuttle(head, body, w.shuttles.chunks.firstOf(len(body)))
		return len(head) + len(body)
	}
	chunk := min(max(len(body)/8&^(minChunk-1), minChunk), maxChunk)
	taken := 0
	for len(body) > 0 && taken < len(w.bodies) {
		to := rest(w.bodies, w.at)
		n := min(len(body), len(to), chunk)
		if n = min(n, w.free(n)); n <= 0 {
			break
		}
		w.fill(to, body[:n])
		c := w.cell(w.at.cells)
		w.publish(c, uint32(copy(c.inline[:], head)), n)
		taken += len(head) + n
		head, body = nil, body[n:]
	}
	return taken
}

// publish stamps a cell. inline includes the flags.
func (w *writer) publish(c *cell, inline uint32, body int) {
	w.at.advance(body)
	storeRelease(&c.stamp, uint64(w.at.cells)<<32|uint64(body)<<8|uint64(inline))
}

// A cursor is how far a reader has come.
type cursor struct {
	position
	stamp uint32 // of the cell before, as last seen, but for its number
}

type reader struct {
	*ring
	bodies       []byte
	shuttles     *shuttles
	baton        baton
	at           cursor
	told         position
	awaited      cursor // after the cell that Await returned
	inline, body []byte // what is left of the cell before at
	onMesh       bool
}

// ready reports whether peek has something to return.
func (r *reader) ready() bool {
	if len(r.inline)+len(r.body) > 0 {
		return true
	}
	if r.at.stamp&growing != 0 {
		return r.latestStamp() != r.at.stamp
	}
	return uint32(r.cell(r.at.cells).stamp.Load()>>32) == r.at.cells+1 || r.batonBytes() > 0
}

// bodyOf returns the body of the cell with a stamp, which is next, and the cursor after it.
func (r *reader) bodyOf(stamp uint32) (body []byte, after cursor, ok bool) {
	n := bodyBytes(stamp)
	body, after = rest(r.bodies, r.at.position), cursor{r.at.position, stamp}
	switch gap := after.toPage(); {
	case stamp&shuttled != 0:
		body = r.shuttles.mem[shuttleOf(stamp)]
	case stamp&restart != 0:
		body, after.bytes = r.bodies, after.bytes+uint32(len(body))
	case stamp&paged != 0:
		body, after.bytes = body[gap:], after.bytes+uint32(gap)
	}
	if n > len(body) || stamp%restart > maxInline {
		return nil, after, false
	}
	if stamp&shuttled != 0 {
		after.advance(0)
	} else {
		after.advance(n)
	}
	return body[:n], after, true
}

func (r *reader) peek() ([]byte, error) {
	if len(r.inline)+len(r.body) == 0 {
		if r.at.stamp&growing != 0 {
			return r.peekGrowth()
		}
		c := r.cell(r.at.cells)
		stamp := c.stamp.Load()
		if n := r.batonBytes(); n > 0 {
			r.inline, r.baton.reading = r.baton.inline[:n], true
			return r.inline, nil
		}
		if uint32(stamp>>32) != r.at.cells+1 {
			return nil, nil
		}
		body, after, ok := r.bodyOf(uint32(stamp))
		if !ok {
			return nil, transport.ErrCorrupt
		}
		r.inline, r.body, r.at = c.inline[:stamp%restart], body, after
	}
	if len(r.inline) > 0 {
		return r.inline, nil
	}
	return r.body, nil
}

// tightSpins is how often Await looks before it begins to pause, which lets a core's other thread run but
// can add 30 ns on an EPYC. On a Xeon's mesh a call of 8 B is up to a tenth quicker if it pauses from the start.
const tightSpins = 512

// Await implements transport.Express.
func (r *reader) Await(spins int) (*transport.Head, []byte) {
	c, number := r.cell(r.at.cells), r.at.cells+1
	var stamp uint64
	if r.baton.passed && spins > 0 && !r.onMesh {
		letBatonGo()
	}
	for i := 0; ; i++ {
		stamp = c.stamp.Load()
		if n := r.batonBytes(); n > 0 {
			r.baton.reading = true
			return r.baton.head(), r.baton.inline[headSize:n]
		}
		if uint32(stamp>>32) == number {
			break
		}
		if i >= spins {
			return nil, nil
		}
		if i < tightSpins && !r.onMesh && !r.baton.passed {
			atomic.LoadUint64((*uint64)(unsafe.Pointer(&c.inline[56]))) // so that both lines are on their way at once
		} else {
			reduce.Pause()
		}
	}
	r.baton.passed = false
	if inline := int(uint32(stamp)); inline >= headSize && inline <= len(c.inline) {
		r.awaited = cursor{position: position{number, r.at.bytes}}
		return c.head(), c.inline[headSize:inline]
	}
	body, after, ok := r.bodyOf(uint32(stamp))
	if !ok || int(stamp%restart) != headSize {
		return nil, nil // peek deals with it
	}
	r.awaited = after
	return c.head(), body
}

// release consumes n bytes, and reports whether it has told the writer of more room.
func (r *reader) release(n int) bool {
	if len(r.inline) > 0 {
		r.inline = r.inline[n:]
	} else {
		r.body = r.body[n:]
	}
	return len(r.inline)+len(r.body) == 0 && !r.baton.take() && r.finish()
}

// finish ends the cell before at. It publishes the position if enough has been consumed since it last did, and
// reports whether it has.
func (r *reader) finish() bool {
	if r.at.stamp&shuttled != 0 {
		if r.at.stamp&growing != 0 {
			return false
		}
		r.shuttles.arrive(shuttleOf(r.at.stamp))
		r.at.stamp = 0
	}
	if r.at.cells-r.told.cells < cellCount/8 && int(r.at.bytes-r.told.bytes) < len(r.bodies)/8 {
		return false
	}
	r.told = r.at.position
	storeRelease(&r.consumed.Uint64, uint64(r.at.cells)<<32|uint64(r.at.bytes))
	return true
}
