//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
)

// lookUpEvery is how often a waiting thread handles its signals. The engine ticks at the same rate.
const lookUpEvery = 100 * time.Millisecond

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
	self    *C.caller // nil if no thread waits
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

// Check is part of engine.Supervisor.
func (s *supervisor) Check() {
	if s.since.IsZero() {
		s.since = time.Now()
	}
	switch {
	case s.self != nil && interrupted(s.self):
		s.err = errInterrupted
	case s.timeout > 0 && time.Since(s.since) >= s.timeout:
		s.err = timeoutError(s.timeout)
	}
}

// A request is the outcome of something that runs on another goroutine.
type request struct {
	done chan struct{}
	err  error
}

var requests = table[*request]{what: "pending call"}

// unset clears the place, if any, for a pending call, so that a refused one leaves a handle that may be released.
func unset(started *C.tutti_pending) {
	if started != nil {
		*started = 0
	}
}

func newRequest() *request { return &request{done: make(chan struct{})} }

// run finishes r with the outcome of fn.
func (r *request) run(fn func() error) {
	defer close(r.done)
	defer func() {
		if p := recover(); p != nil {
			r.err = panicked(p)
		}
	}()
	r.err = fn()
}

// await returns nil when done is closed. It gives up if the thread is interrupted, or after limit unless that is
// negative.
func await(self *C.caller, done <-chan struct{}, limit time.Duration) error {
	select {
	case <-done:
		return nil
	default:
	}
	for start := time.Now(); ; {
		nap := lookUpEvery
		if limit >= 0 {
			if nap = min(nap, limit-time.Since(start)); nap <= 0 {
				return errPending
			}
		}
		select {
		case <-done:
			return nil
		case <-time.After(nap):
		}
		if interrupted(self) {
			return errInterrupted
		}
	}
}

// finish waits for r. If the thread is interrupted, stop must make r end.
func (r *request) finish(self *C.caller, stop func(cause error)) error {
	cause := await(self, r.done, -1)
	if cause != nil {
		stop(cause)
		<-r.done
	}
	if r.err != nil && cause != nil {
		return cause
	}
	return r.err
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
	r := newRequest()
	go r.run(func() error { return fn(ctx) })
	return r.finish(self, cancel)
}

//export core_wait
func core_wait(self *C.caller, handle C.tutti_pending, seconds C.double) C.int {
	return guard(self, func() error {
		r, err := requests.get(handle)
		if seconds < 0 {
			seconds = -1
		} else if err == nil {
			err = checkTimeout(seconds)
		}
		if err == nil {
			err = await(self, r.done, duration(seconds))
		}
		if err != nil {
			return err
		}
		return r.err
	})
}

//export core_release
func core_release(self *C.caller, handle C.tutti_pending) C.int {
	return guard(self, func() error {
		if handle == 0 {
			return nil
		}
		_, err := requests.take(handle)
		return err
	})
}
