package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/plan"
)

var errNotWorld = errors.New("only the communicator of the whole job can grow, and this one comes from Split")

// Grow admits the newcomers that wait at any of c's ranks. It returns c if there are none, and otherwise closes it.
//
// The members and the newcomers form the next epoch while this one still stands. Only when the members have agreed that
// all of them are in it do they go over. So whoever dies meanwhile, all that live end up in the same epoch.
func (c *Comm) Grow(ctx context.Context) (*Comm, error) {
	in, g := c.instance, c.group
	if !g.world {
		return nil, callError("Grow", 0, errNotWorld)
	}
	growth := in.job.NewGrowth()
	defer growth.Close()
	counts, endpoint, err := c.planGrowth(ctx, &growth)
	if err != nil {
		return nil, err
	} else if counts == nil {
		return c, nil
	}

	vote := voteMove
	meeting, stop := c.WhileUsable(ctx)
	if err = growth.Meet(meeting, endpoint, counts, g.rank); err != nil {
		vote = voteStay
		in.log.Info("tutti: the newcomers were not admitted", "rank", g.rank, "cause", err)
		c.blame(err) // which also ends the others' wait
	}
	stop()
	d, err := c.agree(ctx, "Grow", vote)
	if err != nil {
		c.Abort(err)
		return nil, err
	}
	if g.moves(d) {
		next, err := start(growth.Commit(), in.settings, in.recorder)
		g.grown = true
		if cause := c.Close(); cause != nil { // the next epoch knows of that rank too
			in.log.Debug("tutti: closing the communicator that has grown", "error", cause)
		}
		if err != nil {
			return nil, callError("Grow", 0, err)
		}
		return next, nil
	}
	c.blame(errors.New("the next epoch has not formed"))
	if d.Vote >= voteStay && len(d.Survivors) == len(g.members) { // all are here, so only a newcomer is lost
		return c.succeed(d.Survivors), nil
	}
	return nil, callError("Grow", 0, c.loss(d))
}

// planGrowth returns how many newcomers each rank brings, and where they all meet; or nothing if there are none.
func (c *Comm) planGrowth(ctx context.Context, growth *job.Growth) (counts []int, endpoint []byte, err error) {
	c.engine.Lock()
	defer c.engine.Unlock()
	if err := c.begin(ctx, named(callGrow)); err != nil {
		return nil, nil, err
	}
	numbers := []int{growth.Newcomers(), 0}
	own, total := buffer.Of(numbers[:1], elem.Int64).Bytes(), buffer.Of(numbers[1:], elem.Int64).Bytes()
	err = c.run(ctx, &plan.Request{Operation: plan.AllReduce, Type: elem.Int64, Op: elem.Sum, Count: 1}, total, own)
	if err != nil || numbers[1] == 0 {
		return nil, nil, c.end(err)
	}

	counts, endpoint = make([]int, c.Size()), make([]byte, job.MaxEndpoint)
	err = c.run(ctx, &plan.Request{Operation: plan.AllGather, Type: elem.Int64, Count: 1}, buffer.Of(counts, elem.Int64).Bytes(), own)
	if err == nil && c.Rank() == 0 {
		hosted, cause := growth.Host()
		if copy(endpoint, hosted); cause != nil {
			c.group.abort(fmt.Errorf("it cannot listen for the next epoch: %w", cause))
		}
	}
	if err == nil {
		err = c.run(ctx, &plan.Request{Operation: plan.Broadcast, Type: elem.Uint8, Count: len(endpoint)}, endpoint, nil)
	}
	return counts, endpoint, c.end(err)
}

// blame fails c for a cause that this rank has seen, but that need not be its own.
func (c *Comm) blame(cause error) {
	c.engine.Lock()
	defer c.engine.Unlock()
	g := c.group
	g.announce(g.peerError(c.instance.job.Rank(), fmt.Errorf("could not admit the newcomers: %v", cause)))
	g.reported = true
}

// loss returns why d has ended c: the first rank that it leaves out, if this rank knows what became of that.
func (c *Comm) loss(d *job.Decision) error {
	c.engine.Lock()
	defer c.engine.Unlock()
	for _, member := range c.group.members {
		if cause := c.instance.gone[member]; cause != nil && !slices.Contains(d.Survivors, member) {
			return c.group.peerError(member, lostError{cause})
		}
	}
	return c.group.err()
}

// WhileUsable returns a context that ends with ctx, or when c fails, as for [Comm.Failed].
func (c *Comm) WhileUsable(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	failed := c.Failed()
	go func() {
		select {
		case <-failed:
			cancel(c.group.err())
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Census counts who has come and gone.
func (c *Comm) Census() status.Census { return c.instance.job.Census() }

// Waiting returns how many newcomers wait at this rank.
func (c *Comm) Waiting() int { return c.instance.job.Waiting() }

// SetVoters says whose quorum Shrink and Grow need from now on.
func (c *Comm) SetVoters(v job.Voters) { c.instance.job.SetVoters(v) }
