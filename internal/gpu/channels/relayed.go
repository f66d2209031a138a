package channels

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
)

// A relayHub holds what all relayed ports share, so that one which is never used costs no link and no memory.
//
// Invariants:
//   - A port opens at both ends or at neither: the end that needs it first asks the other.
//   - Each end of an open port sends a last request once its rank has left, and listens until the other's has come.
//   - A rank that has asked comes to Close's barrier only after that. So no port opens once the barrier is passed.
type relayHub struct {
	channels *Channels
	ports    map[int]*relayedPort
	pinned   *mem.Pages // a piece on its way out, and the bounce buffers, where pieces come in
	vacant   chan int   // offsets of bounce buffers
	arrivals *copier    // whose stream all listeners share, since a GPU has few hardware queues

	mu     sync.Mutex // for opening ports
	bounce sync.Mutex // for arrivals
}

const (
	portPiece        = 1 << 20
	maxBounceBuffers = 4
)

func (b *relayHub) open() (err error) {
	drv, count := b.channels.session.Device.Driver, min(len(b.ports), maxBounceBuffers)
	if b.pinned, err = mem.PinnedPages(drv, (1+count)*portPiece); err != nil {
		return err
	}
	if b.arrivals, err = newCopier(drv); err != nil {
		return err
	}
	b.vacant = make(chan int, count)
	for i := range count {
		b.vacant <- (1 + i) * portPiece
	}
	b.channels.running.Go(b.answer)
	return nil
}

// answer opens the ports of the peers that ask.
func (b *relayHub) answer() {
	net.ServeRequests(b.channels.net, b.channels.done, func(peer int) {
		if p := b.ports[peer]; p != nil {
			p.open(false)
		}
	})
}

// awaitEnds waits until the peers of the open ports have left, or the channels have failed.
func (b *relayHub) awaitEnds() {
	for _, p := range b.ports {
		b.mu.Lock()
		ended := p.ended
		b.mu.Unlock()
		if ended != nil {
			<-ended
		}
	}
}

func (b *relayHub) close() (err error) {
	if b.arrivals != nil {
		err = b.arrivals.close()
	}
	if b.pinned != nil {
		err = errors.Join(err, b.pinned.Close())
	}
	return err
}

// A relayedPort sends requests and their data through pinned memory and the communicator's transport, to a goroutine
// at the peer, which carries them out in order.
type relayedPort struct {
	channels *Channels
	peer     int
	ended    chan struct{} // made when it opens, and closed when its listener ends
}

// A request of no kind is the last.
type request struct{ kind, offset, size int }

func (p *relayedPort) open(first bool) {
	ch := p.channels
	ch.relays.mu.Lock()
	defer ch.relays.mu.Unlock()
	if p.ended != nil {
		return
	}
	p.ended = make(chan struct{})
	if first && p.peer != ch.net.Rank() {
		net.Request(ch.net, p.peer)
	}
	ch.running.Go(func() {
		defer close(p.ended)
		p.check(p.listen())
	})
	ch.running.Go(func() {
		<-ch.left
		p.check(p.move(mem.Raw([]request{{}}), true))
	})
}

// check fails the channels on an error. If they have failed before, the session is about to hear the cause.
func (p *relayedPort) check(err error) {
	if ch := p.channels; err != nil && ch.net.Err() == nil {
		ch.net.Fail(ch.session.Abort(err))
	}
}

func (p *relayedPort) move(v buffer.View, send bool) error {
	return net.Move(context.Background(), p.channels.net, coll.Route{Peer: p.peer, Send: send}, v)
}

func (p *relayedPort) ask(r request) error {
	p.open(true)
	return p.move(mem.Raw([]request{r}), true)
}

func (p *relayedPort) put(dst, src, size int) error {
	ch, pinned := p.channels, p.channels.relays.pinned
	for at := 0; at < size; at += portPiece {
		bytes := min(portPiece, size-at)
		if err := cmp.Or(ch.copies.copy(pinned.Addr, ch.window.Addr+driver.Ptr(src+at), bytes), ch.copies.sync()); err != nil {
			return err
		}
		if err := cmp.Or(p.ask(request{kindPut, dst + at, bytes}), p.move(buffer.Of(pinned.Mem[:bytes], elem.Uint8), true)); err != nil {
			return err
		}
	}
	return nil
}

func (p *relayedPort) signal() error { return p.ask(request{kind: kindSignal}) }
func (p *relayedPort) watch()        { p.open(true) }
func (p *relayedPort) leave(uint64)  {} // an open port has a goroutine for that

func (p *relayedPort) listen() error {
	box := &mailboxes(p.channels.inbox)[p.peer]
	for next := make([]request, 1); ; {
		if err := p.move(mem.Raw(next), false); err != nil {
			return err
		}
		switch r := next[0]; r.kind {
		case kindPut:
			if err := p.land(r); err != nil {
				return err
			}
		case kindSignal:
			box.signals.Add(1)
		default:
			box.left.Store(leftByClosing)
			return nil
		}
	}
}

// land receives the data of a put, and copies it into the window.
func (p *relayedPort) land(r request) error {
	b, window := p.channels.relays, p.channels.window
	if r.size < 0 || r.size > portPiece || r.offset < 0 || r.offset > window.Bytes-r.size {
		return fmt.Errorf("rank %d put %d bytes at offset %d of a window of %d", p.peer, r.size, r.offset, window.Bytes)
	}
	bounce := <-b.vacant // whoever holds one waits only for data that is already being sent
	defer func() { b.vacant <- bounce }()
	if err := p.move(buffer.Of(b.pinned.Mem[bounce:][:r.size], elem.Uint8), false); err != nil {
		return err
	}
	b.bounce.Lock()
	defer b.bounce.Unlock()
	c := b.arrivals
	return cmp.Or(c.copy(window.Addr+driver.Ptr(r.offset), b.pinned.Addr+driver.Ptr(bounce), r.size), c.sync())
}
