package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// Closing is a handshake with each peer that the communicator has used. A rank sends a bye after all its messages, and
// waits for the ack, which the peer sends once it has finished as many calls. So nothing is lost when the process then
// exits, and a last call that nobody waited for is still compared.
const (
	codeBye    = iota // its envelope is that of the sender's last collective
	codeAck           // I have all that you sent before your bye, and have finished that call too
	codeClosed        // in answer to a bye: I closed it before
)

// Close frees c, its other contexts and its attachment. It returns a failure that no call has reported.
func (c *Comm) Close() error {
	e, g := c.engine, c.group
	g.awaitQueue()
	g.attachment.Lock()
	attached := g.attachment.Closer
	g.attachment.Closer = nil
	g.attachment.Unlock()
	var err error
	if attached != nil {
		err = attached.Close()
	}

	e.Lock()
	if attached != nil {
		c.awaitMarkers()
	}
	g.awaitSends()
	if g.closing {
		e.Unlock()
		return nil
	}
	g.closing = true
	g.interrupt()
	for i := 0; i < len(g.contexts) && g.err() == nil; i++ {
		h := newHandshake(g.contexts[i])
		_ = g.scope.Do(context.Background(), &h.request, h) // an error is g's
	}
	if g.world && !g.grown && c.Config().Elastic > 0 {
		g.finishTogether()
	}
	if peer, ok := g.err().(*fault.PeerError); ok && peer.Rank == g.rank {
		g.reported = true // the others' complaint is that this rank has closed
	}
	if err == nil && !g.reported {
		err = g.err()
	}
	if err != nil {
		err = callError("Close", 0, err)
	}
	return errors.Join(err, g.release())
}

// awaitQueue waits for what is queued, and for what that queues. It takes the lock.
func (g *group) awaitQueue() {
	for e := g.instance.engine; ; {
		e.Lock()
		last := g.tail
		empty := last == nil || last.Finished()
		if e.Unlock(); empty {
			return
		}
		_, _ = last.WaitContext(context.Background()) // the outcome is for whoever queued it
	}
}

// awaitSends waits for the messages of started exchanges that are under way. Their other receives then end with ErrClosed.
func (g *group) awaitSends() {
	for _, r := range g.scope.Requests() {
		if x, ok := r.Task().(*exchange); ok && x.started {
			x.closing = true
			r.Wake()
			g.instance.engine.Unlock()
			_ = r.Wait() // that is for whoever started it
			g.instance.engine.Lock()
		}
	}
}

// interrupt ends the calls that other goroutines are making on g.
func (g *group) interrupt() {
	for _, r := range g.scope.Requests() {
		if g.err() == nil {
			r.Task().(task).stop(ErrClosed)
		}
	}
	if slices.ContainsFunc(g.contexts, func(c *Comm) bool { return c.inCall && !c.awaiting }) {
		g.abort(ErrClosed)
	}
	g.instance.engine.RunDeferred()
}

// release cuts peers off from g's memory, and forgets g. It releases the lock.
func (g *group) release() error {
	in := g.instance
	in.engine.RunDeferred()
	segments := g.atRisk()
	next := in.groups[g.successorID()]
	last := next == nil || next.members == nil
	if last && next != nil {
		next.drop()
	}
	err := g.forget()
	if last && g.world { // nobody here will call Grow any more
		in.job.StopAdmitting()
	}
	for _, s := range segments {
		if cause := s.Renew(); cause != nil {
			in.log.Warn("tutti: a peer may still write to the Alloc memory of the call that failed", "cause", cause)
		}
	}
	return err
}

// atRisk returns the segments that a peer may yet write: one that has neither ended nor come to Shrink.
func (g *group) atRisk() (segments []*shared.Segment) {
	next := g.instance.groups[g.successorID()]
	for k := range g.peers {
		for _, s := range k.Exposed() {
			stopped := ended(g.instance.gone[k.jobRank]) || next != nil && next.rankOf(k.jobRank) >= 0
			if !stopped && !slices.Contains(segments, s) {
				segments = append(segments, s)
			}
		}
	}
	return segments
}

