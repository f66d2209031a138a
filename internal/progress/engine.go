// Package progress runs a rank's requests: it decides who polls the links, and how that goroutine waits.
//
// These rules hold throughout:
//
//   - One lock guards an [Engine] and all that it polls. Nothing sleeps under it, and whoever spins with it gives
//     way to a goroutine that wants it.
//   - A request begins on its caller's goroutine, and whoever waits for one drives all. Of several waiters that is
//     the newest, which takes over without waking anybody.
//   - Whoever releases the lock with requests pending and no driver hands off: to an older waiter or, if there is
//     none, to a background goroutine. A lone [PassiveTask] gets none until something needs it, or the next tick.
//   - A task is polled only after something has woken it, so a turn costs nothing for a request that is idle.
//
// Methods need the lock, unless they say otherwise.
package progress

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/list"
)

// An Engine drives the requests of one rank.
type Engine struct {
	mu         sync.Mutex
	contenders atomic.Int32 // goroutines that wait for mu

	sources   map[int32]*Source
	lastID    int32
	active    []*Source // those that a request is waiting for
	scopes    list.List[Scope]
	pending   int                // tasks that have begun and not finished
	runnable  list.List[Request] // those of them that have been woken
	startable list.List[Request] // functions whose turn has come
	deferred  []func()

	driver    *waiter
	displaced list.List[waiter] // the other waiters that could drive
	sleeper   *waiter           // the one inside the poller, which need not be the driver any more
	armed     bool              // the sources are
	stirred   bool              // there has been new work since they were
	roused    bool              // the driver has made another goroutine ready to run
	waiters   list.Pool[waiter]
	handOffs  handOffs

	policy     Policy
	backoff    backoff
	poller     *poller
	ticks      int           // of the watchdog
	tick       chan struct{} // closed at the next, if anybody has asked
	closed     chan struct{}
	background sync.WaitGroup
}

// New returns an engine. Close must follow.
func New(policy Policy) (*Engine, error) {
	poller, err := newPoller()
	if err != nil {
		return nil, err
	}
	e := &Engine{sources: map[int32]*Source{}, policy: policy, poller: poller, closed: make(chan struct{})}
	e.backoff.threads = int32(runtime.GOMAXPROCS(0))
	engines.Add(1)
	return e, nil
}

// Close stops the engine's goroutines. It is called without the lock, once no task is pending. Functions still run.
func (e *Engine) Close() error {
	e.Lock()
	close(e.closed)
	e.poller.interrupt()
	e.Unlock()
	e.background.Wait()
	engines.Add(-1)
	return e.poller.close()
}

// Lock takes the lock, also from a driver that is spinning with it.
func (e *Engine) Lock() {
	if !e.mu.TryLock() {
		e.contend()
	}
}

func (e *Engine) contend() {
	e.contenders.Add(1)
	e.mu.Lock()
	e.contenders.Add(-1)
}

// Unlock releases the lock, and sees to it that the work which its holder leaves goes on.
func (e *Engine) Unlock() {
	if e.pending > 0 || len(e.deferred) > 0 || !e.startable.Empty() {
		e.settle()
	}
	e.mu.Unlock()
}

// Defer has fn run before the lock is released, at a point where no source and no task is in the middle of a turn.
func (e *Engine) Defer(fn func()) { e.deferred = append(e.deferred, fn) }

// RunDeferred is such a point.
func (e *Engine) RunDeferred() {
	for len(e.deferred) > 0 {
		fn := e.deferred[0]
		e.deferred = e.deferred[1:]
		fn()
	}
}

// poll gives each active source and each runnable task a turn, and reports whether anything moved.
func (e *Engine) poll(drain bool) (moved bool) {
	for i := 0; i < len(e.active); {
		s := e.active[i]
		sourceMoved, busy := s.link.Poll(drain)
		if moved = moved || sourceMoved; sourceMoved || busy {
			i++
			continue
		}
		last := len(e.active) - 1
		s.active, e.active[i], e.active = false, e.active[last], e.active[:last]
	}
	if len(e.deferred) > 0 {
		e.RunDeferred()
		moved = true
	}
	for last := e.runnable.Last(); last != nil && !e.runnable.Empty(); {
		r := e.runnable.First()
		e.runnable.Remove(&r.queued)
		taskMoved, done := r.task.Advance()
		if moved = moved || taskMoved || done; done {
			r.Finish(nil)
		} else if taskMoved {
			r.Wake()
		}
		if r == last || len(e.deferred) > 0 {
			break
		}
	}
	return moved
}

var epoch = time.Now()

// now reads the monotonic clock alone, which takes half the time of time.Now.
func now() time.Duration { return time.Since(epoch) }
