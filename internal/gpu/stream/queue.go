package stream

import (
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Trigger is a request from the GPU: 63 bits in each word.
type Trigger struct{ A, B uint64 }

// A Queue is the host's end of a ring of triggers. Its producers are kernels, by tutti.cuh, or a stream.
//
// Invariants:
//   - Ticket t uses slot t mod len(ring), and is written only once more than t - len(ring) triggers are done.
//   - The top bit of both words is set in even laps and clear in odd ones. So the consumer knows a new trigger from
//     the last lap's, and a whole one from half of one, without ever writing to the ring.
//   - One goroutine consumes, in the order of the tickets. done is at most the number that it has handled.
type Queue struct {
	Done  mem.Flag
	Ring  []slot // a power of two
	Addr  driver.Ptr
	Taken uint64
}

type slot struct{ a, b atomic.Uint64 }

const SlotBytes = 16

// NewQueue lays a queue over p, from offset on.
func NewQueue(p *mem.Pages, done *mem.Cell, offset, slots int) Queue {
	return Queue{Done: p.Flag(done), Ring: buffer.As[slot](p.Mem[offset:])[:slots], Addr: p.Addr + driver.Ptr(offset)}
}

// place returns the slot of a ticket, and the top bit of its words.
func (q *Queue) place(ticket uint64) (index int, lap uint64) {
	size := uint64(len(q.Ring))
	if ticket&size == 0 {
		lap = 1 << 63
	}
	return int(ticket & (size - 1)), lap
}

// peek returns the trigger with a ticket that has not been taken, if it has come.
func (q *Queue) peek(ticket uint64) (Trigger, bool) {
	i, lap := q.place(ticket)
	t := Trigger{q.Ring[i].a.Load() ^ lap, q.Ring[i].b.Load() ^ lap}
	return t, (t.A|t.B)>>63 == 0
}

// Take returns the next trigger, if it has come.
func (q *Queue) Take() (Trigger, bool) {
	t, ok := q.peek(q.Taken)
	if ok {
		q.Taken++
	}
	return t, ok
}

// End returns the ticket after the latest that has come. Earlier ones may still be on their way.
func (q *Queue) End() uint64 {
	end := q.Taken + uint64(len(q.Ring))
	for ; end > q.Taken; end-- {
		if _, ok := q.peek(end - 1); ok {
			break
		}
	}
	return end
}

// Finish declares the triggers taken so far done, which frees their slots.
func (q *Queue) Finish() { q.Done.Store(q.Taken) }
