package gpu

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// watchPeriod is how long a stream must make no progress before the ranks that it waits for are asked why.
	watchPeriod = 250 * time.Millisecond
	warnAfter   = 120 // periods, before a wait is logged; then at each doubling

	// grace is how long a peer's kernel may still write to this rank's buffers after a failure. Kernels that start
	// later do nothing, and one pass over all of a GPU's memory takes a tenth of this.
	grace = time.Second
)

// busy reports whether a call is queued that its stream has not passed.
func (s *session) busy() bool {
	_, busy := s.progress()
	return busy
}

// progress returns how many calls the streams have passed, and whether any are left.
func (s *session) progress() (passed uint64, busy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.lanes {
		finished := l.finished.Load()
		passed, busy = passed+finished, busy || finished < l.issued.Load()
	}
	return passed, busy
}

// watch looks into streams that stand still.
func (s *session) watch() {
	tick := time.NewTicker(watchPeriod)
	defer tick.Stop()
	var before uint64
	for still := 0; ; { // ticks that have found the streams busy, and where they were
		select {
		case <-s.quit:
			return
		case <-tick.C:
		}
		passed, busy := s.progress()
		if still++; !busy || passed != before {
			still = 0
		} else if still > 1 {
			s.inquire(still)
		}
		before = passed
	}
}

func (s *session) inquire(ticks int) {
	late := s.late()
	s.enforceLimit(time.Duration(ticks-1)*watchPeriod, late)
	for _, rank := range late {
		s.comm.Ask(rank, true)
	}
	if rank, size := s.comm.Rank(), s.comm.Size(); s.agreeing.Load() > 0 {
		s.comm.Ask((rank+1)%size, false) // if any two ranks differ, two neighbours do
		s.comm.Ask((rank+size-1)%size, false)
	}
	if n := ticks / warnAfter; len(late) > 0 && ticks%warnAfter == 0 && n&(n-1) == 0 {
		m := s.comm.Member(late[0])
		s.comm.Config().Log.Warn(fmt.Sprintf("a GPU stream of rank %d has waited %v for rank %d (pid %d on host %s) to make its call",
			s.comm.Rank(), time.Duration(ticks)*watchPeriod, late[0], m.Pid, m.Host))
	}
	if !s.checking.Swap(true) {
		s.running.Go(func() { // the driver may be locked until the streams move
			if err := s.device.driver.Err(); err != nil {
				s.giveUp(err)
			}
			s.checking.Store(false)
		})
	}
}

// late returns the ranks of this host that have yet to make a call which this rank has made.
func (s *session) late() (ranks []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.team != nil {
		ranks = s.team.late()
	}
	for _, p := range s.pairs {
		if p.unmatched() && !slices.Contains(ranks, p.peer) {
			ranks = append(ranks, p.peer)
		}
	}
	return ranks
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
		return
	case <-s.comm.Failed():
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
	for _, c := range s.channels {
		c.net.Fail(s.err)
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
	s.mu.Unlock()
	if err != nil || !cancelled {
		return err
	}
	err = s.explain(errors.New("a peer has given up the GPU calls of this communicator"))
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
