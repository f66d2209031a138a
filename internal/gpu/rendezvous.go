package gpu

import (
	"cmp"
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/ipc"
)

// A rendezvous is a transfer within a pair.
type rendezvous struct {
	transfer
	pair     *pair
	entry    int
	round    uint64
	flags    flagsRef // in a capture, those that stand for the entry's
	exported ipc.Ref
	staged   bool
	match    *postedMessage // the peer's, if it came first
}

// post takes the peer's end of each message, or posts this rank's.
func (st *streamState) post(messages []rendezvous) {
	for i := range messages {
		m := &messages[i]
		var direct bool
		if m.exported, direct = st.reachable(m.Region, m.pair.sameContext); !direct {
			if m.exported, m.staged = st.stagingBuffer(m.Bytes, m.pair.sameContext), true; m.send {
				st.copy(m.exported.Addr, m.Addr, m.Bytes)
			}
		}
		if st.graph != nil {
			m.flags = st.newFlags(2)
		}
		if st.await(m.reserve) {
			ready, _ := st.flagsOf(m.pair, m.pair.side, m.entry, m.round, m.flags)
			st.write(ready.Flag, ready.value)
		}
	}
	st.flush()
	for i := range messages {
		m := &messages[i]
		if lock := &m.pair.controlBlock.lock; st.await(func() bool { return lock.CompareAndSwap(false, true) }) {
			m.meet()
			lock.Store(false)
		}
	}
}

// flagsOf returns the flags of one end of a message, with the values that they get.
func (st *streamState) flagsOf(p *pair, side, entry int, round uint64, inGraph flagsRef) (ready, done flagValue) {
	if st.graph != nil {
		return flagValue{st.flag(inGraph, 0), raised}, flagValue{st.flag(inGraph, 1), raised}
	}
	return flagValue{p.ready(side, entry), round}, flagValue{p.done(side, entry), round}
}

// reserve takes a free entry, if there is one.
func (m *rendezvous) reserve() bool {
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

// meet runs under the control block's lock.
func (m *rendezvous) meet() {
	b, side := m.pair.controlBlock, m.pair.side
	var oldest *postedMessage
	for word := range b.open[1-side] {
		for set := b.open[1-side][word].Load(); set != 0; set &= set - 1 {
			n := &b.posted[1-side][word*64+bits.TrailingZeros64(set)]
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
	b.posted[side][m.entry] = postedMessage{m.payload, m.tag, m.send, m.entry, m.round, b.latest, m.exported, m.flags}
	b.open[side][m.entry/64].Or(1 << (m.entry % 64))
}

// stepsOf returns the copies of the messages to which this rank came second, in the order in which the peers called,
// and the waits of the others.
func (st *streamState) stepsOf(messages []rendezvous) (answers, waits []step) {
	slices.SortStableFunc(messages, func(a, b rendezvous) int {
		return cmp.Compare(cmp.Or(a.match, &postedMessage{}).time, cmp.Or(b.match, &postedMessage{}).time)
	})
	for i := 0; i < len(messages) && st.err == nil; i++ {
		m := &messages[i]
		s, list := step{foreign: m.In.Foreign}, &waits
		if m.match != nil {
			s, list = st.answerTo(m), &answers
		} else if _, s.wait = st.flagsOf(m.pair, m.pair.side, m.entry, m.round, m.flags); m.staged && !m.send {
			s.dst, s.src, s.bytes = m.Addr, m.exported.Addr, m.Bytes
		}
		if st.err != nil {
			return nil, nil
		} else if st.graph != nil {
			st.graph.noteWait(s.wait.Cell)
			s.writes[0] = flagValue{s.wait.Flag, 0}
		}
		*list = append(*list, s)
	}
	return answers, waits
}

func (st *streamState) answerTo(m *rendezvous) step {
	p, theirs := m.pair, m.match
	if !st.check(st.session.agreeOn(&m.transfer, theirs.payload)) {
		return step{}
	}
	s := step{dst: m.Addr, bytes: m.Bytes, withPeer: true, acrossGPUs: p.otherGPU, foreign: m.In.Foreign}
	if s.foreign {
		if s.dst = m.exported.Addr; !m.send {
			s.unstage = m.Region
		}
	}
	var err error
	if s.src, err = st.session.device.imports.Resolve(p.process, &theirs.ref); st.check(err) && m.send {
		s.dst, s.src = s.src, s.dst
	}
	s.wait, s.writes[1] = st.flagsOf(p, 1-p.side, theirs.entry, theirs.round, theirs.flags)
	if st.graph == nil {
		s.writes[0] = flagValue{p.done(p.side, m.entry), m.round}
	} else { // the entries have only served to match the ends
		p.done(p.side, m.entry).Store(m.round)
		p.done(1-p.side, theirs.entry).Store(theirs.round)
	}
	return s
}
