package gpu

import (
	"cmp"
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"
)

// A meeting is a transfer within a pair.
type meeting struct {
	transfer
	pair   *pair
	entry  int
	round  uint64
	flags  flagsRef // in a capture, those that stand for the entry's
	lent   ref
	staged bool
	match  *note // the peer's, if it came first
}

// post takes the peer's note for each meeting, or leaves one.
func (l *lane) post(meetings []meeting) {
	for i := range meetings {
		m := &meetings[i]
		var direct bool
		if m.lent, direct = l.reachable(m.region, m.pair.sameContext); !direct {
			if m.lent, m.staged = l.stagingBuffer(m.bytes, m.pair.sameContext), true; m.send {
				l.copy(m.lent.addr, m.addr, m.bytes)
			}
		}
		if l.graph != nil {
			m.flags = l.newFlags(2)
		}
		if l.await(m.reserve) {
			ready, _ := l.flagsOf(m.pair, m.pair.side, m.entry, m.round, m.flags)
			l.write(ready.flag, ready.value)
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

// flagsOf returns the flags of one end of a message, with the values that they get.
func (l *lane) flagsOf(p *pair, side, entry int, round uint64, inGraph flagsRef) (ready, done flagValue) {
	if l.graph != nil {
		return flagValue{l.flag(inGraph, 0), raised}, flagValue{l.flag(inGraph, 1), raised}
	}
	return flagValue{p.ready(side, entry), round}, flagValue{p.done(side, entry), round}
}

// reserve takes a free entry, if there is one.
func (m *meeting) reserve() bool {
	p := m.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	for range pairEntries {
		if p.cursor = (p.cursor + 1) % pairEntries; p.done(p.side, p.cursor).Load() >= p.rounds[p.cursor] {
			p.rounds[p.cursor] += 2 // see nudged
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
	b.notes[side][m.entry] = note{m.payload, m.tag, m.send, m.entry, m.round, b.latest, m.lent, m.flags}
	b.open[side][m.entry/64].Or(1 << (m.entry % 64))
}

// stepsOf returns the copies of the meetings to which this rank came second, in the order in which the peers called,
// and the waits of the others.
func (l *lane) stepsOf(meetings []meeting) (answers, waits []step) {
	slices.SortStableFunc(meetings, func(a, b meeting) int {
		return cmp.Compare(cmp.Or(a.match, &note{}).time, cmp.Or(b.match, &note{}).time)
	})
	for i := 0; i < len(meetings) && l.err == nil; i++ {
		m := &meetings[i]
		s, list := step{foreign: m.in.Foreign}, &waits
		if m.match != nil {
			s, list = l.answerTo(m), &answers
		} else if _, s.wait = l.flagsOf(m.pair, m.pair.side, m.entry, m.round, m.flags); m.staged && !m.send {
			s.dst, s.src, s.bytes = m.addr, m.lent.addr, m.bytes
		}
		if l.err != nil {
			return nil, nil
		} else if l.graph != nil {
			l.graph.noteWait(s.wait.cell)
			s.writes[0] = flagValue{s.wait.flag, 0}
		}
		*list = append(*list, s)
	}
	return answers, waits
}

func (l *lane) answerTo(m *meeting) step {
	p, theirs := m.pair, m.match
	if !l.check(l.session.agreeOn(&m.transfer, theirs.payload)) {
		return step{}
	}
	s := step{dst: m.addr, bytes: m.bytes, withPeer: true, acrossGPUs: p.otherGPU, foreign: m.in.Foreign}
	if s.foreign {
		if s.dst = m.lent.addr; !m.send {
			s.unstage = m.region
		}
	}
	var err error
	if s.src, err = l.session.device.imports.resolve(p.process, &theirs.ref); l.check(err) && m.send {
		s.dst, s.src = s.src, s.dst
	}
	s.wait, s.writes[1] = l.flagsOf(p, 1-p.side, theirs.entry, theirs.round, theirs.flags)
	if l.graph == nil {
		s.writes[0] = flagValue{p.done(p.side, m.entry), m.round}
	} else { // the entries have only carried the notes
		p.done(p.side, m.entry).Store(m.round)
		p.done(1-p.side, theirs.entry).Store(theirs.round)
	}
	return s
}
