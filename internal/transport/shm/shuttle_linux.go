package shm

import "github.com/tutti/tutti/internal/reduce"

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
	usualChunks = chunking{8 << 10, 16 << 10}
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

// canShuttle reports whether there is a shuttle for a body of n bytes, and cells for all its chunks.
func (w *writer) canShuttle(n int) bool {
	if w.shuttles.count == 0 || n > w.shuttles.limit {
		return false
	}
	if w.at.cells-w.seen.cells > cellCount/2 {
		w.refresh()
	}
	return w.at.cells-w.seen.cells <= cellCount/2
}

// shuttle sends a head and a body, which is not empty, in chunks from a length up.
func (w *writer) shuttle(head, body []byte, chunk int) {
	w.shuttles.count--
	number := w.shuttles.held[w.shuttles.count]
	for to := w.shuttles.mem[number]; len(body) > 0; head, chunk = nil, min(2*chunk, w.shuttles.chunks.longest) {
		n, flags := min(len(body), chunk), shuttled|number*secondShuttle
		reduce.Copy(to, body[:n], false)
		if to, body = to[n:], body[n:]; len(body) == 0 {
			flags |= lastChunk
		}
		c := w.cell(w.at.cells)
		w.publish(c, uint32(copy(c.inline[:], head)|n<<8)|flags, 0) // it takes none of the ring
	}
}
