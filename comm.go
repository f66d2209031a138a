package tutti

import (
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/comm"
)

// A Comm is a communicator: a set of ranks that make collective calls together.
//
// One collective runs on it at a time; a second is an error. Sends, receives and the calls of other
// communicators may run beside it, from any goroutine.
type Comm struct{ inner *comm.Comm }

func commOf(inner *comm.Comm) *Comm {
	if inner == nil {
		return nil
	}
	return &Comm{inner}
}

func init() {
	comm.Public.Wrap = func(inner *comm.Comm) any { return commOf(inner) }
	comm.Public.Unwrap = func(c any) *comm.Comm { return c.(*Comm).inner }
}

var (
	errNilComm    = errors.New("the communicator is nil")
	errNilContext = errors.New("ctx is nil")
)

func (c *Comm) checkCall(ctx context.Context) error {
	switch {
	case c == nil:
		return errNilComm
	case ctx == nil:
		return errNilContext
	}
	return nil
}

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.inner.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.inner.Size() }

// LocalRank returns this rank's number among the communicator's ranks on its host.
func (c *Comm) LocalRank() int { return c.inner.LocalRank() }

// LocalSize returns how many of the communicator's ranks are on this host.
func (c *Comm) LocalSize() int { return c.inner.LocalSize() }

// Err returns why the communicator failed, or nil.
func (c *Comm) Err() error {
	if c == nil {
		return fmt.Errorf("tutti: %w", errNilComm)
	}
	return c.told(c.inner.Err())
}

// told returns an error that is on its way to the program, and so lets the GPU streams that a failure holds go on.
func (c *Comm) told(err error) error {
	if err != nil {
		c.inner.Acknowledge()
	}
	return err
}

// Close frees the communicator. It waits for the functions that [Comm.Go] has queued, and until the ranks
// that it has talked to have all its data; on a failed communicator it waits for no rank. It returns a
// failure that no call has returned yet. Closing twice, or closing nil, does nothing.
//
// The process leaves the job when it closes its last communicator. In an elastic job, closing that of the whole job
// waits until all members do so, unless it has failed.
func (c *Comm) Close() error {
	if c == nil {
		return nil
	}
	return c.inner.Close()
}

// Abort fails the communicator on all ranks, at once and from any goroutine. This rank's calls return
// cause, and the others' a [*PeerError] that quotes it. Close or Shrink it afterwards.
func (c *Comm) Abort(cause error) {
	if cause == nil {
		cause = errors.New("aborted")
	}
	if c != nil {
		c.inner.Abort(cause)
		c.inner.Acknowledge()
	}
}

// Split returns a communicator of the ranks that give the same color, ordered by key and then by rank. It
// is collective. A negative color gets nil, which has no rank or size. The new communicator fails and
// closes on its own.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.checkCall(ctx); err != nil {
		return nil, inCall("Split", err)
	}
	child, err := c.inner.Split(ctx, color, key)
	return commOf(child), c.told(err)
}

// Shrink returns a communicator of the ranks that are left, in their old order, and closes c. All of them
// must call it. They need to be more than half of the ranks that are not known to have exited, or half
// with the lowest among them, so that only one side of a broken network goes on.
//
// Some survivors may have completed the call that failed on others, so broadcast the program's state from
// one of them next. After an error c is still open: call Shrink again, or Close.
func (c *Comm) Shrink(ctx context.Context) (*Comm, error) {
	if err := c.checkCall(ctx); err != nil {
		return nil, inCall("Shrink", err)
	}
	next, err := c.inner.Shrink(ctx)
	return commOf(next), c.told(err)
}

// Grow is collective. It admits the processes that wait to enter the job, after c's ranks, and closes c; their [Join]
// returns the same communicator. If none waits it returns c, at about the cost of a Barrier. c must be the communicator
// from Join, or one that Shrink and Grow have made of that.
//
// If a newcomer dies meanwhile, the result has c's ranks alone, and the other newcomers wait for the next Grow. If a
// member dies, the error is a [*PeerError] as in any call, and c is still open for Shrink.
func (c *Comm) Grow(ctx context.Context) (*Comm, error) {
	if err := c.checkCall(ctx); err != nil {
		return nil, inCall("Grow", err)
	}
	next, err := c.inner.Grow(ctx)
	if next == c.inner {
		return c, nil
	}
	return commOf(next), c.told(err)
}

// ID returns a number that names a rank's process for the life of the job, whatever ranks it has in later communicators.
// The first members have their first ranks as ids, and each newcomer gets the next.
func (c *Comm) ID(rank int) int { return c.inner.Member(rank).ID }
