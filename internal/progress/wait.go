package progress

import (
	"context"
	"errors"
	"runtime"

	"github.com/tutti/tutti/internal/list"
)

// A waiter is a goroutine that waits for a request or, if that is nil, drives for those that nobody waits for.
type waiter struct {
	request *Request
	idle    idleness
	signal  chan struct{}     // may hold a stale one
	onEnd   list.Node[waiter] // of its request, once it may have to be woken
	standby list.Node[waiter] // of the displaced
}

// A Supervisor is a context that belongs to a thread of another language, which has to look up from a long wait now
// and then: to handle signals, or to find that its time is over.
type Supervisor interface {
	context.Context

	// Check is called at each tick of a wait, on the waiting goroutine and without the lock. It may make calls of
	// its own, and it may end the context.
	Check()
}

// ErrNoReturn is the outcome of a function that has ended its goroutine.
var ErrNoReturn = errors.New("the function ended its goroutine")

// Wait returns r's outcome. It runs r's function itself, unless that has begun. It takes the lock.
func (r *Request) Wait() error {
	r.engine.Lock()
	defer r.engine.Unlock()
	r.engine.join(context.Background(), r, true)
	return r.err
}

// WaitContext is like Wait, but gives up when ctx ends, and so runs no function. The request goes on.
func (r *Request) WaitContext(ctx context.Context) (done bool, err error) {
	r.engine.Lock()
	defer r.engine.Unlock()
	return r.engine.join(ctx, r, false), r.err
}

// Succeeded reports whether r has ended well. It takes the lock.
func (r *Request) Succeeded() bool {
	r.engine.Lock()
	defer r.engine.Unlock()
	return r.state == finished && r.err == nil
}

// Done returns a channel that is closed when r is over. It takes the lock.
func (r *Request) Done() <-chan struct{} {
	e := r.engine
	e.Lock()
	defer e.Unlock()
	if r.done == nil {
		if r.done = make(chan struct{}); r.state == finished {
			close(r.done)
		}
	}
	e.handOffs.streak = 0 // this caller will not come to drive
	return r.done
}

// Run runs fn as a request that has no function, once those before it have finished. If ctx ends first it calls stop, which must
// make them end. It takes the lock, and calls both without it.
func (r *Request) Run(ctx context.Context, stop func(), fn func() error) error {
	e := r.engine
	e.Lock()
	defer e.Unlock()
	if !e.awaitTurn(ctx, r) {
		e.Unlock()
		stop()
		e.Lock()
		e.awaitTurn(context.Background(), r)
	}
	e.execute(r, fn)
	return r.err
}

func (e *Engine) join(ctx context.Context, r *Request, claim bool) bool {
	if !e.awaitTurn(ctx, r) {
		return false
	}
	if claim && r.fn != nil && r.queued.Listed() {
		e.claim(r)
	}
	return e.await(ctx, r)
}

// awaitTurn waits for the requests that r follows.
func (e *Engine) awaitTurn(ctx context.Context, r *Request) bool {
	for _, earlier := range r.after {
		if !e.await(ctx, earlier) {
			return false
		}
	}
	return true
}

// claim runs a startable function.
func (e *Engine) claim(r *Request) {
	fn := r.fn
	r.fn = nil
	e.startable.Remove(&r.queued)
	e.execute(r, fn)
}

func (e *Engine) execute(r *Request, fn func() error) {
	err := ErrNoReturn
	e.Unlock()
	defer func() {
		e.Lock()
		r.Finish(err)
	}()
	err = fn()
}

// await waits for r, and reports whether it is over. If r is a task, await drives, and at least for one turn.
func (e *Engine) await(ctx context.Context, r *Request) bool {
	if r.state == finished {
		return true
	}
	if !e.startable.Empty() {
		e.launch() // r may depend on one
	}
	w := e.waiters.Get()
	w.request, w.idle = r, idleness{}
	supervisor, _ := ctx.(Supervisor)
	ticks := e.ticks
	for e.takeOver(w); ; {
		if e.driver == w {
			e.step(ctx, w)
		} else {
			e.park(ctx, w, supervisor != nil)
		}
		if r.state != finished && supervisor != nil && ticks != e.ticks {
			ticks = e.ticks
			e.consult(supervisor, w)
		}
		if r.state == finished || ctx.Err() != nil {
			break
		}
	}
	e.leave(w)
	e.waiters.Put(w)
	return r.state == finished
}

// step is one turn of the driver, and the pause that suits how long it has had nothing to do.
func (e *Engine) step(ctx context.Context, w *waiter) {
	moved := e.poll(false)
	if moved {
		w.idle = idleness{}
	}
	switch {
	case w.request != nil && w.request.state == finished:
	case e.roused || !e.startable.Empty() || e.contenders.Load() > 0:
		e.roused = false
		e.launch()
		e.outside(runtime.Gosched)
	case !moved:
		e.pause(ctx, w)
	}
}

// outside runs fn without the lock. The driver may be displaced meanwhile.
func (e *Engine) outside(fn func()) {
	e.RunDeferred()
	e.mu.Unlock()
	fn()
	e.Lock()
}

// enlist has w woken when its request ends.
func (w *waiter) enlist() {
	if w.request != nil && !w.onEnd.Listed() {
		w.request.waiters.Push(&w.onEnd, w)
	}
}

// park blocks until w's request ends, w is to drive, or it is time to look at ctx.
func (e *Engine) park(ctx context.Context, w *waiter, supervised bool) {
	if w.enlist(); w.signal == nil {
		w.signal = make(chan struct{}, 1)
	}
	var tick <-chan struct{}
	if supervised {
		tick = e.nextTick()
	}
	e.Unlock()
	select {
	case <-w.signal:
	case <-tick:
	case <-ctx.Done():
	}
	e.Lock()
}

// wake ends w's park or its sleep.
func (e *Engine) wake(w *waiter) {
	if w == e.sleeper {
		e.poller.interrupt()
		return
	}
	select {
	case w.signal <- struct{}{}:
		e.roused = e.driver != nil && e.driver != w
	default:
	}
}

// consult hands w's goroutine to its supervisor. Meanwhile somebody else drives.
func (e *Engine) consult(s Supervisor, w *waiter) {
	e.leave(w)
	e.Unlock()
	s.Check()
	e.Lock()
	e.takeOver(w)
}
