package stream

import (
	"slices"
	"time"

	"github.com/tutti/tutti/internal/gpu/mem"
)

// Processes take turns on a GPU. A stream that waits for a flag gives its turn up, but one that waits for an event
// keeps it for the whole time slice. Frameworks join their side streams by events, so a call on one would cost two
// slices: 4,470 µs on an H200, against 305 if the host waits first.
//
// So in a process that has brought such a stream, and shares its GPU, a call is paced: it returns once the flags that
// its stream waits for are there. The limits keep calls that depend on later ones from hanging. With one hardware
// queue there is no need, since a wait for an event then stands behind that for the flag.
const (
	absentPeerPatience = 20 * time.Millisecond
	queuedWorkPatience = 100 * time.Millisecond

	// Calls that follow each other within backToBack have no event between them. After backToBackRun of those, which
	// is more than most groups have, the next ones do not wait.
	backToBack    = 6 * time.Microsecond
	backToBackRun = 4
)

// pacing is what a stream state knows of its latest calls.
type pacing struct {
	on       bool        // for the current call
	awaited  []mem.Level // by its stream
	returned time.Time
	run      int
}

// StartClock returns the time if a call on a stream has to spare the time slice, and otherwise zero.
func (s *Session) StartClock(stream *Stream) time.Time {
	if stream.foreign && stream.Handle > legacyStream {
		s.Device.sideStreams.Store(true)
	}
	if stream.foreign && s.SharesGPU.Load() && s.queues > 1 && s.Device.sideStreams.Load() {
		return time.Now()
	}
	return time.Time{}
}

// legacyStream is the highest handle of the default stream.
const legacyStream = 1

// begin decides whether a call is paced, given what StartClock has returned.
func (p *pacing) begin(began time.Time) {
	if p.run++; began.Sub(p.returned) > backToBack {
		p.run = 0
	}
	p.on, p.awaited = !began.IsZero() && p.run < backToBackRun, p.awaited[:0]
}

// noteWait records that the stream is about to wait for a flag.
func (st *State) noteWait(f mem.Flag, value uint64) {
	if mem.NoteWait(f.Cell, value); st.pacing.on {
		st.pacing.awaited = append(st.pacing.awaited, mem.Level{Cell: f.Cell, Value: value})
	}
}

// spareTimeSlice waits a limited time for the flags of the call that the stream state has just queued.
func (st *State) spareTimeSlice() {
	s, p := st.session, &st.pacing
	if p.on && !s.isOverdue() {
		for wait := (mem.Poller{}); len(p.awaited) > 0; p.awaited = slices.DeleteFunc(p.awaited, mem.Level.Reached) {
			waited := wait.Pause()
			if waited > queuedWorkPatience || waited > absentPeerPatience && s.mayBeAbsent() {
				s.mu.Lock()
				s.overdue = mark{st, st.issued.Load()}
				s.mu.Unlock()
				break
			}
		}
	}
	if s.SharesGPU.Load() {
		p.returned = time.Now()
	}
}

// isOverdue reports whether a call that has outlasted its wait is still there. Those after it need not try.
func (s *Session) isOverdue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.overdue.passed()
}

// mayBeAbsent reports whether some peer may have yet to call.
func (s *Session) mayBeAbsent() bool {
	late, all := s.peers.Late()
	return !all || len(late) > 0
}

// Paced reports whether the call will wait on the host for its flags.
func (st *State) Paced() bool { return st.pacing.on }

// SkipPacing is for a call whose peer may be waiting for this rank's next.
func (st *State) SkipPacing() { st.pacing.on = false }
