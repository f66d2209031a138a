package shm

import (
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// A link has two shuttles besides its rings. Each carries one body, and then belongs to the end that has read
// it. That end has the lines in its cache, so it writes its next body there without the wait that a ring's lines
// would cost it. Traffic in one direction soon runs out of shuttles, and takes the ring.
//
// That takes about a fifth off an exchange of 4 to 128 KiB, on an Ice Lake Xeon and on a Zen 4 EPYC.
const maxShuttle = 256 << 10

// A writer with no lines to wait for outruns the reader, so a shuttle's chunks double. On a Xeon it does so by far. On
// an EPYC the reader keeps up, and a round trip of 64 KiB takes 8% longer if it is left with a long last chunk, or
// has to wait for many short ones.
type chunking struct{ first, longest int } // the first is shorter for a short body

var (
	usualChunks = chunking{8 << 10, reduce.FullSpeed()}
	meshChunks  = chunking{minShuttleChunk, 64 << 10}
)

const minShuttleChunk = 2 << 10

func (c chunking) firstOf(body int) int {
	return min(max(body/8&^(minShuttleChunk-1), minShuttleChunk), c.first)
}

func shuttleSize(ringSize int) int { return min(ringSize/2, maxShuttle) }

// shuttles is one end's view of them.
type shuttles struct {
	mem    [2][]byte
	held   [2]uint32 // the numbers of those that this end may write, the latest last
	count  int
	limit  int // the longest body that this end sends in one
	chunks chunking
}

// arrive notes that a shuttle's body has been consumed.
func (s *shuttles) arrive(number uint32) {
	if s.count < len(s.held) { // or else the peer has broken the rules, and garbles only its own messages
		s.held[s.count] = number
		s.count++
	}
}

func shuttleOf(stamp uint32) uint32 { return stamp / secondShuttle % 2 }

// canShuttle reports whether there is a shuttle for a body of n bytes, and a cell.
func (w *writer) canShuttle(n int) bool {
	return w.shuttles.count > 0 && n <= w.shuttles.limit && w.free(0) >= 0
}

// shuttle sends a head and a body, which is not empty, in chunks from a length up. They all have one cell, so a reader
// that has fallen behind learns of several with one cache miss, and copies them in one go.
func (w *writer) shuttle(head, body []byte, chunk int) {
	w.shuttles.count--
	number, c := w.shuttles.held[w.shuttles.count], w.cell(w.at.cells)
	w.at.advance(0) // it takes none of the ring
	to, stamp := w.shuttles.mem[number], uint64(w.at.cells)<<32|uint64(shuttled|number*secondShuttle)|uint64(len(head))
	n := min(len(body), chunk)
	reduce.Copy(to, body[:n], false)
	copy(c.inline[:], head)
	for n < len(body) {
		storeRelease(&c.stamp, stamp|uint64(n)<<8|growing)
		chunk = min(2*chunk, w.shuttles.chunks.longest, len(body)-n)
		reduce.Copy(to[n:], body[n:][:chunk], false)
		n += chunk
	}
	storeRelease(&c.stamp, stamp|uint64(n)<<8)
}

// passShuttle is Pass for a body that is worth cutting.
func (l *link) passShuttle(head *transport.Head, body []byte) bool {
	if l.eof || !l.writer.canShuttle(len(body)) {
		return false
	}
	l.writer.shuttle(bytesOf(head), body, l.shuttles.chunks.firstOf(len(body)))
	l.wake(&l.writer.readerAsleep)
	return true
}

// latestStamp reads that of the cell before at again.
func (r *reader) latestStamp() uint32 { return uint32(r.cell(r.at.cells - 1).stamp.Load()) }

// peekGrowth is peek when all has been consumed that a growing shuttle was known to have.
func (r *reader) peekGrowth() ([]byte, error) {
	stamp := r.latestStamp()
	if stamp == r.at.stamp {
		return nil, nil
	}
	mem, from, to := r.shuttles.mem[shuttleOf(r.at.stamp)], bodyBytes(r.at.stamp), bodyBytes(stamp)
	if to <= from || to > len(mem) {
		return nil, transport.ErrCorrupt
	}
	r.body, r.at.stamp = mem[from:to], stamp
	return r.body, nil
}
