package gpu

import (
	"fmt"
	"slices"
	"time"
)

const (
	// watchPeriod is how long a stream must make no progress before the ranks that it waits for are asked why.
	watchPeriod = 250 * time.Millisecond
	warnAfter   = 30 * time.Second // before a wait is logged; then at each doubling
)

// busy reports whether a call is queued that its stream has not passed.
func (s *session) busy() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.faulted.Load() && slices.ContainsFunc(s.streamStates, (*streamState).busy)
}

// progress returns a number that changes if the streams have moved since it was last called, and whether they are busy.
func (s *session) progress() (passed uint64, busy bool) {
	s.mu.Lock()
	for _, st := range s.streamStates {
		if st.graph == nil {
			passed += st.finished.Load()
		} else if st.finished.CompareAndSwap(replaying, stalled) {
			s.replays++
		}
	}
	passed += s.replays
	s.mu.Unlock()
	return passed, s.busy()
}

// reclaim gives memory back, on a goroutine of its own since the driver may be locked until the streams move.
func (s *session) reclaim() {
	waits := func(s *session) bool { return s.inReplay() || isClosed(s.comm.Failed()) && s.busy() }
	if !slices.ContainsFunc(s.device.openSessions(), waits) && !s.reclaiming.Swap(true) {
		s.running.Go(func() {
			defer s.reclaiming.Store(false)
			s.dropGraphs()
			s.trimScratch()
			s.device.giveBack()
		})
	}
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
		s.reclaim()
		passed, busy := s.progress()
		if still++; !busy || passed != before {
			still = 0
		} else if s.nudge(); still > 1 {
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
	waited := time.Duration(ticks) * watchPeriod
	if n := waited / warnAfter; waited%warnAfter == 0 && n&(n-1) == 0 {
		s.warnOfStillness(waited, late)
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

func (s *session) warnOfStillness(waited time.Duration, late []int) {
	if len(late) > 0 {
		s.warnOfWait("a GPU stream", waited, late[0])
		return
	}
	s.comm.Config().Log.Warn(fmt.Sprintf("tutti: a GPU stream of rank %d has not passed a call for %v; "+
		"it waits for earlier work on that stream or on a peer's, or for another host", s.comm.Rank(), waited))
}

func (s *session) warnOfWait(waiter string, waited time.Duration, rank int) {
	m := s.comm.Member(rank)
	s.comm.Config().Log.Warn(fmt.Sprintf("tutti: %s of rank %d has waited %v for rank %d (pid %d on host %s)",
		waiter, s.comm.Rank(), waited.Round(time.Second), rank, m.Pid, m.Host))
}

// late returns the near ranks that have yet to make a call which this rank has made.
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
	for _, p := range s.serverGroups {
		ranks = p.late(ranks)
	}
	return ranks
}
