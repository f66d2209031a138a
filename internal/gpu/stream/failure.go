package stream

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/progress"
)

// Grace is how long a peer's kernel may still write to this rank's buffers after a failure. Kernels that start
// later do nothing, and one pass over all of a GPU's memory takes a tenth of this.
const Grace = time.Second

var ErrGivenUp = errors.New("a peer has given up the GPU calls of this communicator")

// giveUp follows a fault of the GPU, after which no stream will pass anything.
func (s *Session) giveUp(fault error) {
	s.Comm.Fail(fault)
	s.faulted.Store(true)
}

// releaseOnFailure holds the streams of a failed communicator until the program knows, and then frees them. It
// repeats that, because a stream that is running through its calls writes small values over the released ones.
func (s *Session) releaseOnFailure() {
	select {
	case <-s.quit:
	case <-s.Comm.Failed():
	}
	if s.Comm.Err() == nil { // after a failure, the other leaders must learn its cause and not that this one has closed
		return
	}
	failed := time.Now()
	// A peer may exit the moment that its last call is complete, which this rank's stream is then about to see.
	for !s.told(failed) && time.Since(failed) < 3*progress.Tick && s.pause() {
	}
	if s.markFailed(); s.Device.Server == nil {
		s.setAbortFlags()
	}
	shut := time.Now()
	for moved := shut; !s.told(failed); {
		if !s.busy() {
			moved = time.Now()
		} else if limit := s.Comm.Config().Timeout; limit > 0 && time.Since(moved) > limit {
			s.endProcess(fmt.Sprintf("a GPU call has failed, and the program has not asked about it for %v", limit), s.Cause())
		}
		if !s.pause() {
			return
		}
	}
	if s.Device.Server != nil {
		s.setAbortFlags()
		shut = time.Now()
	}
	for ok := true; ok; ok = s.pause() {
		if s.busy() {
			s.release(time.Since(shut) > Grace)
		}
	}
}

// pause waits a moment, and reports whether the session goes on.
func (s *Session) pause() bool {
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
func (s *Session) told(failed time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listeners > 0 {
		s.err = s.Cause()
		s.Comm.Acknowledge()
	}
	return s.Comm.Acknowledged(failed.Add(-Grace))
}

// Known reports whether the communicator has failed, and the program has been told.
func (s *Session) Known() bool {
	return s.Cause() != nil && s.Comm.Acknowledged(time.Now().Add(-Grace))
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

// Listen counts a caller in or out. On its way out, the caller must pass on the failure that it gets.
func (s *Session) Listen(callers int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners += callers
	return s.err
}

// endProcess is the only way left to keep a program from waiting for ever, or from using what is no result.
func (s *Session) endProcess(why string, cause error) {
	fmt.Fprintf(os.Stderr, "tutti: ending rank %d, since %s: %v\n", s.Comm.Rank(), why, cause)
	os.Exit(1)
}

// markFailed holds the streams here and on the peers, and lets every Sync that the failure cuts short know of it.
func (s *Session) markFailed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = s.Cause()
	for _, g := range s.failureFlags {
		mem.Overlay[mem.Cell](g.hold).CompareAndSwap(notHeld, held)
	}
	s.peers.Spread(s.err)
}

// release ends the waits before kernels and copies. With all set, it also ends the waits for the kernels of peers,
// which may be dead.
func (s *Session) release(all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Hold.Store(mem.Released)
	s.peers.Release(all)
	for _, st := range s.states {
		for _, p := range st.counted {
			for i := range countersPerPage {
				mem.Overlay[counterPage](p)[i].Store(mem.Released)
			}
		}
		if st.queue.Done.Store(mem.Released); st.graph != nil && all {
			st.graph.release()
		}
	}
}

// Fail fails the communicator, unless its calls are over.
func (s *Session) Fail(cause error) {
	if s.busy() {
		s.Comm.Fail(cause)
	}
}

// Failure returns why calls were cancelled or released. A peer may have done that a moment before its reason arrives.
func (s *Session) Failure() error {
	s.mu.Lock()
	err, cancelled := s.err, s.Hold.Cell != nil && s.Hold.Load() != notHeld
	s.mu.Unlock()
	if err != nil || !cancelled && !s.peers.Cancelled() {
		return err
	}
	err = s.Explain(ErrGivenUp)
	s.markFailed()
	return err
}

// Explain fails the communicator with a vague error, unless a better one comes soon. It returns the one that won.
func (s *Session) Explain(vague error) error {
	select {
	case <-s.Comm.Failed():
	case <-time.After(Grace):
	}
	return s.Abort(vague)
}

// Mismatch fails the communicator, and returns its error.
func (s *Session) Mismatch(rankA int, a fmt.Stringer, rankB int, b fmt.Stringer) error {
	s.Comm.Mismatch(rankA, a.String(), rankB, b.String())
	return s.Cause()
}
