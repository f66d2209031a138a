package engine

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/transport"
)

// Clouds limit the rate of each TCP connection, and bonded or multi-path networks keep each on one path.
// There TUTTI_STREAMS gives more connections to a link that carries much data. The end that dialled the link
// dials them, in the background, and then sends frameStripe. The other end answers with its own.
//
// Whatever goes wrong before that, the link stays as it is.
const (
	stripeAfter  = 8 << 20 // bytes of messages, sent or received, within one tick
	maxStriped   = 8       // links of a rank, so that its connections stay few
	stripingTime = 2 * time.Second
)

// striping is the state of a link that can be striped.
type striping struct {
	transport.Striper
	dials    bool  // this end is to begin, and has not yet
	dialling bool  // it is adding connections
	in, out  bool  // a frameStripe has come; one has been queued
	added    []int // the descriptors of the connections after the first
}

// mayStripe reports whether one more link can have several connections.
func (e *Engine) mayStripe() bool {
	striped := 0
	for _, p := range e.known {
		if s := p.striping; s != nil && (s.dialling || s.Connections() > 1) {
			striped++
		}
	}
	return striped < maxStriped
}

// considerStriping is called at each tick.
func (p *peer) considerStriping() {
	e, s, carried := p.engine, p.striping, p.carried
	if p.carried = 0; s == nil || !s.dials || carried < stripeAfter || !e.mayStripe() {
		return
	}
	s.dials, s.dialling = false, true
	ctx, cancel := context.WithTimeout(p.connecting(), stripingTime)
	e.background.Go(func() {
		defer cancel()
		for n := 1; n < e.job.Config().Streams && p.dialStripe(ctx); n++ {
		}
		e.lock()
		defer e.unlock()
		if s.dialling = false; p.link != nil && s.Connections() > 1 {
			p.sendStripe(s.Connections())
		} else if p.link != nil {
			e.log.Warn("tutti: a link keeps one connection despite TUTTI_STREAMS, since its peer took no more", "peer", p.rank)
		}
	})
}

// dialStripe adds a connection to the link, and reports whether it could. It runs without the lock.
func (p *peer) dialStripe(ctx context.Context) (added bool) {
	conn, err := p.engine.job.DialSpare(ctx, p.rank)
	if err != nil {
		return false
	}
	stop := after.Done(ctx, func() { conn.Close() })
	if kept, _ := propose(conn, intentStripe); stop() && kept {
		p.engine.lock()
		added = p.link != nil && p.addStripe(conn) == nil
		p.engine.unlock()
	}
	if !added {
		conn.Close()
	}
	return added
}

// acceptStripe is the other end of dialStripe. It holds the lock while it answers, so that the connection
// is the link's before frameStripe can be read; the byte fits in any new socket's buffer.
func (p *peer) acceptStripe(conn net.Conn) (added bool) {
	e, s := p.engine, p.striping
	if s == nil || s.in || s.Connections() == job.MaxStreams || s.Connections() == 1 && !e.mayStripe() {
		return false
	}
	if _, err := conn.Write([]byte{verdictKeep}); err != nil {
		return false
	}
	err := p.addStripe(conn) // after which it is too late to take the answer back
	if ownFault(err) {
		p.runOut(fmt.Errorf("adding a connection for TUTTI_STREAMS: %w", err))
	} else if err != nil {
		p.broken(linkError(err))
	}
	return err == nil
}

func (p *peer) addStripe(conn net.Conn) error {
	fd, err := p.striping.Add(conn)
	if err == nil {
		p.striping.added = append(p.striping.added, fd)
	}
	return err
}

// sendStripe queues the last frame that the first connection carries alone. Only now do the others matter
// enough to be guarded: the dialler may have given the last one up.
func (p *peer) sendStripe(over int) {
	p.striping.out = true
	for _, fd := range p.striping.added[:over-1] {
		p.engine.job.WatchSocket(p.rank, fd)
	}
	p.engine.log.Debug("link striped", "peer", p.rank, "connections", over)
	p.signal(&header{kind: frameStripe, size: uint64(over)}, nil)
}

func (p *peer) onStripe(h *header) error {
	s := p.striping
	if s == nil || s.in || h.size < 2 || h.size > uint64(s.Connections()) {
		return errProtocol
	}
	s.in = true
	if s.StripeReceives(int(h.size)); !s.out {
		p.sendStripe(int(h.size))
	}
	return nil
}
