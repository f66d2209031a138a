package progress

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/list"
)

// A Task is an operation that never blocks. Whoever drives calls it, with the lock.
type Task interface {
	// Advance does a bounded amount of work. After one that moved nothing, the next waits for a [Request.Wake].
	Advance() (moved, done bool)

	// Awaited appends the ranks that the task is waiting for.
	Awaited(ranks []int) []int

	// Cancel is called once if the request's context ends. It finishes the request, has a deferred function do
	// so, or lets it run to its end.
	Cancel(ctx context.Context)

	// Finish frees what the task holds, and returns the request's outcome. cause is nil if the task is done.
	Finish(cause error) error
}

// A PassiveTask is one that may have nothing left to do for its peers.
type PassiveTask interface {
	// Passive reports whether all that is left is to take messages that need no answer.
	Passive() bool
}

// A Request is something to wait for: a task, or a function that may block.
type Request struct {
	// Oversubscribed says that whoever is to answer may need this core, though no rank does. Its waiter does not spin.
	Oversubscribed bool

	engine *Engine
	state  state
	err    error

	task     Task
	scope    *Scope
	ctx      context.Context // of a task that was only started
	ticks    int
	reminded bool
	member   list.Node[Request] // of its scope

	fn func() error

	queued     list.Node[Request] // runnable or startable
	waiters    list.List[waiter]  // those that have to be woken
	after      []*Request
	blockers   int // how many of those are unfinished
	dependents []*Request
	done       chan struct{} // made on demand
}

type state uint8

const (
	idle    state = iota // or blocked, or a function
	running              // a task that is pending
	finished
)

// A Scope is a set of tasks that fail together.
type Scope struct {
	engine   *Engine
	node     list.Node[Scope]
	requests list.List[Request]
	onTick   func(*Request)
}

// NewScope returns a scope whose pending requests are handed to onTick at each tick of the watchdog.
func (e *Engine) NewScope(onTick func(*Request)) *Scope {
	s := &Scope{engine: e, onTick: onTick}
	e.scopes.Push(&s.node, s)
	return s
}

// Close forgets a scope that has no request left.
func (s *Scope) Close() {
	if s.node.Listed() {
		s.engine.scopes.Remove(&s.node)
	}
}

// Requests returns those that are pending.
func (s *Scope) Requests() []*Request { return slices.Collect(s.requests.All) }

// Oldest returns the first of them, or nil.
func (s *Scope) Oldest() *Request { return s.requests.First() }

// Do runs a task to its end, as the request r, which can then be used again.
func (s *Scope) Do(ctx context.Context, r *Request, t Task) error {
	if _, done := t.Advance(); done {
		return t.Finish(nil)
	}
	return s.Await(ctx, r, t)
}

// Await is Do for a task that has had its first turn.
func (s *Scope) Await(ctx context.Context, r *Request, t Task) error {
	e := s.engine
	r.engine, r.scope, r.task = e, s, t
	r.admit()
	if !e.await(ctx, r) {
		t.Cancel(ctx)
		e.RunDeferred()
		e.await(context.Background(), r)
	}
	return r.err
}

// Start begins a task as the request r, at once or when the requests after have finished, and waits for nothing.
// The watchdog notices if ctx ends.
func (s *Scope) Start(ctx context.Context, r *Request, t Task, after ...*Request) {
	r.engine, r.scope, r.task, r.ctx = s.engine, s, t, ctx
	if r.follow(after) {
		return
	}
	if _, done := t.Advance(); done {
		r.Finish(nil)
		return
	}
	r.admit()
	if t, ok := t.(PassiveTask); ok && t.Passive() {
		s.engine.handOffs.passive = r
	}
}

// Go returns a request that runs fn, without the lock, when the requests after have finished. fn runs on a goroutine
// that waits for it, if one comes soon enough, and otherwise on a new one. With no fn, the request only holds a place
// for its caller to [Request.Run].
func (e *Engine) Go(fn func() error, after ...*Request) *Request {
	r := &Request{engine: e, fn: fn}
	if !r.follow(after) {
		r.admit()
	}
	return r
}

// Refused returns a request that has ended with err. It needs no lock.
func Refused(err error) *Request { return &Request{engine: new(Engine), state: finished, err: err} }

// follow blocks r on those of after that are unfinished, and reports whether there are any. Entries may be nil.
func (r *Request) follow(after []*Request) bool {
	for _, earlier := range after {
		if earlier != nil && earlier.state != finished {
			r.after, earlier.dependents = append(r.after, earlier), append(earlier.dependents, r)
		}
	}
	r.blockers = len(r.after)
	return r.blockers > 0
}

// admit lets a request begin.
func (r *Request) admit() {
	e := r.engine
	if r.task == nil {
		if r.fn != nil {
			e.startable.Push(&r.queued, r)
		}
		return
	}
	r.state, r.ticks, r.reminded = running, 0, false
	r.scope.requests.Push(&r.member, r)
	e.pending++
	r.Wake()
}

// Wake has a pending task advanced at the driver's next turn. It does nothing to any other request, or to nil.
func (r *Request) Wake() {
	if r != nil && r.state == running && !r.queued.Listed() {
		r.engine.runnable.Push(&r.queued, r)
		r.engine.stirred = true
	}
}

// WakeAll wakes every task, for a rare event that any may be waiting for.
func (e *Engine) WakeAll() {
	for s := range e.scopes.All {
		for r := range s.requests.All {
			r.Wake()
		}
	}
}

// Finish ends a request. It is not for a task to call on itself during Advance.
func (r *Request) Finish(cause error) {
	e := r.engine
	if r.state == running {
		if r.scope.requests.Remove(&r.member); r.queued.Listed() {
			e.runnable.Remove(&r.queued)
		}
		if e.pending--; e.handOffs.passive == r {
			e.handOffs.passive = nil
		}
	}
	if r.task != nil {
		cause = r.task.Finish(cause)
	}
	r.state, r.err = finished, cause
	if !r.waiters.Empty() || r.done != nil || r.dependents != nil || r.after != nil {
		r.announce()
	}
}

func (r *Request) announce() {
	for w := range r.waiters.All {
		r.engine.wake(w)
	}
	if r.done != nil {
		close(r.done)
	}
	for _, next := range r.dependents {
		if next.blockers--; next.blockers == 0 {
			next.admit()
		}
	}
	r.after, r.dependents = nil, nil
}

// Task returns the request's task, or nil.
func (r *Request) Task() Task { return r.task }

// Finished reports whether r is over.
func (r *Request) Finished() bool { return r.state == finished }

// Awaited returns the ranks that r's task is waiting for, in order.
func (r *Request) Awaited() []int {
	ranks := r.task.Awaited(nil)
	slices.Sort(ranks)
	return slices.Compact(ranks)
}
