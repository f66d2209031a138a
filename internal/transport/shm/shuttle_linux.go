package shm

import "github.com/tutti/tutti/internal/reduce"

// A link has two shuttles besides its rings. Each carries one body, and then belongs to the end that has read
// it. That end has the lines in its cache, so it writes its next body there without the wait that a ring's lines
// would cost it. Traffic in one direction soon runs out of shuttles, and takes the ring.
//
// On an Ice Lake Xeon this takes a quarter off a round trip of 64 KiB. It has not been tried on other processors.
const (
	minShuttled = 2 << 10
	maxShuttle  = 256 << 10
)

func shuttleSize(ringSize int) int { return min(ringSize/2, maxShuttle) }

// shuttles is one end's view of them.
type shuttles struct {
	mem   [2][]byte
	held  [2]uint32 // the numbers of those that this end may write, the latest last
	count int
	limit int // the longest body that this end sends in one
}

// take returns the number of a shuttle for a body of n bytes, if there is one.
func (s *shuttles) take(n int) (number uint32, ok bool) {
	if s.count == 0 || n < minShuttled || n > s.limit {
		return 0, false
	}
	s.count--
	return s.held[s.count], true
}

// arrive notes that a shuttle's body has been consumed.
func (s *shuttles) arrive(number uint32) {
	if s.count < len(s.held) { // or else the peer has broken the rules, and garbles only its own messages
		s.held[s.count] = number
		s.count++
	}
}

// shuttle sends a head and all of a body, in chunks of a length, if it has a shuttle and the cells for them.
func (w *writer) shuttle(head, body []byte, chunk int) bool {
	if w.at.cells-w.seen.cells > cellCount/2 && (w.free(len(w.bodies)+1) < 0 || w.at.cells-w.seen.cells > cellCount/2) {
		return false
	}
	number, ok := w.shuttles.take(len(body))
	if !ok {
		return false
	}
	for to := w.shuttles.mem[number]; len(body) > 0; head = nil {
		n, flags := min(len(body), chunk), shuttled|number*secondShuttle
		reduce.Copy(to, body[:n], false)
		if to, body = to[n:], body[n:]; len(body) == 0 {
			flags |= lastChunk
		}
		c := &w.cells[w.at.cells%cellCount]
		w.publish(c, uint32(copy(c.inline[:], head)|n<<8)|flags, 0)
	}
	return true
}
