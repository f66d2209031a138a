package gpu

import (
	"errors"
	"time"

	"github.com/tutti/tutti/internal/comm"
)

// grace is how long a peer's kernel may still write to this rank's buffers after a failure. Kernels that start
// later do nothing, and one pass over all of a GPU's memory takes a tenth of this.
const grace = time.Second

var errGivenUp = errors.New("a peer has given up the GPU calls of this communicator")

// refuse returns why a call was not queued. If the GPU itself has failed then so does c, whose other ranks would wait for the call.
func (s *Stream) refuse(c *comm.Comm, err error) error {
	if err == errCapturing { // a question to the driver would spoil the capture
		return err
	}
	if fault := s.device.driver.Err(); fault != nil {
		c.Fail(fault)
	}
	return err
}

// giveUp follows a fault of the GPU, after which no stream will pass anything.
func (s *session) giveUp(fault error) {
	s.comm.Fail(fault)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		l.finished.Store(released)
	}
}

// releaseOnFailure frees the streams of a failed communicator. It repeats itself, because a stream that is running
// through its calls writes small values over the released ones.
func (s *session) releaseOnFailure() {
	select {
	case <-s.quit:
	case <-s.comm.Failed():
	}
	if s.comm.Err() == nil { // after a failure, the other leaders must learn its cause and not that this one has closed
		return
	}
	s.markFailed()
	s.shutGates()
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		s.release(time.Since(start) > grace)
		if !s.busy() {
			return
		}
	}
}

// markFailed lets every Sync that the failure cuts short know of it, here and on the peers.
func (s *session) markFailed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = s.cause()
	if t := s.team; t != nil {
		if t.board.failed.Store(true); t.leaders != nil {
			t.leaders.Fail(s.err)
		}
	}
	for _, p := range s.pairs {
		p.board.failed.Store(true)
	}
	for _, p := range s.parties {
		p.Cancel()
	}
}

// release ends the waits before kernels and copies. With all set, it also ends the waits for the kernels of peers,
// which may be dead.
func (s *session) release(all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.team != nil {
		s.team.release(all)
	}
	for _, p := range s.pairs {
		p.release(all)
	}
	for _, l := range s.lanes {
		l.queue.done.Store(released)
	}
}

func (s *session) fail(cause error) {
	if s.busy() {
		s.comm.Fail(cause)
	}
}

// failure returns why calls were cancelled or released. A peer may have done that a moment before its reason arrives.
func (s *session) failure() error {
	s.mu.Lock()
	err, cancelled := s.err, s.team != nil && s.team.board.failed.Load()
	for _, p := range s.pairs {
		cancelled = cancelled || p.board.failed.Load()
	}
	for _, p := range s.parties {
		cancelled = cancelled || p.failed.Load()
	}
	s.mu.Unlock()
	if err != nil || !cancelled {
		return err
	}
	err = s.explain(errGivenUp)
	s.markFailed()
	return err
}

// explain fails the communicator with a vague error, unless a better one comes soon. It returns the one that won.
func (s *session) explain(vague error) error {
	select {
	case <-s.comm.Failed():
	case <-time.After(grace):
	}
	return s.abort(vague)
}
