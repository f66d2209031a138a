package gpu

import (
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A trigger is a request from the GPU: 63 bits in each word.
type trigger struct{ a, b uint64 }

// A queue is the host's end of a ring of triggers. Its producers are kernels, by tutti.cuh, or a stream.
//
// Invariants:
//   - Ticket t uses slot t mod len(ring), and is written only once more than t - len(ring) triggers are done.
//   - The top bit of both words is set in even laps and clear in odd ones. So the consumer knows a new trigger from
//     the last lap's, and a whole one from half of one, without ever writing to the ring.
//   - One goroutine consumes, in the order of the tickets. done is at most the number that it has handled.
type queue struct {
	done  mem.Flag
	ring  []slot // a power of two
	addr  driver.Ptr
	taken uint64
}

type slot struct{ a, b atomic.Uint64 }

const slotBytes = 16

// newQueue lays a queue over p, from offset on.
func newQueue(p *mem.Pages, done *mem.Cell, offset, slots int) queue {
	return queue{done: p.Flag(done), ring: buffer.As[slot](p.Mem[offset:])[:slots], addr: p.Addr + driver.Ptr(offset)}
}

// place returns the slot of a ticket, and the top bit of its words.
func (q *queue) place(ticket uint64) (index int, lap uint64) {
	size := uint64(len(q.ring))
	if ticket&size == 0 {
		lap = 1 << 63
	}
	return int(ticket & (size - 1)), lap
}

// peek returns the trigger with a ticket that has not been taken, if it has come.
func (q *queue) peek(ticket uint64) (trigger, bool) {
	i, lap := q.place(ticket)
	t := trigger{q.ring[i].a.Load() ^ lap, q.ring[i].b.Load() ^ lap}
	return t, (t.a|t.b)>>63 == 0
}

// take returns the next trigger, if it has come.
func (q *queue) take() (trigger, bool) {
	t, ok := q.peek(q.taken)
	if ok {
		q.taken++
	}
	return t, ok
}

// end returns the ticket after the latest that has come. Earlier ones may still be on their way.
func (q *queue) end() uint64 {
	end := q.taken + uint64(len(q.ring))
	for ; end > q.taken; end-- {
		if _, ok := q.peek(end - 1); ok {
			break
		}
	}
	return end
}

// finish declares the triggers taken so far done, which frees their slots.
func (q *queue) finish() { q.done.Store(q.taken) }
