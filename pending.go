package tutti

import (
	"context"
	"errors"

	"github.com/tutti/tutti/internal/progress"
)

// A Pending is a function that [Comm.Go] has queued.
type Pending struct{ request *progress.Request }

// Go queues fn, which makes calls on c, and returns at once, so that those calls overlap with computing.
// Queued functions run one after another, in order: on a goroutine that waits for them, if there is one, and
// otherwise on a new one. Until the last is done, make collectives on c only this way, and leave their buffers
// alone. fn must not close or shrink c.
func (c *Comm) Go(ctx context.Context, fn func(context.Context) error) *Pending {
	err := c.checkCall(ctx)
	if err == nil && fn == nil {
		err = errors.New("fn is nil")
	}
	if err != nil {
		return &Pending{progress.Refused(inCall("Go", err))}
	}
	return &Pending{c.inner.Go(func() error { return fn(ctx) })}
}

// Done returns a channel that is closed when the function has returned.
func (p *Pending) Done() <-chan struct{} { return p.request.Done() }

// Wait waits for the function, and returns its error.
func (p *Pending) Wait() error { return p.request.Wait() }
