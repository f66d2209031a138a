package stream

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/progress"
)

// A watch is what the engine's watchdog knows of a session. Only its ticks touch the plain fields.
type watch struct {
	stop         func()
	limit        atomic.Int64 // a time.Duration
	ticks, still int          // in all, and those that have found the streams busy and where they were
	passed       uint64
	nextProbe    time.Duration // of stillness
	token        uint64        // of the latest question to the driver
	unanswered   int           // ticks since then
	checking     atomic.Bool   // that has no answer yet
	warned       bool          // of this stillness
	behind       atomic.Int64  // ticks for which a peer's replay has been launched, and has not begun
	reclaiming   atomic.Bool   // a goroutine is giving memory back
}

// SetLimit fails the communicator once its calls have all stood still for that long. Zero is no limit.
func (s *Session) SetLimit(limit time.Duration) { s.watch.limit.Store(int64(limit)) }

// busy reports whether a call is queued that its stream has not passed.
func (s *Session) busy() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.faulted.Load() && slices.ContainsFunc(s.states, (*State).busy)
}

// progress returns a number that changes if the streams have moved since it was last called, and whether they are busy.
func (s *Session) progress() (passed uint64, busy bool) {
	s.mu.Lock()
	for _, st := range s.states {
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
func (s *Session) reclaim() {
	waits := func(s *Session) bool { return s.inReplay() || IsClosed(s.Comm.Failed()) && s.busy() }
	if !slices.ContainsFunc(s.Device.openSessions(), waits) && !s.watch.reclaiming.Swap(true) {
		s.running.Go(func() {
			defer s.watch.reclaiming.Store(false)
			s.dropGraphs()
			s.trimScratch()
			s.Device.giveBack()
		})
	}
}

// reclaimEvery is in ticks. Each time costs a call of the driver for each allocation that peers have mapped.
const reclaimEvery = 3

// tick looks into streams that stand still.
func (s *Session) tick() {
	w := &s.watch
	if w.ticks++; w.ticks%reclaimEvery == 0 {
		s.reclaim()
	}
	passed, busy := s.progress()
	if w.still++; !busy || passed != w.passed {
		w.still, w.passed, w.nextProbe, w.warned = 0, passed, s.Comm.Config().Timeout/4, false
		w.behind.Store(0)
		return
	}
	if s.nudge(); w.still == 1 { // the call may have only just come
		return
	}
	late, _ := s.peers.Late()
	s.Comm.Overdue(w.still, late)
	still, timeout := time.Duration(w.still-1)*progress.Tick, s.Comm.Config().Timeout
	blocked := s.checkDriver(still, timeout)
	var suspicion string
	var proven bool
	if blocked {
		suspicion, proven = fmt.Sprintf(inFree, s.Comm.Rank()), s.Comm.Blocked(w.token, late)
	} else if len(s.awaitedReplays()) > 0 {
		suspicion, proven = fmt.Sprintf(inOneQueue, s.Comm.Rank()), time.Duration(w.behind.Load())*progress.Tick >= timeout
	}
	switch limit := time.Duration(w.limit.Load()); {
	case s.Cause() != nil:
	case limit > 0 && still >= limit:
		awaited := "its stream"
		if len(late) > 0 {
			awaited = fault.NameRanks(late)
		}
		if suspicion != "" {
			awaited += " (unless a peer is slow, " + suspicion + ")"
		}
		s.Comm.Abort(fmt.Errorf("a call on %v timed out after %v while waiting for %s: %w", s.Device, limit, awaited, context.DeadlineExceeded))
	case timeout == 0 || still < timeout || suspicion == "":
	case proven:
		s.Deadlock(errors.New(suspicion))
	case limit == 0 && still >= time.Duration(s.Device.Timeouts)*timeout:
		s.Deadlock(fmt.Errorf("nothing has moved for %v; unless a peer is that slow, %s", still, suspicion))
	case !w.warned:
		w.warned = true
		s.Comm.Config().Log.Warn(fmt.Sprintf("tutti: a GPU stream has stood still for %v; unless a peer is slow, %s", still, suspicion))
	}
}

// The deadlocks that CUDA causes between a process's streams.
const (
	inFree = "a thread of rank %d waits in CUDA, as cudaFree does, for a stream whose peers wait for that rank's later calls; " +
		"free the memory after those calls, or if the thread is loading a kernel, run that once before them"
	inOneQueue = "a replay of rank %d waits for another rank of its process and GPU, which is behind it in a hardware queue; " +
		"raise CUDA_DEVICE_MAX_CONNECTIONS, or give each rank a process"
)

// timeouts makes 30 minutes by default, which is also how long a job waits for a rank to join.
const timeouts = 60

// Deadlock fails the communicator, and logs why, since the program may be in no position to ask.
func (s *Session) Deadlock(why error) {
	s.Comm.Config().Log.Warn("tutti: deadlock: " + why.Error())
	s.Comm.Fail(fmt.Errorf("deadlock: %w", why))
}

// blockedAfter is in ticks, and more than a busy machine keeps a goroutine from its question.
const blockedAfter = 5

// checkDriver asks the driver for faults, and at times has it set a word, which it does not do while a thread is freeing
// memory. It reports whether that has lasted.
func (s *Session) checkDriver(still, timeout time.Duration) (blocked bool) {
	w, d := &s.watch, s.Device
	if w.checking.Swap(true) {
		w.unanswered++
		return w.unanswered >= blockedAfter
	}
	probes := timeout > 0 && still >= w.nextProbe && d.Server == nil
	if w.token, w.unanswered = rand.Uint64(), 0; probes { // ever more rarely, since they pile up in a hardware queue that stands still
		w.nextProbe = still + max(timeout/4, still/8)
	}
	s.running.Go(func() {
		defer w.checking.Store(false)
		if w.behind.Add(1); !slices.ContainsFunc(s.awaitedReplays(), (*Session).hasLaunched) {
			w.behind.Store(0)
		}
		if err := d.Driver.Err(); err != nil {
			s.giveUp(err)
		} else if probes {
			_ = d.Driver.Zero(d.Setup, d.spare, 8) // a fault shows at the next tick
		}
	})
	return false
}

// awaitedReplays returns, while a graph of s is in a call, the peers with the same hardware queues of which none is.
func (s *Session) awaitedReplays() []*Session {
	if !s.SharesProcess || !s.inReplay() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.Device.openSessions()), func(o *Session) bool {
		return !s.Comm.IsPeer(o.Comm) || !o.hasGraphs() || o.inReplay()
	})
}
