package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
)

// Closing is a handshake with each peer that the communicator has used. A rank sends frameBye after all
// its messages, and waits for frameAck, which the peer sends once it has finished as many calls. So nothing
// is lost when the process then exits, and a last call that nobody waited for is still compared.

// Close frees c, its twins and its attachment. It returns a failure that no call has reported.
func (c *Comm) Close() error {
	e, g := c.engine, c.group
	g.queue.wait()
	g.attachment.Lock()
	attached := g.attachment.Closer
	g.attachment.Closer = nil
	g.attachment.Unlock()
	var err error
	if attached != nil {
		err = attached.Close()
	}

	e.lock()
	if attached != nil {
		c.awaitMarkers()
	}
	if g.closing {
		e.unlock()
		return nil
	}
	g.closing, g.express = true, false
	g.interrupt()
	for i := 0; i < len(g.lanes) && g.err() == nil; i++ {
		f := &farewell{comm: g.lanes[i]}
		f.start()
		_ = e.await(context.Background(), new(request).begin(f.comm, f)) // an error is g's
	}
	if peer, ok := g.err().(*fault.PeerError); ok && peer.Rank == g.rank {
		g.reported = true // the others' complaint is that this rank has closed
	}
	if cause := g.err(); cause != nil && !g.reported {
		err = callError("Close", 0, cause)
	}
	return errors.Join(err, g.release())
}

// interrupt ends the calls that other goroutines are making on g.
func (g *group) interrupt() {
	e := g.engine
	for _, r := range slices.Clone(e.requests) {
		if r.comm.group == g && !r.done {
			e.cancel(r, ErrClosed)
		}
	}
	if slices.ContainsFunc(g.lanes, func(c *Comm) bool { return c.inCall && !c.request.done }) {
		g.abort(ErrClosed)
	}
	for e.driver != nil && e.driver.done { // it may be asleep on what is about to be closed
		e.poller.interrupt()
		e.letOthersIn()
	}
}

// release cuts peers off from g's memory, and forgets g. It releases the lock.
func (g *group) release() error {
	e := g.engine
	e.reap()
	segments := g.atRisk()
	if next := e.groups[g.successorID()]; next != nil && next.members == nil {
		e.drop(next)
	}
	err := e.forget(g)
	for _, s := range segments {
		if cause := s.Renew(); cause != nil {
			e.log.Warn("tutti: a peer may still write to the Alloc memory of the call that failed", "cause", cause)
		}
	}
	return err
}

// A farewell is the task of that handshake.
type farewell struct {
	comm    *Comm
	waiting []*contact
	asked   bool
}

func (f *farewell) start() {
	c := f.comm
	head := c.header()
	head.kind = frameBye
	for _, k := range c.contacts {
		if k.used && k.peer.state != closed && k.peer.rank != c.engine.job.Rank() {
			f.waiting = append(f.waiting, k)
			k.peer.replies++
			k.peer.signal(&head, nil)
			k.peer.activate()
		}
	}
	c.answerByes()
}

func (f *farewell) advance() (moved, done bool) {
	f.waiting = slices.DeleteFunc(f.waiting, func(k *contact) bool {
		over := k.acked || k.left || f.comm.engine.exited(k.peer.rank)
		if over {
			k.peer.replies--
		}
		return over
	})
	if len(f.waiting) > 0 {
		return false, false
	}
	for _, k := range f.comm.contacts {
		f.comm.engine.findStrays(k.peer)
	}
	return false, f.comm.group.suspicion == nil && f.comm.group.err() == nil
}

// nudge wakes the peers, which may be computing, and would otherwise answer at their next tick.
func (f *farewell) nudge() {
	if !f.asked {
		f.asked = true
		for _, k := range f.waiting {
			f.comm.ask(k.peer.rank)
		}
	}
}

func (f *farewell) awaited(ranks []int) []int {
	for _, k := range f.waiting {
		ranks = append(ranks, f.comm.group.rankOf(k.peer.rank))
	}
	return ranks
}

func (f *farewell) abandon() {
	for _, k := range f.waiting {
		k.peer.replies--
	}
}

func (f *farewell) withdraw() bool { return false }
func (f *farewell) String() string { return "Close" }

func (p *peer) onFarewell(h *header) {
	c := p.engine.find(h.comm)
	switch {
	case c == nil && h.kind == frameBye:
		p.signal(&header{kind: frameClosed, comm: h.comm}, nil)
	case c == nil:
	case h.kind == frameClosed:
		c.group.noteLeft(p)
	case h.kind == frameAck:
		c.contactOf(p).acked = true
	default:
		k := c.contactOf(p)
		k.bye, k.calls, k.latest, k.owed = true, h.key, record{h.sig, h.history}, true
		c.byes++
		c.answerByes()
		c.failIfNeeded(k)
	}
}

// answerByes compares this rank's calls with those of the peers that are closing.
func (c *Comm) answerByes() {
	g, calls := c.group, c.history.calls
	for _, k := range c.contacts {
		switch {
		case !k.bye || g.err() != nil:
		case k.calls < calls:
			c.failClosed(k)
		case k.calls > calls && g.closing:
			what := fmt.Sprintf("call #%d", calls+1)
			g.announce(fault.Mismatch(what, g.rank, "Close()", g.rankOf(k.peer.rank), "one more collective"))
		case k.calls > calls || !k.owed:
		case k.latest != *c.history.latest():
			c.stray(k.peer, &header{key: calls, sig: k.latest.sig})
		case !c.inCall:
			k.owed = false
			k.peer.signal(&header{kind: frameAck, comm: c.id}, nil)
		}
	}
}

// noteLeft records that a peer has closed g.
func (g *group) noteLeft(p *peer) {
	for _, c := range g.lanes {
		k := c.contactOf(p)
		k.left = true
		c.failIfNeeded(k)
	}
}

// closed reports whether the peer will send and receive no more on the communicator.
func (k *contact) closed() bool {
	return k.bye || k.left || k.peer.state == closed && errors.Is(k.peer.engine.gone[k.peer.rank], job.ErrLeft)
}

// failIfNeeded fails c if it has unfinished business with a peer that has closed.
func (c *Comm) failIfNeeded(k *contact) {
	p := k.peer
	needed := k.collective && !k.bye // it never took this rank's messages
	for in := p.posted.first; in != nil; in = in.next {
		needed = needed || in.comm == c
	}
	for out := p.offers.first; out != nil; out = out.next {
		needed = needed || out.head.comm == c.id
	}
	for f := p.queue.first; f != nil; f = f.next {
		needed = needed || f.head.comm == c.id && f.head.kind == frameEager && k.left
	}
	if needed {
		c.failClosed(k)
	}
}

func (c *Comm) failClosed(k *contact) {
	if c.group.suspicion != nil {
		return // that is the better reason
	}
	if !k.bye { // it may have closed because of a failure, whose notice is on the way
		c.group.failSoon(c.group.peerError(k.peer.rank, errors.New("has closed the communicator")))
		return
	}
	c.group.announce(c.group.peerError(k.peer.rank, fmt.Errorf("has closed the communicator, after %d collective calls", k.calls)))
}
