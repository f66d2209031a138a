package gpu

import (
	"cmp"
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A meeting is a transfer within a pair.
type meeting struct {
	transfer
	pair   *pair
	entry  int
	round  uint64
	lent   ref
	match  *note      // the peer's, if it came first
	theirs driver.Ptr // the memory of match
}

// post takes the peer's note for each meeting, or leaves one.
func (l *lane) post(meetings []meeting) {
	for i := range meetings {
		m := &meetings[i]
		m.lent = l.lend(m.region, !m.send, m.pair.sameContext)
		if l.await(m.reserve) {
			l.write(m.pair.ready(m.pair.side, m.entry), m.round)
		}
	}
	l.flush()
	for i := range meetings {
		m := &meetings[i]
		if lock := &m.pair.board.lock; l.await(func() bool { return lock.CompareAndSwap(false, true) }) {
			m.meet()
			lock.Store(false)
		}
	}
}

// reserve takes a free entry, if there is one.
func (m *meeting) reserve() bool {
	p := m.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	for range pairEntries {
		if p.cursor = (p.cursor + 1) % pairEntries; p.done(p.side, p.cursor).Load() >= p.rounds[p.cursor] {
			p.rounds[p.cursor]++
			m.entry, m.round = p.cursor, p.rounds[p.cursor]
			return true
		}
	}
	return false
}

// meet runs under the board's lock.
func (m *meeting) meet() {
	b, side := m.pair.board, m.pair.side
	var oldest *note
	for word := range b.open[1-side] {
		for set := b.open[1-side][word].Load(); set != 0; set &= set - 1 {
			n := &b.notes[1-side][word*64+bits.TrailingZeros64(set)]
			if n.tag == m.tag && n.send != m.send && (oldest == nil || n.time < oldest.time) {
				oldest = n
			}
		}
	}
	if oldest != nil {
		m.match = new(*oldest)
		b.open[1-side][oldest.entry/64].And(^(1 << (oldest.entry % 64)))
		return
	}
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // this clock always exists
	b.latest = max(now.Nano(), b.latest+1)
	b.notes[side][m.entry] = note{m.payload, m.tag, m.send, m.entry, m.round, b.latest, m.lent}
	b.open[side][m.entry/64].Or(1 << (m.entry % 64))
}

// serve queues the copies of the meetings to which this rank came second. It takes them in the order in which the
// peers called, as a peer's stream may reach its later message only after its earlier one.
func (l *lane) serve(meetings []meeting) {
	var second []*meeting
	for i := range meetings {
		if m := &meetings[i]; m.match != nil && l.err == nil && l.check(l.session.agreeOn(&m.transfer, m.match.payload)) {
			var err error
			m.theirs, err = l.session.device.resolve(m.pair.process, &m.match.ref)
			l.check(err)
			second = append(second, m)
		}
	}
	slices.SortFunc(second, func(a, b *meeting) int { return cmp.Compare(a.match.time, b.match.time) })
	for _, m := range second {
		p, dst, src := m.pair, m.lent.addr, m.theirs
		if m.send {
			dst, src = src, dst
		}
		if l.wait(p.ready(1-p.side, m.match.entry), m.match.round); l.flush() {
			batch := l.folds(kernels.Spec{In: elem.Uint8, Out: elem.Uint8})
			batch.Add([]driver.Ptr{dst}, []driver.Ptr{src}, m.bytes)
			l.check(batch.End())
		}
		l.write(p.done(1-p.side, m.match.entry), m.match.round)
		l.write(p.done(p.side, m.entry), m.round)
	}
}
