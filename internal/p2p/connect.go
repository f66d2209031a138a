package p2p

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/shm"
)

// A link opens when either end first needs it. If both dial at once, the lower rank's connection is
// kept. The dialling end's first bytes say what a connection is for and of which generation, and the other's whether
// it is kept.
const (
	intentLink   = 'l'
	intentStripe = 's'
	answerKeep   = 'k'
	answerDrop   = 'd'
)

// propose is the dialling end's part of that.
func propose(conn net.Conn, intent byte, generation uint8) (kept bool, err error) {
	b := []byte{intent, generation}
	if _, err = wire.Write(conn, b); err == nil {
		_, err = io.ReadFull(conn, b[:1])
	}
	return err == nil && b[0] == answerKeep, err
}

// openLink makes a link of the best transport that the two ranks have.
func (w *Worker) openLink(conn net.Conn, rank int, dialer bool) (transport.Link, string, error) {
	if !w.near(rank) {
		return w.network.open(conn, rank, dialer)
	}
	t := shm.Transport{Peers: w.load.Ranks - 1, Oversubscribed: w.load.Oversubscribed, CoreCache: machine.Describe().CoreCache}
	link, err := t.Open(conn, dialer)
	return link, t.Name(), err
}

// connect starts to open the link, unless that has begun.
func (ep *endpoint) connect() {
	if ep.state == unlinked {
		ep.dial()
	}
}

func (ep *endpoint) dial() {
	w := ep.worker
	if ep.rank == w.job.Rank() {
		ep.state, ep.link = linked, new(loopback)
		ep.source.Watch()
		return
	}
	ep.state = dialling
	ctx, generation := ep.attempt(), ep.generation
	w.connecting.Go(func() {
		conn, err := w.job.Dial(ctx, ep.rank)
		if err == nil { // otherwise the job reports the peer as gone
			ep.establish(ctx, conn, generation, true)
		}
	})
}

// attempt returns a context that ends when the link is no longer wanted.
func (ep *endpoint) attempt() context.Context {
	if ep.abandon != nil {
		ep.abandon()
	}
	ctx, cancel := context.WithCancel(ep.worker.life)
	ep.abandon = cancel
	return ctx
}

// Accept takes a connection that a peer has dialled.
func (w *Worker) Accept(rank int, conn net.Conn) {
	intent := make([]byte, 2)
	stop := after.Done(w.life, func() { conn.Close() })
	if _, err := io.ReadFull(conn, intent); !stop() || err != nil {
		conn.Close()
		return
	}
	w.engine.Lock()
	ep := w.endpoint(rank)
	if intent[1] == ep.generation+1 { // it has overtaken the answer to this end's Reset
		w.ReceiveReset(rank, Reset{Generation: ep.generation})
	}
	current := intent[1] == ep.generation
	if intent[0] == intentStripe {
		added := current && ep.acceptStripe(conn)
		if w.engine.Unlock(); !added {
			conn.Close()
		}
		return
	}
	if w.life.Err() != nil || !current || ep.state != unlinked && (ep.state != dialling || rank > w.job.Rank()) {
		w.engine.Unlock()
		_, _ = wire.Write(conn, []byte{answerDrop}) // the dialler goes on waiting for the other connection
		conn.Close()
		return
	}
	ep.state = accepting
	ctx := ep.attempt()
	w.engine.Unlock()
	ep.establish(ctx, conn, intent[1], false)
}

// establish turns conn into the peer's link. It runs without the lock.
func (ep *endpoint) establish(ctx context.Context, conn net.Conn, generation uint8, dialer bool) {
	w := ep.worker
	defer after.Done(ctx, func() { conn.Close() })()
	kept := true
	var err error
	if dialer {
		kept, err = propose(conn, intentLink, generation)
	} else {
		_, err = wire.Write(conn, []byte{answerKeep})
	}
	var link transport.Link
	var name string
	if err == nil && kept {
		link, name, err = w.openLink(conn, ep.rank, dialer)
	}

	w.engine.Lock()
	defer w.engine.Unlock()
	switch {
	case link == nil:
		conn.Close()
		if ownFault(err) && ctx.Err() == nil {
			ep.exhausted(fmt.Errorf("opening a link: %w", err))
		} else if err != nil && ctx.Err() == nil {
			ep.broken(fmt.Errorf("could not be linked to rank %d: %w", w.job.Rank(), err))
		}
	case ctx.Err() != nil:
		_ = link.Close()
	default:
		ep.state, ep.link, ep.transport = linked, link, name
		ep.reader, _ = link.(transport.Reader)
		ep.direct, _ = link.(transport.Direct)
		ep.mapper, _ = link.(transport.Mapper)
		ep.prefetcher, _ = link.(transport.Prefetcher)
		if striper, ok := link.(transport.Striper); ok {
			ep.striping = &striping{Striper: striper, dials: dialer && w.job.Config().Streams > 1}
			socket := link.Arm(false)
			link.Disarm(false)
			w.job.WatchSocket(ep.rank, socket.FD)
		}
		ep.source.Watch()
		w.engine.WakeAll()
		w.log.Debug("link opened", "peer", ep.rank, "transport", name)
	}
}

// ownFault reports whether err says that this process has run out of something, for which no peer is
// to be blamed.
func ownFault(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EFBIG)
}
