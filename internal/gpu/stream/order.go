package stream

import "github.com/tutti/tutti/internal/gpu/driver"

// A mark is the end of a call that was not captured, or of none.
type mark struct {
	state *State
	call  uint64
}

func (m mark) passed() bool { return m.state == nil || m.state.finished.Load() >= m.call }

// A capturedCall is the end of a collective in a graph.
type capturedCall struct {
	driver.Capture
	state *State
}

// FollowCollectives orders the call after the session's latest collective, on any stream, or any branch of its graph.
func (st *State) FollowCollectives() {
	s := st.session
	if last := s.last; st.graph == nil && last.state != nil && last.state != st {
		st.Wait(last.state.finished, last.call)
	} else if last := s.lastCaptured; st.graph != nil && last.ID == st.graph.capture && last.state != st && st.err == nil {
		st.Check(s.Device.graphs.Follow(st.Stream.Handle, last.Last))
	}
}

// FollowLaunches orders a captured collective after those of the graphs that are launched before its own, on any stream.
// One that is relayed needs this, since the hosts match those by their order. All of a session's are, or none.
func (st *State) FollowLaunches() {
	s := st.session
	if s.lastLaunched == nil && st.err == nil {
		s.lastLaunched, st.err = s.Device.graphs.NewMark()
	}
	if s.lastCaptured.ID != st.graph.capture && st.err == nil {
		st.err = s.lastLaunched.Await(st.Stream.Handle)
	}
}

// AwaitCollectives waits on the host for the session's collectives that were not captured.
func (st *State) AwaitCollectives() bool { return st.Await(st.session.last.passed) }

// EndCollective is End for a collective.
func (st *State) EndCollective() error {
	s, on, call := st.session, st.Stream, st.issued.Load()
	if err := st.End(); st.graph == nil {
		s.last = mark{st, call}
		return err
	} else if err != nil {
		return err
	}
	if s.lastLaunched != nil {
		if err := s.lastLaunched.Record(on.Handle); err != nil {
			return s.Abort(err)
		}
	}
	capture, err := on.Capture()
	if err != nil {
		return s.Abort(err)
	}
	s.lastCaptured = capturedCall{capture, st}
	return nil
}
