package progress

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
)

func newEngine(t *testing.T) (*Engine, *Scope) {
	e, err := New(Policy{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := e.Close(); err != nil {
			t.Error(err)
		}
	})
	e.Watch(func() {}, func() {})
	e.Lock()
	defer e.Unlock()
	return e, e.NewScope(func(*Request) {})
}

// A countdown takes so many turns, or waits to be cancelled if that is negative.
type countdown struct {
	request Request
	turns   int
}

func (c *countdown) Advance() (moved, done bool) {
	if c.turns < 0 {
		return false, false
	}
	c.turns--
	return true, c.turns < 0
}

func (c *countdown) Awaited(ranks []int) []int  { return ranks }
func (c *countdown) Cancel(ctx context.Context) { c.request.Finish(ctx.Err()) }
func (c *countdown) Finish(cause error) error   { return cause }

func (c *countdown) do(ctx context.Context, s *Scope) error {
	s.engine.Lock()
	defer s.engine.Unlock()
	return s.Do(ctx, &c.request, c)
}

func (c *countdown) start(ctx context.Context, s *Scope, after ...*Request) *Request {
	s.engine.Lock()
	defer s.engine.Unlock()
	s.Start(ctx, &c.request, c, after...)
	return &c.request
}

func queue(e *Engine, fn func() error, after ...*Request) *Request {
	e.Lock()
	defer e.Unlock()
	return e.Go(fn, after...)
}

func TestWorkThatNobodyWaitsForGoesOn(t *testing.T) {
	e, s := newEngine(t)
	for _, streak := range []int{0, 10 * longStreak} {
		for range streak {
			if err := (&countdown{turns: 3}).start(t.Context(), s).Wait(); err != nil {
				t.Fatal(err)
			}
		}
		ran := make(chan struct{})
		queue(e, func() error { close(ran); return nil }, (&countdown{turns: 100}).start(t.Context(), s))
		<-ran
	}
}

type passiveCountdown struct{ countdown }

func (*passiveCountdown) Passive() bool { return true }

func TestPassiveTaskIsDrivenOnceItMatters(t *testing.T) {
	for name, need := range map[string]func(*Engine, *Request){
		"tick":      func(e *Engine, _ *Request) { e.Lock(); e.Tick(); e.Unlock() },
		"dependent": func(e *Engine, r *Request) { queue(e, func() error { return nil }, r) },
		"channel":   func(_ *Engine, r *Request) { r.Done() },
		"other":     func(_ *Engine, r *Request) { (&countdown{turns: 100}).start(t.Context(), r.scope) },
	} {
		e, err := New(Policy{}) // with no watchdog
		if err != nil {
			t.Fatal(err)
		}
		c := &passiveCountdown{countdown{turns: 3}}
		e.Lock()
		e.NewScope(func(*Request) {}).Start(t.Context(), &c.request, c)
		e.Unlock()
		if time.Sleep(5 * time.Millisecond); c.request.Succeeded() {
			t.Errorf("%s: the task was driven before anything needed it", name)
		}
		for need(e, &c.request); !c.request.Succeeded(); {
			time.Sleep(time.Millisecond)
		}
		if err := e.Close(); err != nil {
			t.Error(err)
		}
	}
}

func TestCallersComeAndGoBesideALongWait(t *testing.T) {
	_, s := newEngine(t)
	ctx, cancel := context.WithCancel(t.Context())
	long := make(chan error)
	go func() { long <- (&countdown{turns: -1}).do(ctx, s) }()
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for turns := range 300 {
				if err := (&countdown{turns: turns}).do(t.Context(), s); err != nil {
					t.Error(err)
				}
			}
		})
	}
	callers.Wait()
	if cancel(); !errors.Is(<-long, context.Canceled) {
		t.Error("the long wait has ended otherwise")
	}
}

func TestRequestsRunInTheOrderGiven(t *testing.T) {
	e, s := newEngine(t)
	var order []int
	var last *Request
	for i := range 1000 {
		last = queue(e, func() error { order = append(order, i); return nil }, last)
		if i%7 == 0 {
			last = (&countdown{turns: i % 3}).start(t.Context(), s, last)
		}
	}
	if err := last.Wait(); err != nil || len(order) != 1000 || !slices.IsSorted(order) {
		t.Errorf("got the error %v and the order %v", err, order)
	}
}

func TestAFunctionThatBlocksHoldsUpNoOther(t *testing.T) {
	e, _ := newEngine(t)
	meeting := make(chan struct{})
	first := queue(e, func() error { <-meeting; return nil })
	queue(e, func() error { close(meeting); return nil })
	if err := first.Wait(); err != nil {
		t.Error(err)
	}
}

func TestAFunctionMayEndItsGoroutine(t *testing.T) {
	e, _ := newEngine(t)
	r := queue(e, func() error { runtime.Goexit(); return nil })
	if <-queue(e, func() error { return nil }, r).Done(); r.Wait() != ErrNoReturn {
		t.Errorf("got the error %v", r.Wait())
	}
}

func TestAWaitMayBeGivenUp(t *testing.T) {
	_, s := newEngine(t)
	life, end := context.WithCancel(t.Context())
	r := (&countdown{turns: -1}).start(life, s)
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if done, _ := r.WaitContext(brief); done {
		t.Fatal("the request has ended with its wait")
	}
	if end(); !errors.Is(r.Wait(), context.Canceled) {
		t.Errorf("got the error %v", r.Wait())
	}
}

func TestOneSlowYieldStopsNoYielding(t *testing.T) {
	var b backoff
	var now time.Duration
	yield := func(times int, took time.Duration) bool {
		for range times {
			b.noteYield(now, now+took)
			now += took
		}
		return now < b.noYieldUntil
	}
	if yield(1, 5*time.Millisecond) || yield(100, time.Microsecond) || yield(1, 5*time.Millisecond) {
		t.Error("stalls that are far apart have stopped the yielding")
	}
	if yield(3, time.Microsecond) || !yield(1, 5*time.Millisecond) {
		t.Error("a rank goes on yielding to a thread that computes")
	}
}
