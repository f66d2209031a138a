package engine

import (
	"context"
	"slices"
)

// Subset returns a communicator of some of c's ranks, in the order given. Unlike Split it needs only
// those ranks, and works if c has failed. They give the same ranks, and a key that they have not used
// with those before.
func (c *Comm) Subset(ctx context.Context, key uint64, ranks []int) (*Comm, error) {
	e := c.engine
	id, members := mix(mix(c.id, 0), key), make([]int, len(ranks))
	for i, rank := range ranks {
		id, members[i] = mix(id, uint64(rank)), c.group.members[rank]
	}
	e.lock()
	if c.group.closing {
		e.unlock()
		return nil, callError("Subset", 0, ErrClosed)
	}
	child := e.reserve(id &^ laneMask)
	e.unlock()

	// Once they have agreed, all have reserved the id. If one is lost, open fails the group.
	_, err := e.job.Agree(ctx, "Subset", child.id+1, members)

	e.lock()
	if err != nil {
		_ = e.forget(child) // err says more
		return nil, callError("Subset", 0, err)
	}
	defer e.unlock()
	child.open(members)
	return child.lanes[0], nil
}

// Probe returns a rank from which a message with this tag has come that no receive has asked for, or -1.
func (c *Comm) Probe(tag int) (int, error) {
	e := c.engine
	e.lock()
	defer e.unlock()
	if err := c.usable(); err != nil {
		return -1, callError("Probe", 0, err)
	}
	for _, p := range slices.Clone(e.known) {
		p.drain()
		for in := p.early.first; in != nil; in = in.next {
			if h := &in.head; h.comm == c.id && h.sig.kind == callMessage && h.key == uint64(tag) {
				return c.group.rankOf(p.rank), nil
			}
		}
	}
	c.group.needAll() // the message may be one that an exited rank was to send
	if err := c.usable(); err != nil {
		return -1, callError("Probe", 0, err)
	}
	return -1, nil
}