// A handshake is the task of closing one context.
type handshake struct {
	request progress.Request
	comm    *Comm
	waiting []*peer
}

func newHandshake(c *Comm) *handshake {
	h, latest := &handshake{comm: c}, c.history.latest()
	for _, k := range c.peers {
		if k.used && !k.HungUp() && k.jobRank != c.instance.job.Rank() {
			h.waiting = append(h.waiting, k)
			k.Expect(1)
			k.Control(codeBye, &p2p.Envelope{Signature: latest.sig.wire(), Tag: c.history.calls, Digest: latest.digest})
		}
	}
	c.closer = &h.request
	c.answerByes()
	return h
}

func (h *handshake) Advance() (moved, done bool) {
	c := h.comm
	h.waiting = slices.DeleteFunc(h.waiting, func(k *peer) bool {
		over := k.acked || k.left || ended(c.instance.gone[k.jobRank])
		if over {
			k.Expect(-1)
		}
		return over
	})
	if len(h.waiting) > 0 {
		return false, false
	}
	c.findStrays()
	return false, c.group.suspicion == nil && c.group.err() == nil
}

// Remind wakes the peers, which may be computing, and would otherwise answer at their next tick.
func (h *handshake) Remind() {
	for _, k := range h.waiting {
		h.comm.ask(k.jobRank)
	}
}

func (h *handshake) Awaited(ranks []int) []int {
	for _, k := range h.waiting {
		ranks = append(ranks, k.Rank)
	}
	return ranks
}

func (h *handshake) Finish(cause error) error {
	for _, k := range h.waiting {
		k.Expect(-1)
	}
	return cause
}

func (h *handshake) Cancel(context.Context) {} // its context never ends
func (h *handshake) stop(error)             {}
func (h *handshake) communicator() *Comm    { return h.comm }
func (h *handshake) String() string         { return "Close" }

func (in linkEvents) Control(context uint64, rank int, code uint8, env p2p.Envelope) {
	c := in.find(context)
	switch {
	case c == nil && code == codeBye:
		in.worker.Control(context, rank, codeClosed, new(p2p.Envelope))
	case c == nil:
	case code == codeClosed:
		c.group.noteLeft(rank)
	case code == codeAck:
		c.peerOf(rank).acked = true
		c.closer.Wake()
	default:
		k := c.peerOf(rank)
		k.bye, k.calls, k.latest, k.owed = true, env.Tag, record{signatureFrom(env.Signature), env.Digest}, true
		c.byes++
		if c.answerByes(); k.ClosedByPeer(false) {
			k.failClosed()
		}
	}
}

// answerByes compares this rank's calls with those of the peers that are closing.
func (c *Comm) answerByes() {
	g, calls := c.group, c.history.calls
	for _, k := range c.peers {
		switch {
		case !k.bye || g.err() != nil:
		case k.calls < calls:
			k.failClosed()
		case k.calls > calls && g.closing:
			what := fmt.Sprintf("call #%d", calls+1)
			g.announce(fault.Mismatch(what, g.rank, "Close()", g.rankOf(k.jobRank), "one more collective"))
		case k.calls > calls || !k.owed:
		case k.latest != *c.history.latest():
			k.stray(calls, k.latest.sig)
		case !c.inCall:
			k.owed = false
			k.Control(codeAck, new(p2p.Envelope))
		}
	}
}

// noteLeft records that a rank of the job has closed g.
func (g *group) noteLeft(jobRank int) {
	for _, c := range g.contexts {
		k := c.peerOf(jobRank)
		k.left = true
		if c.closer.Wake(); k.ClosedByPeer(true) || k.collective && !k.bye { // it never took this rank's messages
			k.failClosed()
		}
	}
}
