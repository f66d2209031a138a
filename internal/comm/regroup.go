package comm

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// Split returns a communicator of the ranks that give the same color, ordered by key and then by rank,
// or nil for a negative color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	in := c.instance
	in.engine.Lock()
	defer in.engine.Unlock()
	if err := c.begin(ctx, named(callSplit)); err != nil {
		return nil, err
	}
	child := in.reserve(mix(mix(c.id, c.history.calls), uint64(color)) &^ contextMask)

	all := buffer.Of(make([]int, 2*c.Size()), elem.Int64).Bytes()
	r := plan.Request{Operation: plan.AllGather, Type: elem.Int64, Count: 2}
	err := c.run(ctx, &r, all, buffer.Of([]int{color, key}, elem.Int64).Bytes())
	if err == nil && c.group.closing {
		err = ErrClosed
	}
	if err != nil || color < 0 {
		child.drop()
		return nil, c.end(err)
	}

	wishes := buffer.As[struct{ color, key int }](all)
	var members []int
	for rank, w := range wishes {
		if w.color == color {
			members = append(members, rank)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(wishes[a].key, wishes[b].key) })
	for i, rank := range members {
		members[i] = c.group.members[rank]
	}
	child.open(members)
	return child.contexts[0], c.end(nil)
}

// Subset returns a communicator of some of c's ranks, in the order given. Unlike Split it needs only
// those ranks, and works if c has failed. They give the same ranks, and a key that they have not used
// with those before.
func (c *Comm) Subset(ctx context.Context, key uint64, ranks []int) (*Comm, error) {
	in := c.instance
	id, members := mix(mix(c.id, 0), key), make([]int, len(ranks))
	for i, rank := range ranks {
		id, members[i] = mix(id, uint64(rank)), c.group.members[rank]
	}
	in.engine.Lock()
	if c.group.closing {
		in.engine.Unlock()
		return nil, callError("Subset", 0, ErrClosed)
	}
	child := in.reserve(id &^ contextMask)
	in.engine.Unlock()

	// Once they have agreed, all have reserved the id. If one is lost, open fails the group.
	_, err := in.job.Agree(ctx, "Subset", child.id+1, members)

	in.engine.Lock()
	if err != nil {
		_ = child.forget() // err says more
		return nil, callError("Subset", 0, err)
	}
	defer in.engine.Unlock()
	child.open(members)
	return child.contexts[0], nil
}

// successorID returns the id of the group that Shrink makes from g.
func (g *group) successorID() uint64 { return mix(g.id, 0) &^ contextMask }

// Shrink fails c if it has not failed, agrees with the surviving ranks on who they are, and returns
// their communicator. It then closes c. After an error it may be called again.
func (c *Comm) Shrink(ctx context.Context) (*Comm, error) {
	in, g := c.instance, c.group
	in.engine.Lock()
	var err error
	switch {
	case g.closing:
		err = ErrClosed
	case g.shrinking:
		err = errConcurrent
	}
	if err != nil {
		in.engine.Unlock()
		return nil, callError("Shrink", 0, err)
	}
	g.abort(errors.New("it called Shrink"))
	g.reported, g.shrinking = true, true
	g.acknowledged.Store(true)
	next := in.reserve(g.successorID())
	in.engine.Unlock()

	survivors, err := in.job.Agree(ctx, "Shrink", g.id, g.members)

	in.engine.Lock()
	if g.shrinking = false; err == nil && g.closing {
		err = ErrClosed
	}
	if err == nil {
		next.quiet = g.quiet
		next.open(survivors)
	}
	in.engine.Unlock()
	if err != nil {
		return nil, callError("Shrink", 0, err)
	}
	if err := c.Close(); err != nil {
		in.log.Warn("closing the communicator that was shrunk", "error", err)
	}
	return next.contexts[0], nil
}
