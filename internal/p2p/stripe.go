package p2p

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/wire"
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
func (w *Worker) mayStripe() bool {
	striped := 0
	for _, ep := range w.known {
		if s := ep.striping; s != nil && (s.dialling || s.Connections() > 1) {
			striped++
		}
	}
	return striped < maxStriped
}

// considerStriping is called at each tick.
func (ep *endpoint) considerStriping() {
	w, s, carried := ep.worker, ep.striping, ep.carried
	if ep.carried = 0; s == nil || !s.dials || carried < stripeAfter || !w.mayStripe() {
		return
	}
	s.dials, s.dialling = false, true
	ctx, cancel := context.WithTimeout(ep.attempt(), stripingTime)
	generation := ep.generation
	w.connecting.Go(func() {
		defer cancel()
		for n := 1; n < w.job.Config().Streams && ep.dialStripe(ctx, generation); n++ {
		}
		w.engine.Lock()
		defer w.engine.Unlock()
		if s.dialling = false; ep.striping == s && s.Connections() > 1 {
			ep.sendStripe(s.Connections())
		} else if ep.striping == s {
			w.log.Warn("tutti: a link keeps one connection despite TUTTI_STREAMS, since its peer took no more", "peer", ep.rank)
		}
	})
}

// dialStripe adds a connection to the link, and reports whether it could. It runs without the lock.
func (ep *endpoint) dialStripe(ctx context.Context, generation uint8) (added bool) {
	conn, err := ep.worker.job.DialSpare(ctx, ep.rank)
	if err != nil {
		return false
	}
	stop := after.Done(ctx, func() { conn.Close() })
	if kept, _ := propose(conn, intentStripe, generation); stop() && kept {
		ep.worker.engine.Lock()
		added = ep.link != nil && ep.generation == generation && ep.addStripe(conn) == nil
		ep.worker.engine.Unlock()
	}
	if !added {
		conn.Close()
	}
	return added
}

// acceptStripe is the other end of dialStripe. It holds the lock while it answers, so that the connection
// is the link's before frameStripe can be read; the byte fits in any new socket's buffer.
func (ep *endpoint) acceptStripe(conn net.Conn) (added bool) {
	w, s := ep.worker, ep.striping
	if s == nil || s.in || s.Connections() == job.MaxStreams || s.Connections() == 1 && !w.mayStripe() {
		return false
	}
	if _, err := wire.Write(conn, []byte{answerKeep}); err != nil {
		return false
	}
	err := ep.addStripe(conn) // after which it is too late to take the answer back
	if ownFault(err) {
		ep.exhausted(fmt.Errorf("adding a connection for TUTTI_STREAMS: %w", err))
	} else if err != nil {
		ep.Fail(err)
	}
	return err == nil
}

func (ep *endpoint) addStripe(conn net.Conn) error {
	fd, err := ep.striping.Add(conn)
	if err == nil {
		ep.striping.added = append(ep.striping.added, fd)
	}
	return err
}

// sendStripe queues the last frame that the first connection carries alone. Only now do the others matter
// enough to be watched: the dialler may have given the last one up.
func (ep *endpoint) sendStripe(over int) {
	ep.striping.out = true
	for _, fd := range ep.striping.added[:over-1] {
		ep.worker.job.WatchSocket(ep.rank, fd)
	}
	ep.worker.log.Debug("link striped", "peer", ep.rank, "connections", over)
	ep.out.head.set(frameStripe, 0, new(Envelope), over)
	ep.enqueue(nil, nil)
	ep.flush()
}

func (ep *endpoint) onStripe(h *header) bool {
	s := ep.striping
	if s == nil || s.in || h.size < 2 || h.size > uint64(s.Connections()) {
		return false
	}
	s.in = true
	ep.release()
	if s.StripeReceives(int(h.size)); !s.out {
		ep.sendStripe(int(h.size))
	}
	return true
}
