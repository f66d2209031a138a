package engine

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
	e := c.engine
	e.lock()
	defer e.unlock()
	if err := c.begin(ctx, signature{kind: callSplit}); err != nil {
		return nil, err
	}
	child := e.reserve(mix(mix(c.id, c.history.calls), uint64(color)) &^ laneMask)

	all := buffer.Of(make([]int, 2*c.Size()), elem.Int64).Bytes()
	r := plan.Request{Operation: plan.AllGather, Type: elem.Int64, Count: 2}
	err := c.run(ctx, &r, all, buffer.Of([]int{color, key}, elem.Int64).Bytes())
	if err == nil && c.group.closing {
		err = ErrClosed
	}
	if err != nil || color < 0 {
		e.drop(child)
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
	return child.lanes[0], c.end(nil)
}

// successorID returns the id of the group that Shrink makes from g.
func (g *group) successorID() uint64 { return mix(g.id, 0) &^ laneMask }

// Shrink fails c if it has not failed, agrees with the surviving ranks on who they are, and returns
// their communicator. It then closes c. After an error it may be called again.
func (c *Comm) Shrink(ctx context.Context) (*Comm, error) {
	e, g := c.engine, c.group
	e.lock()
	var err error
	switch {
	case g.closing:
		err = ErrClosed
	case g.shrinking:
		err = errConcurrent
	}
	if err != nil {
		e.unlock()
		return nil, callError("Shrink", 0, err)
	}
	g.abort(errors.New("it called Shrink"))
	g.reported, g.shrinking = true, true
	next := e.reserve(g.successorID())
	e.unlock()

	survivors, err := e.job.Agree(ctx, "Shrink", g.id, g.members)

	e.lock()
	if g.shrinking = false; err == nil && g.closing {
		err = ErrClosed
	}
	if err == nil {
		next.quiet = g.quiet
		next.open(survivors)
	}
	e.unlock()
	if err != nil {
		return nil, callError("Shrink", 0, err)
	}
	if err := c.Close(); err != nil {
		e.log.Warn("closing the communicator that was shrunk", "error", err)
	}
	return next.lanes[0], nil
}
