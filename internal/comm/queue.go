package comm

import (
	"context"

	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// After runs a function once some requests have finished, outside c's queue. Entries may be nil.
func (c *Comm) After(fn func() error, earlier ...*progress.Request) *progress.Request {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.engine.Go(fn, earlier...)
}

// Awaited returns the ranks that a request is known to wait for.
func (c *Comm) Awaited(r *progress.Request) []int {
	c.engine.Lock()
	defer c.engine.Unlock()
	if r.Task() == nil || r.Finished() {
		return nil
	}
	return r.Awaited()
}

// The requests that the other methods make run one after another, in the order in which they were made. Close waits for them.

// Go queues a function, which makes calls on c.
func (c *Comm) Go(fn func() error) *progress.Request {
	c.engine.Lock()
	defer c.engine.Unlock()
	c.group.tail = c.engine.Go(fn, c.group.tail)
	return c.group.tail
}

// InTurn is like Go and then Wait, but runs fn on this goroutine. If ctx ends before its turn has come, c fails.
func (c *Comm) InTurn(ctx context.Context, fn func() error) error {
	c.engine.Lock()
	r := c.engine.Go(nil, c.group.tail)
	c.group.tail = r
	c.engine.Unlock()
	return r.Run(ctx, func() { c.Abort(cancellation(ctx, nil)) }, fn)
}

// Start queues a call on host memory that has been checked. If nothing is before it, it begins on this goroutine.
func (c *Comm) Start(ctx context.Context, call *Call) *progress.Request {
	t := &queuedCollective{ctx: ctx, sig: call.signature(), call: call.clone()}
	t.comm = c
	return t.enqueue(t)
}

// enqueue queues a task, which is t or holds it.
func (t *queuedCollective) enqueue(task progress.Task) *progress.Request {
	c := t.comm
	t.held = [2]*shared.Segment{shared.Hold(t.call.Dst.Bytes()), shared.Hold(t.call.Src.Bytes())}
	c.engine.Lock()
	defer c.engine.Unlock()
	before := c.group.tail
	c.group.tail = &t.request
	c.group.scope.Start(t.ctx, &t.request, task, before)
	return &t.request
}

// A queuedCollective is a collective that begins and ends its call by itself.
type queuedCollective struct {
	collective
	ctx   context.Context
	call  Call
	lists Lists
	sig   signature
	held  [2]*shared.Segment

	begun, running bool
	err            error // why it is not running
}

func (t *queuedCollective) Advance() (moved, done bool) {
	if !t.running {
		if t.err = t.comm.begin(t.ctx, t.sig); t.err != nil {
			return true, true
		}
		if t.begun, t.err = true, t.comm.group.err(); t.err != nil {
			return true, true
		}
		r, dst, src, l := t.comm.runner, t.call.Dst.Bytes(), t.call.Src.Bytes(), t.lists
		if t.comm.bytes = max(len(dst), len(src), l.Dst.Size(), l.Src.Size()); l != (Lists{}) {
			r.StartListed(&t.call.Request, dst, src, l.Dst, l.Src, &t.request)
		} else if r.Start(r.Plan(&t.call.Request), dst, src, &t.request) {
			return true, true
		}
		t.running = true
	}
	return t.collective.Advance()
}

func (t *queuedCollective) Passive() bool { return t.comm.runner.Passive() }

func (t *queuedCollective) Awaited(ranks []int) []int {
	if !t.running {
		return ranks
	}
	return t.collective.Awaited(ranks)
}

func (t *queuedCollective) Finish(cause error) error {
	if t.running {
		t.err = t.collective.Finish(cause)
	}
	t.held[0].Release()
	t.held[1].Release()
	switch t.call = (Call{}); {
	case t.begun:
		return t.comm.end(t.err)
	case t.err == nil: // its group failed just as its turn came
		return callError(t.sig.name(), 0, t.comm.usable())
	}
	return t.err
}
