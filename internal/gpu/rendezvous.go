package gpu

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/stream"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A rendezvous is a transfer within a pair.
//
// The end that calls first posts its buffer, or else a staging buffer that holds one piece at a time. For each piece
// its stream raises ready, and the other end's stream copies and raises done.
type rendezvous struct {
	coll.Transfer
	postedMessage
	pair  *pair
	match *postedMessage // the peer's, if it came first
}

// prepareMessages makes each message ready to be posted. One that peers cannot reach is staged in pieces of at most share bytes.
func (st state) prepareMessages(messages []rendezvous, share int, x *stream.Steps) {
	for i := range messages {
		m := &messages[i]
		m.postedMessage = postedMessage{signed: m.Payload, on: m.Route, length: m.Bytes, pieces: 1}
		first := stream.Step{Pieces: kernels.Whole(0, 0, 0)}
		var direct bool
		if m.ref, direct = st.Reachable(m.Region, m.pair.sameContext); !direct {
			m.staged, m.length, m.pieces = true, min(m.Bytes, share), (m.Bytes-1)/share+1
			if m.ref = st.StagingBuffer(m.length, m.pair.sameContext); m.Send {
				first.Pieces = kernels.Whole(m.ref.Addr, m.Addr, m.length)
			}
		}
		if st.IsCaptured() {
			m.flags = st.NewFlags(2)
		}
		if st.Await(m.reserve) {
			if first.Writes[0], _ = st.flagsOf(m.pair, m.pair.side, &m.postedMessage); st.IsCaptured() {
				st.NoteMessage(m.Peer, first.Writes[0].Cell)
			}
			x.First = append(x.First, first)
		}
	}
}

// post takes the peer's end of each message, or posts this rank's.
func (st state) post(messages []rendezvous) {
	for i := range messages {
		m := &messages[i]
		if lock := &m.pair.controlBlock.lock; st.Await(func() bool { return lock.CompareAndSwap(false, true) }) {
			m.meet()
			lock.Store(false)
		}
	}
}

// flagsOf returns the flags of one end of a message, with their values for the first piece.
func (st state) flagsOf(p *pair, side int, m *postedMessage) (ready, done stream.FlagValue) {
	if st.IsCaptured() {
		return stream.FlagValue{Flag: st.Flag(m.flags, 0), Value: stream.Raised}, stream.FlagValue{Flag: st.Flag(m.flags, 1), Value: stream.Raised}
	}
	return stream.FlagValue{Flag: p.ready(side, m.entry), Value: m.round}, stream.FlagValue{Flag: p.done(side, m.entry), Value: m.round}
}

// reserve takes a free entry, if there is one.
func (m *rendezvous) reserve() bool {
	p := m.pair
	p.mu.Lock()
	defer p.mu.Unlock()
	for range pairEntries {
		if p.cursor = (p.cursor + 1) % pairEntries; p.done(p.side, p.cursor).Load() >= p.rounds[p.cursor] {
			m.entry, m.round = p.cursor, p.rounds[p.cursor]+2 // see stream.Nudged
			p.rounds[p.cursor] = m.lastRound()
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
			if n.on.Tag == m.Tag && n.on.Send != m.Send && (oldest == nil || n.time < oldest.time) {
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
	m.time = b.latest
	b.posted[side][m.entry] = m.postedMessage
	b.open[side][m.entry/64].Or(1 << (m.entry % 64))
}

// addSteps adds the copies of the messages to which this rank came second, in the order in which the peers called, and
// the waits of the others.
func (st state) addSteps(messages []rendezvous, x *stream.Steps) {
	slices.SortStableFunc(messages, func(a, b rendezvous) int {
		return cmp.Compare(cmp.Or(a.match, &postedMessage{}).time, cmp.Or(b.match, &postedMessage{}).time)
	})
	for i := 0; i < len(messages) && !st.Failed(); i++ {
		m, stepOf, list := &messages[i], st.awaitAnswer, &x.Waits
		if m.match != nil {
			stepOf, list = st.answer, &x.Answers
		}
		s := stepOf(m)
		if s.Foreign = m.In.Foreign; st.Failed() {
			return
		} else if st.IsCaptured() {
			st.ReleaseLater(s.Wait.Cell)
			s.Writes[0] = stream.FlagValue{Flag: s.Wait.Flag, Value: 0}
		}
		*list, x.Entangled = append(*list, s), x.Entangled || s.Count > 1
	}
}

// awaitAnswer returns the step of a message that has been posted. Whenever the peer is through with a piece, it empties
// the staging buffer, or fills it with the next.
func (st state) awaitAnswer(m *rendezvous) stream.Step {
	ready, done := st.flagsOf(m.pair, m.pair.side, &m.postedMessage)
	s := stream.Step{Pieces: kernels.Pieces{Length: m.length, Count: uint32(m.pieces)}, Wait: done, Signal: ready.Plus(1)}
	if !m.staged {
		s.Length = 0
	} else if m.Send {
		s.Dst, s.DstSlots, s.Src, s.Bytes = m.ref.Addr, 1, m.Addr+uintptr(m.length), m.Bytes-m.length
	} else {
		s.Src, s.SrcSlots, s.Dst, s.Bytes = m.ref.Addr, 1, m.Addr, m.Bytes
	}
	return s
}

// answer returns the step of a message that the peer has posted.
func (st state) answer(m *rendezvous) stream.Step {
	p, theirs := m.pair, m.match
	if !st.Check(st.session.relay.AgreeOn(&m.Transfer, theirs.signed)) {
		return stream.Step{}
	}
	s := stream.Step{WithPeer: true, AcrossGPUs: p.otherGPU}
	addr, err := st.session.Device.Imports.Resolve(p.process, &theirs.ref)
	s.Pieces = kernels.Pieces{Dst: m.Addr, Src: addr, SrcSlots: 1, Bytes: m.Bytes, Length: theirs.length, Count: uint32(theirs.pieces)}
	if st.Check(err) && m.Send {
		if s.Dst, s.Src, s.DstSlots, s.SrcSlots = s.Src, s.Dst, 1, 0; m.In.Foreign {
			s.Bounce.Addr, s.Bounce.Bytes = m.ref.Addr, m.length
		}
	}
	s.Wait, s.Signal = st.flagsOf(p, 1-p.side, theirs)
	ready, done := st.flagsOf(p, p.side, &m.postedMessage)
	s.Writes[1], s.Writes[2] = done.Plus(m.pieces-1), s.Signal.Plus(theirs.pieces-1)
	if st.IsCaptured() { // the entries have only served to match the ends
		s.Writes[1] = stream.FlagValue{Flag: ready.Flag, Value: 0}
		p.done(p.side, m.entry).Store(m.lastRound())
		p.done(1-p.side, theirs.entry).Store(theirs.lastRound())
	}
	return s
}
