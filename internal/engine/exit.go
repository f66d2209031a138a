package engine

import "github.com/tutti/tutti/internal/job"

// A rank that exits without Close may have finished its calls. So its exit fails no group by itself: what it has
// sent is set aside, and a group fails when one of its requests is found to wait for more. Only the rank with that
// request can know, so it tells the others.

// onExit takes all that an exited peer has sent. The caller then hangs up.
func (p *peer) onExit() {
	for p.link != nil && p.pump(true) {
	}
	if p.current != nil {
		p.current.stash = nil // the rest will not come, and an operand must not seem to have bytes ready
	}
}

// failForExits fails the groups whose requests wait for a rank that has exited. The requests must just have advanced.
func (e *Engine) failForExits() {
	for i := 0; e.exits > 0 && i < len(e.requests); i++ {
		g := e.requests[i].comm.group
		for _, rank := range e.requests[i].awaited() {
			g.need(g.members[rank])
		}
	}
	e.reap()
}

func (e *Engine) exited(jobRank int) bool { return e.exits > 0 && e.gone[jobRank] == job.ErrExited }

// need fails g on all ranks if a rank has exited.
func (g *group) need(jobRank int) {
	if g.engine.exited(jobRank) {
		g.announce(g.peerError(jobRank, lostError{job.ErrExited}))
	}
}

// needAll does so for each member that has not closed g.
func (g *group) needAll() {
	for _, rank := range g.members {
		if k := g.lanes[0].contacts[rank]; k == nil || !k.bye && !k.left {
			g.need(rank)
		}
	}
}

// Failed returns a channel that is closed when c fails. Whoever asks for it waits for peers in ways that the engine
// cannot see, so from then on any rank's exit fails c, also an earlier one.
func (c *Comm) Failed() <-chan struct{} {
	if g := c.group; !g.watched.Load() {
		c.engine.lock()
		defer c.engine.unlock()
		if g.watched.Store(true); !g.closing {
			g.needAll()
		}
	}
	return c.group.failed
}
