package comm

import (
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/transport"
)

// A peer is what a communicator knows of another rank, or of this one.
type peer struct {
	p2p.Channel
	comm       *Comm
	jobRank    int
	used       bool // a call has sent to it, or received from it
	collective bool // a collective has
	askedAt    int  // the tick of the latest question to it

	bye    bool   // it has said that it is closing
	calls  uint64 // after this many calls
	latest record
	owed   bool // its bye is not answered yet
	left   bool // it has closed
	acked  bool // it has answered this rank's bye
}

// peerOf returns the peer for a rank of the job.
func (c *Comm) peerOf(jobRank int) *peer {
	k := c.peers[jobRank]
	if k == nil {
		k = &peer{comm: c, jobRank: jobRank}
		c.instance.worker.Init(&k.Channel, c.id, jobRank, k)
		c.peers[jobRank] = k
		if cause := c.instance.gone[jobRank]; ended(cause) {
			k.left = errors.Is(cause, job.ErrLeft)
			k.ClosedByPeer(true)
		}
	}
	return k
}

// ended reports whether a rank is gone by its own doing, so that it may have finished its calls first.
func ended(cause error) bool { return cause == job.ErrExited || errors.Is(cause, job.ErrLeft) }

// peer returns the peer for a call to use.
func (c *Comm) peer(rank int) *peer {
	if rank < len(c.byRank) && c.byRank[rank] != nil {
		return c.byRank[rank]
	}
	return c.firstUse(rank)
}

func (c *Comm) firstUse(rank int) *peer {
	if c.byRank == nil {
		c.byRank = make([]*peer, len(c.group.members))
	}
	k := c.peerOf(c.group.members[rank])
	k.used, k.Rank, c.byRank[rank] = true, rank, k
	return k
}

// remind wakes the peers that have let a link fill up in front of a short message. They may be computing, and would
// otherwise read it at their next tick.
func (c *Comm) remind() {
	for _, k := range c.peers {
		if k.Backlogged() {
			c.ask(k.jobRank)
		}
	}
}

// Mismatch is part of p2p.Owner.
func (k *peer) Mismatch(got, want p2p.Envelope) {
	g, theirs, mine := k.comm.group, signatureFrom(got.Signature), signatureFrom(want.Signature)
	rank := g.rankOf(k.jobRank)
	switch {
	case got.Tag&collectiveTag == 0:
		what := fmt.Sprintf("the message with tag %d from rank %d to rank %d", got.Tag, rank, g.rank)
		g.announce(fault.Mismatch(what, rank, theirs.String()+" to send", g.rank, "room for "+mine.String()))
	case theirs != mine:
		g.announce(callMismatch(got.Tag&^collectiveTag, rank, theirs, g.rank, mine))
	default:
		k.stray(got.Tag&^collectiveTag, theirs)
	}
}

// Fail is part of p2p.Owner.
func (k *peer) Fail(cause error) {
	switch g := k.comm.group; {
	case cause == p2p.ErrPeerClosed:
		k.failClosed()
	case errors.Is(cause, transport.ErrWithdrawn):
		g.failSoon(g.peerError(k.jobRank, errors.New("gave up the call"))) // its own reason is on the way
	default:
		g.abort(cause)
	}
}

// failClosed fails the group because a call needs a peer that will send and receive no more.
func (k *peer) failClosed() {
	switch g := k.comm.group; {
	case g.suspicion != nil: // that is the better reason
	case k.bye:
		g.announce(g.peerError(k.jobRank, fmt.Errorf("%w, after %d collective calls", p2p.ErrPeerClosed, k.calls)))
	case k.left: // it may have closed because of a failure, whose news is on the way
		g.failSoon(g.peerError(k.jobRank, p2p.ErrPeerClosed))
	default:
		g.need(k.jobRank)
	}
}

// linkEvents is an instance as its p2p.Worker sees it.
type linkEvents struct{ *instance }

func (in linkEvents) Channel(context uint64, rank int) *p2p.Channel {
	c := in.find(context)
	if c == nil || c.group.err() != nil {
		return nil
	}
	return &c.peerOf(rank).Channel
}

func (in linkEvents) Exhausted(rank int, err error) {
	for _, g := range in.groups {
		if g.rankOf(rank) >= 0 {
			g.abort(err)
		}
	}
}

func (in linkEvents) SendReset(rank int, r p2p.Reset) { in.job.Send(rank, control{Reset: &r}.encode()) }

// LinkLost leaves a group that is only reserved to the peer, where it is open if anything was sent on it.
func (in linkEvents) LinkLost(rank, culprit int, cause error) {
	for _, g := range in.groups {
		for k := range g.peers {
			if k.jobRank != rank {
				continue
			}
			if g.rankOf(rank) >= 0 {
				g.announce(g.peerError(culprit, fmt.Errorf("%w; call Shrink to go on with all ranks", cause)))
			}
			k.Purge()
		}
	}
}
