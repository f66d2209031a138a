package comm

import (
	"context"
	"errors"
	"math"

	"github.com/tutti/tutti/internal/job"
)

// A group ends with one agreement, on who has survived it. Shrink and Grow both lead there, so ranks that have come by
// different ways still meet. Their votes say which way that was; those of Shrink are lower than these.
const (
	voteStay uint64 = math.MaxUint64 - 1 + iota // from Grow: the next epoch has not formed here
	voteMove                                    // it has
)

// successorID returns the id of the group that follows g within its epoch.
func (g *group) successorID() uint64 { return mix(g.id, 0) &^ contextMask }

// Shrink fails c if it has not failed, agrees with the surviving ranks on who they are, and returns
// their communicator. It then closes c. After an error it may be called again.
func (c *Comm) Shrink(ctx context.Context) (*Comm, error) {
	next, _, err := c.ShrinkAt(ctx, 0)
	return next, err
}

// ShrinkAt is Shrink for ranks that say how far they have got. It also returns a point that all survivors have reached,
// which is the same on each, and which no rank of c had failed to reach when it called.
func (c *Comm) ShrinkAt(ctx context.Context, progress uint64) (next *Comm, reached uint64, err error) {
	c.Abort(errors.New("it called Shrink"))
	c.Acknowledge()
	d, err := c.agree(ctx, "Shrink", progress)
	switch {
	case err != nil:
		return nil, 0, err
	case c.group.moves(d): // this rank had called Grow, and given up waiting for its end
		return nil, 0, callError("Shrink", 0, errors.New("the other ranks have gone on with newcomers, and without this one"))
	case d.Vote < voteStay:
		reached = d.Vote
	}
	return c.succeed(d.Survivors), reached, nil
}

// moves reports whether d takes the job to its next epoch.
func (g *group) moves(d *job.Decision) bool {
	return d.Vote == voteMove && len(d.Survivors) == len(g.members)
}

// agree returns the decision that ends c's group. Only a rank's first vote counts.
func (c *Comm) agree(ctx context.Context, call string, vote uint64) (_ *job.Decision, err error) {
	in, g := c.instance, c.group
	in.engine.Lock()
	defer in.engine.Unlock()
	if g.agreeing {
		err = errConcurrent
	} else if !g.closing && g.decision == nil {
		g.agreeing = true
		in.reserve(g.successorID())
		in.engine.Unlock()
		var d *job.Decision
		d, err = in.job.Agree(ctx, call, g.id, g.members, vote)
		in.engine.Lock()
		g.agreeing, g.decision = false, d
	}
	if err == nil && g.closing {
		err = ErrClosed
	}
	if err != nil {
		return nil, callError(call, 0, err)
	}
	return g.decision, nil
}

// succeed closes c, which has failed, and returns the communicator of its survivors.
func (c *Comm) succeed(survivors []int) *Comm {
	in, g := c.instance, c.group
	in.engine.Lock()
	next := in.reserve(g.successorID())
	next.quiet, next.world = g.quiet, g.world
	next.open(survivors)
	first := next.contexts[0]
	in.engine.Unlock()
	if err := c.Close(); err != nil {
		in.log.Warn("closing the communicator that was shrunk", "error", err)
	}
	return first
}
