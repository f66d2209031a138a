package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/shm"
)

// A link opens when either end first needs it. If both dial at once, the lower rank's connection is
// kept. The dialling end's first byte says what a connection is for, and the other's whether it is kept.
const (
	intentLink   = 'l'
	intentStripe = 's'
	verdictKeep  = 'k'
	verdictDrop  = 'd'
)

// propose is the dialling end's part of that.
func propose(conn net.Conn, intent byte) (kept bool, err error) {
	b := []byte{intent}
	if _, err = conn.Write(b); err == nil {
		_, err = io.ReadFull(conn, b)
	}
	return err == nil && b[0] == verdictKeep, err
}

// openLink makes a link of the best transport that the two ranks have.
func (e *Engine) openLink(conn net.Conn, rank int, dialer bool) (transport.Link, string, error) {
	if !e.near(rank) {
		return e.network.open(conn, rank, dialer)
	}
	info := machine.Describe()
	e.lock() // for Doze
	t := shm.Transport{Peers: e.crowding.ranks - 1, Crowded: e.crowding.here, Mesh: info.Mesh, CoreCache: info.CoreCache}
	e.unlock()
	link, err := t.Open(conn, dialer)
	return link, t.Name(), err
}

// connect starts to open the link, unless that has begun.
func (p *peer) connect() {
	e := p.engine
	if p.state != unlinked {
		return
	}
	if p.rank == e.job.Rank() {
		p.state, p.link = linked, new(loopback)
		return
	}
	p.state = dialling
	ctx := p.connecting()
	e.background.Go(func() {
		conn, err := e.job.Dial(ctx, p.rank)
		if err == nil { // otherwise the job reports the peer as gone
			p.establish(ctx, conn, true)
		}
	})
}

// connecting returns a context that ends when the link is no longer wanted.
func (p *peer) connecting() context.Context {
	if p.abandon != nil {
		p.abandon()
	}
	ctx, cancel := context.WithCancel(p.engine.life)
	p.abandon = cancel
	return ctx
}

// Accept takes a connection that a peer has dialled.
func (e handler) Accept(rank int, conn net.Conn) {
	intent := make([]byte, 1)
	stop := after.Done(e.life, func() { conn.Close() })
	if _, err := io.ReadFull(conn, intent); !stop() || err != nil {
		conn.Close()
		return
	}
	e.lock()
	p := e.peer(rank)
	if intent[0] == intentStripe {
		added := p.acceptStripe(conn)
		if e.unlock(); !added {
			conn.Close()
		}
		return
	}
	if e.life.Err() != nil || p.state != unlinked && (p.state != dialling || rank > e.job.Rank()) {
		e.unlock()
		_, _ = conn.Write([]byte{verdictDrop}) // the dialler goes on waiting for the other connection
		conn.Close()
		return
	}
	p.state = accepting
	ctx := p.connecting()
	e.unlock()
	p.establish(ctx, conn, false)
}

// establish turns conn into the peer's link. It runs without the lock.
func (p *peer) establish(ctx context.Context, conn net.Conn, dialer bool) {
	e := p.engine
	defer after.Done(ctx, func() { conn.Close() })()
	kept := true
	var err error
	if dialer {
		kept, err = propose(conn, intentLink)
	} else {
		_, err = conn.Write([]byte{verdictKeep})
	}
	var link transport.Link
	var name string
	if err == nil && kept {
		link, name, err = e.openLink(conn, p.rank, dialer)
	}

	e.lock()
	defer e.unlock()
	switch {
	case link == nil:
		conn.Close()
		if ownFault(err) {
			p.runOut(fmt.Errorf("opening a link: %w", err))
		} else if err != nil && ctx.Err() == nil {
			p.broken(fmt.Errorf("could not be linked to rank %d: %w", e.job.Rank(), err))
		}
	case ctx.Err() != nil:
		_ = link.Close()
	default:
		p.state, p.link, p.transport = linked, link, name
		p.reader, _ = link.(transport.Reader)
		p.express, _ = link.(transport.Express)
		p.direct, _ = link.(transport.Direct)
		p.mapper, _ = link.(transport.Mapper)
		if striper, ok := link.(transport.Striper); ok {
			p.striping = &striping{Striper: striper, dials: dialer && e.job.Config().Streams > 1}
			socket, _ := link.Arm(false)
			link.Disarm(false)
			e.job.WatchSocket(p.rank, socket.FD)
		}
		e.log.Debug("link opened", "peer", p.rank, "transport", name)
	}
}

// runOut gives the link up for an error that is this process's own fault, and aborts all that the peer is part of.
func (p *peer) runOut(err error) {
	p.hangUp()
	for _, g := range p.engine.groups {
		if g.rankOf(p.rank) >= 0 {
			g.abort(err)
		}
	}
}

// ownFault reports whether err says that this process has run out of something, for which no peer is
// to be blamed.
func ownFault(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EFBIG)
}
