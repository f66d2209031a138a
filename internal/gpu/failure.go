package gpu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// grace is how long a peer's kernel may still write to this rank's buffers after a failure. Kernels that start
// later do nothing, and one pass over all of a GPU's memory takes a tenth of this.
const grace = time.Second

var errGivenUp = errors.New("a peer has given up the GPU calls of this communicator")

// refuse returns why a call was not queued. If the GPU itself has failed then so does c, whose other ranks would wait
// for the call.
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
	s.faulted.Store(true)
}

// releaseOnFailure holds the streams of a failed communicator until the program knows, and then frees them. It
// repeats that, because a stream that is running through its calls writes small values over the released ones.
func (s *session) releaseOnFailure() {
	select {
	case <-s.quit:
	case <-s.comm.Failed():
	}
	if s.comm.Err() == nil { // after a failure, the other leaders must learn its cause and not that this one has closed
		return
	}
	failed := time.Now()
	// A peer may exit the moment that its last call is complete, which this rank's stream is then about to see.
	for !s.told(failed) && time.Since(failed) < watchPeriod && s.pause() {
	}
	if s.markFailed(); s.device.server == nil {
		s.setAbortFlags()
	}
	shut := time.Now()
	for moved := shut; !s.told(failed); {
		if !s.busy() {
			moved = time.Now()
		} else if limit := s.comm.Config().Timeout; limit > 0 && time.Since(moved) > limit {
			s.endProcess(fmt.Sprintf("a GPU call has failed, and the program has not asked about it for %v", limit), s.cause())
		}
		if !s.pause() {
			return
		}
	}
	if s.device.server != nil {
		s.setAbortFlags()
		shut = time.Now()
	}
	for ok := true; ok; ok = s.pause() {
		if s.busy() {
			s.release(time.Since(shut) > grace)
		}
	}
}

// pause waits a moment, and reports whether the session goes on.
func (s *session) pause() bool {
	moment := time.Millisecond
	if !s.busy() {
		moment *= 20
	}
	select {
	case <-s.quit:
		return false
	case <-time.After(moment):
		return true
	}
}

// told reports whether the program knows of a failure, or is in a call that will return it.
func (s *session) told(failed time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listeners > 0 {
		s.err = s.cause()
		s.comm.Acknowledge()
	}
	return s.comm.Acknowledged(failed.Add(-grace))
}

// known reports whether the communicator has failed, and the program has been told.
func (s *session) known() bool {
	return s.cause() != nil && s.comm.Acknowledged(time.Now().Add(-grace))
}

// Background is the context of a call whose error the program sees only later, and so is not told by.
var Background = context.WithValue(context.Background(), backgroundKey{}, true)

type backgroundKey struct{}

// listenersIn returns how many a call with that context counts for.
func listenersIn(ctx context.Context) int {
	if ctx.Value(backgroundKey{}) != nil {
		return 0
	}
	return 1
}

// listen counts a caller in or out. On its way out, the caller must pass on the failure that it gets.
func (s *session) listen(callers int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners += callers
	return s.err
}

// endProcess is the only way left to keep a program from waiting for ever, or from using what is no result.
func (s *session) endProcess(why string, cause error) {
	fmt.Fprintf(os.Stderr, "tutti: ending rank %d, since %s: %v\n", s.comm.Rank(), why, cause)
	os.Exit(1)
}

// markFailed holds the streams here and on the peers, and lets every Sync that the failure cuts short know of it.
func (s *session) markFailed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = s.cause()
	for _, g := range s.failureFlags {
		mem.Overlay[mem.Cell](g.hold).CompareAndSwap(notHeld, held)
	}
	if t := s.team; t != nil && t.rail != nil {
		t.rail.Fail(s.err)
	}
}

// release ends the waits before kernels and copies. With all set, it also ends the waits for the kernels of peers,
// which may be dead.
func (s *session) release(all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hold.Store(mem.Released)
	for _, p := range s.serverGroups {
		p.Cancel()
	}
	if s.team != nil {
		s.team.release(all)
	}
	for _, p := range s.pairs {
		p.release(all)
	}
	for _, st := range s.streamStates {
		for _, p := range st.counted {
			for i := range countersPerPage {
				mem.Overlay[counterPage](p)[i].Store(mem.Released)
			}
		}
		if st.queue.done.Store(mem.Released); st.graph != nil && all {
			st.graph.release()
		}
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
	err, cancelled := s.err, s.hold.Cell != nil && s.hold.Load() != notHeld
	for _, p := range s.serverGroups {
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
