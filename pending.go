package tutti

import (
	"context"
	"errors"
)

// A Pending is a function that [Comm.Go] has queued.
type Pending struct {
	done chan struct{}
	err  error
}

// Go queues fn, which makes calls on c, and returns at once, so that those calls overlap with computing.
// Queued functions run one after another, in order. Until the last is done, make collectives on c only
// this way, and leave their buffers alone. fn must not close or shrink c.
func (c *Comm) Go(ctx context.Context, fn func(context.Context) error) *Pending {
	p := &Pending{done: make(chan struct{}), err: c.checkCall(ctx)}
	if p.err == nil && fn == nil {
		p.err = errors.New("fn is nil")
	}
	if p.err != nil {
		p.err = inCall("Go", p.err)
		close(p.done)
		return p
	}
	c.inner().Enqueue(func() {
		defer close(p.done)
		p.err = errNoReturn
		p.err = fn(ctx)
	})
	return p
}

// Done returns a channel that is closed when the function has returned.
func (p *Pending) Done() <-chan struct{} { return p.done }

// Wait waits for the function, and returns its error.
func (p *Pending) Wait() error {
	<-p.done
	return p.err
}
