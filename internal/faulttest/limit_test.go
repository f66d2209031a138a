package faulttest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// margin is the part of a limit of docs/reference/failures.md that must be left over.
const margin = 0.05

// stalls are the times for which a thread that only sleeps was woken late. They measure how busy the machine was.
type stalls struct {
	mu   sync.Mutex
	list [][2]time.Time
	seen time.Time // the list is complete up to here
}

func watchForStalls(t *testing.T) *stalls {
	const period = 5 * time.Millisecond
	s := new(stalls)
	go func() {
		for last := time.Now(); t.Context().Err() == nil; {
			time.Sleep(period)
			now := time.Now()
			s.mu.Lock()
			if due := last.Add(period); now.Sub(due) > time.Millisecond {
				s.list = append(s.list, [2]time.Time{due, now})
			}
			s.seen, last = now, now
			s.mu.Unlock()
		}
	}()
	return s
}

// during returns how much of a span of time was lost.
func (s *stalls) during(from time.Time, length time.Duration) (lost time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.seen.Sub(from) < length {
		s.mu.Unlock()
		time.Sleep(time.Millisecond)
		s.mu.Lock()
	}
	for _, stall := range s.list {
		lost += max(min(stall[1].Sub(from), length)-max(stall[0].Sub(from), 0), 0)
	}
	return lost
}

// expectWithin checks the delay from an event to an error.
func (s *stalls) expectWithin(t *testing.T, limit time.Duration, event time.Time, delay time.Duration) {
	t.Helper()
	if lost, allowed := s.during(event, delay), time.Duration((1-margin)*float64(limit)); delay-lost > allowed {
		t.Errorf("the error came after %v, of which the machine stalled for %v; of the limit of %v, %v may be used", delay, lost, limit, allowed)
	}
}

// The limits for faults that need no process of their own.
func TestLimits(t *testing.T) {
	type call = func(ctx context.Context, c *tutti.Comm) error
	cause := errors.New("on purpose")
	barrier := func(ctx context.Context, c *tutti.Comm) error { return c.Barrier(ctx) }
	idle := func(ctx context.Context, c *tutti.Comm) error {
		for c.Err() == nil && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return c.Err()
	}
	broadcast := func(shift int) call {
		return func(ctx context.Context, c *tutti.Comm) error {
			if err := c.Broadcast(ctx, tutti.Of([]int{0}), (c.Rank()+shift)%c.Size()); err != nil {
				return err
			}
			return idle(ctx, c)
		}
	}
	for name, test := range map[string]struct {
		limit         time.Duration
		first, others call // what rank 0 does, and the rest
		onlyFirst     bool // is the limit for
	}{
		"close": {limit: time.Second, others: barrier, first: func(_ context.Context, c *tutti.Comm) error { return cmp.Or(c.Close(), cause) }},
		"cancel": {limit: 100 * time.Millisecond, onlyFirst: true, others: idle, first: func(ctx context.Context, c *tutti.Comm) error {
			ctx, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
			defer cancel()
			return c.Barrier(ctx)
		}},
		"abort": {limit: 100 * time.Millisecond, onlyFirst: true, others: idle, first: func(ctx context.Context, c *tutti.Comm) error {
			time.AfterFunc(5*time.Millisecond, func() { c.Abort(cause) })
			return c.Barrier(ctx)
		}},
		"mismatch where all wait":   {limit: 2 * time.Second, first: broadcast(1), others: broadcast(1)},
		"mismatch where none waits": {limit: 2 * time.Second, first: broadcast(0), others: broadcast(0)},
	} {
		t.Run(name, func(t *testing.T) {
			const ranks = 3
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			stalls := watchForStalls(t)
			var began, ended [ranks]time.Time
			err := tutti.Local(ctx, ranks, func(ctx context.Context, c *tutti.Comm) error {
				if err := c.Barrier(ctx); err != nil {
					return err
				}
				rank, do := c.Rank(), test.others
				if rank == 0 {
					time.Sleep(100 * time.Millisecond) // the others leave the Barrier
					do = test.first
				}
				began[rank] = time.Now()
				err := do(ctx, c)
				if ended[rank] = time.Now(); err == nil || ctx.Err() != nil {
					return fmt.Errorf("got the error %v", err)
				}
				c.Abort(nil)
				return nil
			})
			if err != nil {
				t.Fatal(err)
			}
			from, to := slices.MaxFunc(began[:], time.Time.Compare), slices.MaxFunc(ended[:], time.Time.Compare)
			if test.onlyFirst {
				from, to = began[0], ended[0]
			}
			stalls.expectWithin(t, test.limit, from, to.Sub(from))
		})
	}
}
