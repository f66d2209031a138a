package shm

import (
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// A link has one baton: a cell that, like a shuttle, belongs to the end that last read it. So an answer goes back in the
// cache line of its question, which crosses once each way. A ring's cell crosses twice, since its writer first has to take
// it from the reader that is watching it. Between two chiplets of an AMD EPYC that takes a third off a round trip of 8 B.
// It is slower than the rings where both ends send at once, or a message needs both lines of a cell.
//
// The baton has no number. Its stamp names its writer, and how many of the ring's cells come before it. A reader
// therefore looks at the ring first and at the baton second, and prefers the baton.
type baton struct {
	*cell
	held         bool
	passed       bool   // and no answer has come. An early look would take the line back before that is in it.
	reading      bool   // Await or Peek has returned it
	mine, theirs uint64 // a bit of the stamp for each end
}

const (
	maxBaton    = 56   // the bytes that share a line with the stamp
	batonLength = 0xff // the bits of the stamp that count them
)

func newBaton(c *cell, dialer bool) baton {
	if dialer {
		return baton{cell: c, held: true, mine: 1 << 8, theirs: 1 << 9}
	}
	return baton{cell: c, mine: 1 << 9, theirs: 1 << 8}
}

// Pass implements transport.Express.
func (l *link) Pass(head *transport.Head, body []byte) bool {
	b := &l.baton
	if b.passed = b.held && len(body) <= maxBaton-headSize && !l.eof; !b.passed {
		if len(body) > transport.MaxPassed {
			return l.passShuttle(head, body)
		}
		return l.Post(head, body)
	}
	b.held = false
	b.setBody(body)
	b.setHead(head)
	storeRelease(&b.stamp, uint64(l.writer.at.cells)<<32|b.mine|uint64(headSize+len(body)))
	l.wake(&l.writer.readerAsleep)
	return true
}

// letBatonGo waits for less time than any answer takes, before Await looks for one. Within a chiplet of Zen 3 that
// takes a round trip of 8 B from 0.196 µs to 0.142; with one pause it takes 0.192, and with three 0.166.
func letBatonGo() {
	reduce.Pause()
	reduce.Pause()
}

// batonBytes returns the length of the baton's message if that is the next, and otherwise 0.
func (r *reader) batonBytes() int {
	if r.baton.held {
		return 0
	}
	stamp := r.baton.stamp.Load()
	if stamp&^batonLength != uint64(r.at.cells)<<32|r.baton.theirs {
		return 0
	}
	return min(max(int(stamp&batonLength), headSize), maxBaton)
}

// take reports whether what has just been consumed was the baton, which is then this end's.
func (b *baton) take() bool {
	if !b.reading {
		return false
	}
	b.held, b.passed, b.reading = true, false, false
	return true
}
