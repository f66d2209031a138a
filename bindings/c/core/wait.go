//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/progress"
)

var errInterrupted = errors.New("interrupted")

// A timeoutError is a time limit that has passed.
type timeoutError time.Duration

func (e timeoutError) Error() string { return fmt.Sprintf("timed out after %v", time.Duration(e)) }
func (e timeoutError) Unwrap() error { return context.DeadlineExceeded }

// duration converts seconds, of which too many are as good as no limit. Only 0 becomes 0, which has a meaning of
// its own.
func duration(seconds C.double) time.Duration {
	return time.Duration(math.Ceil(min(float64(seconds), math.MaxInt32) * float64(time.Second)))
}

func checkTimeout(seconds C.double) error {
	if !(seconds >= 0) {
		return refuse("a timeout of %v seconds is not possible", seconds)
	}
	return nil
}

// A supervisor is the context of a call that the engine runs on the calling goroutine. It costs no timer, and no
// look at the clock, until the call has waited for a tick.
type supervisor struct {
	context.Context
	self    *C.caller     // nil if no thread waits
	comm    *communicator // if the call is a collective
	timeout time.Duration
	since   time.Time
	err     error
}

func (s *supervisor) Err() error {
	if s.err != nil {
		return s.err
	}
	return s.Context.Err()
}

// Check is part of progress.Supervisor.
func (s *supervisor) Check() {
	if s.comm != nil {
		s.comm.interrupting.Store(s.self, nil)
		defer s.comm.interrupting.Delete(s.self)
	}
	if s.since.IsZero() {
		s.since = time.Now()
	}
	switch {
	case s.err != nil:
	case s.self != nil && interrupted(s.self):
		s.err = errInterrupted
	case s.timeout > 0 && time.Since(s.since) >= s.timeout:
		s.err = timeoutError(s.timeout)
	}
}

// impose has a time limit run from now, and returns what must follow the call. On a GPU the limit also holds for the
// stream, and is a deadline for the waits that consult nobody.
func (c *communicator) impose(s *supervisor, at place, limit time.Duration) (release context.CancelFunc) {
	s.timeout, s.since, release = limit, time.Time{}, func() {}
	if at.onGPU() {
		at.stream.Limit(c.Comm, s.timeout)
	}
	if at.onGPU() && s.timeout > 0 {
		s.Context, release = context.WithTimeout(s.Context, s.timeout)
	}
	return release
}

// A timeLimit is the context of a call that was only started. The engine looks at it when the call's turn comes, from
// when the time runs, and then at each tick.
type timeLimit struct {
	context.Context
	limit time.Duration
	since time.Time
}

func limited(limit time.Duration) context.Context {
	if limit == 0 {
		return context.Background()
	}
	return &timeLimit{Context: context.Background(), limit: limit}
}

func (t *timeLimit) Err() error {
	if t.since.IsZero() {
		t.since = time.Now()
	} else if time.Since(t.since) >= t.limit {
		return timeoutError(t.limit)
	}
	return nil
}

// supervise runs something slow on another goroutine, while the calling thread handles its signals.
func supervise(self *C.caller, timeout time.Duration, fn func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	if timeout > 0 {
		var release context.CancelFunc
		ctx, release = context.WithTimeout(ctx, timeout)
		defer release()
	}
	outcome, ticker := make(chan error, 1), time.NewTicker(progress.Tick)
	defer ticker.Stop()
	go func() { outcome <- protect(func() error { return fn(ctx) }) }()
	for {
		select {
		case err := <-outcome:
			return err
		case <-ticker.C:
		}
		if interrupted(self) {
			if cancel(errInterrupted); <-outcome == nil {
				return nil
			}
			return errInterrupted
		}
	}
}

// A request is what a tutti_pending stands for.
type request struct {
	*progress.Request
	comm     *communicator // nil for a store's
	messages bool
}

// A requestTable keeps no entry for a call that has succeeded as it started, or that has moved to its slot: see caller.h.
type requestTable struct{ table[request] }

var requests = requestTable{table[request]{what: "pending call"}}

func (t *requestTable) add(r request) C.tutti_pending {
	if r.Succeeded() {
		return C.SUCCEEDED
	}
	return t.table.add(r)
}

func slotOf(self *C.caller, handle C.tutti_pending) *uint64 {
	return (*uint64)(&unsafe.Slice(self.slots, C.SLOTS)[handle%C.SLOTS])
}

// await has wait return the outcome of a request.
func (t *requestTable) await(self *C.caller, handle C.tutti_pending, wait func(request) error) C.int {
	return guard(self, func() error {
		r, err := t.get(handle)
		slot := slotOf(self, handle)
		if err != nil && handle != 0 && atomic.LoadUint64(slot) == uint64(handle) { // another thread has just moved it
			return nil
		} else if err != nil {
			return err
		}
		if err := wait(r); err != nil {
			return err
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		if _, open := t.entries[handle]; open && atomic.CompareAndSwapUint64(slot, 0, uint64(handle)) {
			delete(t.entries, handle)
		}
		return nil
	})
}

// unset clears the place, if any, for a pending call, so that a refused one leaves a handle that may be released.
func unset(started *C.tutti_pending) {
	if started != nil {
		*started = 0
	}
}

//export core_wait
func core_wait(self *C.caller, handle C.tutti_pending, seconds C.double) C.int {
	return requests.await(self, handle, func(r request) error {
		s := &supervisor{Context: context.Background(), self: self}
		if !(seconds < 0) {
			if err := checkTimeout(seconds); err != nil {
				return err
			}
			var release context.CancelFunc
			s.Context, release = context.WithTimeout(s.Context, duration(seconds))
			defer release()
		}
		switch done, err := r.WaitContext(s); {
		case !done || s.err != nil:
			return cmp.Or(s.err, errPending)
		case r.comm != nil:
			return r.comm.told(r.comm.outcome(err))
		default:
			return err
		}
	})
}

//export core_release
func core_release(self *C.caller, handle C.tutti_pending) C.int {
	return guard(self, func() error {
		_, err := requests.take(handle)
		if err != nil && atomic.CompareAndSwapUint64(slotOf(self, handle), uint64(handle), 0) { // it has just been moved
			return nil
		}
		return err
	})
}
