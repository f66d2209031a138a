package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// A port carries the proxy's requests to one peer. A way to let the network read GPU memory would be a third kind.
type port interface {
	put(dst, src, size int) error // offsets into the two windows, checked; complete once the channels have settled
	signal() error                // the peer sees it only after the puts before it
	leave() error                 // tells the peer that nothing more will come
	close() error
}

// A copier is a stream for copies beside running kernels. It is urgent, because some copies are kernels too.
type copier struct {
	driver  driver.Driver
	stream  driver.Stream
	pending bool
}

func newCopier(drv driver.Driver) (*copier, error) {
	s, err := drv.NewStream(true)
	if err != nil {
		return nil, err
	}
	return &copier{driver: drv, stream: s}, nil
}

func (c *copier) copy(dst, src driver.Ptr, bytes int) error {
	if bytes == 0 {
		return nil
	}
	c.pending = true
	return c.driver.Copy(c.stream, dst, src, bytes)
}

func (c *copier) sync() error {
	if !c.pending {
		return nil
	}
	c.pending = false
	return c.driver.Sync(c.stream)
}

func (c *copier) close() error { return errors.Join(c.sync(), c.driver.CloseStream(c.stream)) }

// A mappedPort copies on the GPU, and signals through shared memory.
type mappedPort struct {
	channels      *Channels
	window, table driver.Ptr // the peer's
	inbox         *pages
}

func (p *mappedPort) put(dst, src, size int) error {
	return p.channels.copies.copy(p.window+driver.Ptr(dst), p.channels.window.addr+driver.Ptr(src), size)
}

func (p *mappedPort) signal() error {
	err := p.channels.settle()
	if err == nil {
		signalsIn(p.inbox)[p.channels.net.Rank()].Add(1)
	}
	return err
}

func (p *mappedPort) leave() error { return nil }
func (p *mappedPort) close() error { return p.inbox.Close() }

// A relayedPort sends requests and their data through pinned memory and the communicator's transport, to a goroutine
// at the peer, which carries them out in order.
type relayedPort struct {
	channels *Channels
	peer     int
	pinned   *pages // a piece on its way out, and one on its way in
	arrivals *copier
}

// A request of no kind is the last.
type request struct{ kind, offset, size int }

// portPiece bounds the pinned memory for each peer.
const portPiece = 1 << 20

func (p *relayedPort) open() (err error) {
	ch := p.channels
	if p.pinned, err = pinnedPages(ch.session.device.driver, 2*portPiece); err != nil {
		return err
	}
	if p.arrivals, err = newCopier(ch.session.device.driver); err != nil {
		return err
	}
	ch.listening.Go(func() {
		if err := p.listen(); err != nil {
			ch.session.comm.Fail(err)
		}
	})
	return nil
}

func (p *relayedPort) move(v buffer.View, send bool) error {
	return move(context.Background(), p.channels.net, v, route{peer: p.peer, send: send})
}

func (p *relayedPort) ask(r request) error { return p.move(raw([]request{r}), true) }

func (p *relayedPort) put(dst, src, size int) error {
	ch := p.channels
	for at := 0; at < size; at += portPiece {
		bytes := min(portPiece, size-at)
		if err := cmp.Or(ch.copies.copy(p.pinned.addr, ch.window.addr+driver.Ptr(src+at), bytes), ch.copies.sync()); err != nil {
			return err
		}
		if err := cmp.Or(p.ask(request{kindPut, dst + at, bytes}), p.move(buffer.Of(p.pinned.mem[:bytes], elem.Uint8), true)); err != nil {
			return err
		}
	}
	return nil
}

func (p *relayedPort) signal() error { return p.ask(request{kind: kindSignal}) }
func (p *relayedPort) leave() error  { return p.ask(request{}) }

func (p *relayedPort) listen() error {
	for next := make([]request, 1); ; {
		if err := p.move(raw(next), false); err != nil {
			return err
		}
		switch r := next[0]; r.kind {
		case kindPut:
			if err := p.land(r); err != nil {
				return err
			}
		case kindSignal:
			signalsIn(p.channels.inbox)[p.peer].Add(1)
		default:
			return nil
		}
	}
}

// land receives the data of a put, and copies it into the window.
func (p *relayedPort) land(r request) error {
	window := p.channels.window
	if r.size < 0 || r.size > portPiece || r.offset < 0 || r.offset > window.bytes-r.size {
		return fmt.Errorf("rank %d put %d bytes at offset %d of a window of %d", p.peer, r.size, r.offset, window.bytes)
	}
	if err := p.move(buffer.Of(p.pinned.mem[portPiece:][:r.size], elem.Uint8), false); err != nil {
		return err
	}
	return cmp.Or(p.arrivals.copy(window.addr+driver.Ptr(r.offset), p.pinned.addr+portPiece, r.size), p.arrivals.sync())
}

func (p *relayedPort) close() (err error) {
	if p.arrivals != nil {
		err = p.arrivals.close()
	}
	if p.pinned != nil {
		err = errors.Join(err, p.pinned.Close())
	}
	return err
}
