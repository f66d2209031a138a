package gpu

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/engine"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/plan"
)

// Channels connect one window of GPU memory on each rank, for kernels to use through tutti.cuh.
type Channels struct {
	session *session
	net     *engine.Comm // fails with the session's
	window  region
	table   region // a tutti::detail::Peer for each rank
	inbox   *pages // the port signals from each rank
	copies  *copier
	ports   []port
	sizes   []int // of the ranks' windows
	held    []process
	proxy   *Proxy

	listening sync.WaitGroup
	closed    atomic.Bool
}

// The fields of a port channel's trigger, as tutti.cuh packs them.
const (
	kindPut, kindSignal, kindFlush = 1, 2, 4

	offsetBits      = 36
	maxWindow       = 1<<offsetBits - 2 // the next value stands for all that are too large
	maxChannelRanks = 1<<15 - 1
)

const (
	channelSlots = 512
	peerBytes    = 40 // the size of a tutti::detail::Peer
	peerArrived  = 16 // the offset of its field arrived
)

// A channelOffer is what a rank tells all others about its window.
type channelOffer struct {
	offer
	window, table ref
	size          int
}

// Connect makes the channels between the windows of all ranks of c, once the work on s is done. It is collective.
func (s *Stream) Connect(ctx context.Context, c *engine.Comm, window buffer.View) (*Channels, error) {
	if err := c.Usable(); err != nil {
		return nil, err
	}
	ss, err := s.sessionOf(c)
	if err != nil {
		return nil, err
	}
	ch := &Channels{session: ss}
	if ch.window, err = s.region("the window", window); err != nil {
		return nil, err
	} else if ch.window.bytes > maxWindow || c.Size() > maxChannelRanks {
		return nil, fmt.Errorf("channels take windows of under 64 GiB, and at most %d ranks", maxChannelRanks)
	}
	if err = s.Sync(ctx); err == nil {
		err = ch.open(ctx)
	}
	if err != nil {
		if err = ss.abort(err); ch.net != nil {
			ch.net.Fail(err)
		}
		_ = ch.Close() // it can only repeat err
		return nil, err
	}
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.channels = append(ss.channels, ch)
	return ch, nil
}

func (ch *Channels) open(ctx context.Context) (err error) {
	d, size := ch.session.device, ch.session.comm.Size()
	if ch.table, err = d.alloc(size * peerBytes); err != nil {
		return err
	}
	if ch.inbox, err = pinnedPages(d.driver, size*8); err != nil {
		return err
	}
	if ch.copies, err = newCopier(d.driver); err != nil {
		return err
	}
	mine := channelOffer{offer: ch.session.offer(ch.inbox), size: ch.window.bytes}
	mine.window, _ = d.export(ch.window) // peers relay to a window that they cannot map
	mine.table, _ = d.export(ch.table)
	offers, err := allGather(ctx, ch.session.comm, mine)
	if err != nil {
		return err
	}
	if ch.net, err = ch.session.control.Split(ctx, 0, 0); err != nil {
		return err
	}
	ch.net.Quiet() // listeners wait for as long as no kernel sends
	if err := ch.openPorts(ctx, offers); err != nil {
		return err
	}
	if ch.proxy, err = d.newProxy(channelSlots, ch, ch.session); err != nil {
		return err
	}
	return ch.barrier(ctx) // no peer signals into a table that is yet to be filled
}

// openPorts maps the peers that can also map this rank, and relays to the others.
func (ch *Channels) openPorts(ctx context.Context, offers []channelOffer) error {
	d, me := ch.session.device, ch.net.Rank()
	mapped, able, mutual := make([]*mappedPort, len(offers)), make([]bool, len(offers)), make([]bool, len(offers))
	for rank := range offers {
		mapped[rank] = ch.tryMapping(rank, &offers[rank])
		able[rank] = mapped[rank] != nil
	}
	request := plan.Request{Operation: plan.AllToAll, Type: raw(able).Type(), Count: 1}
	err := ch.net.Collective(ctx, engine.Call{Request: request, Dst: raw(mutual), Src: raw(able)})
	var table []byte
	for rank, m := range mapped {
		ch.sizes = append(ch.sizes, offers[rank].size)
		if m != nil && mutual[rank] {
			ch.ports = append(ch.ports, m)
			table = appendWords(table, m.window, m.table+driver.Ptr(me*peerBytes+peerArrived), 0, 0, 0)
			continue
		} else if m != nil {
			err = errors.Join(err, m.close())
		}
		relayed := &relayedPort{channels: ch, peer: rank}
		ch.ports, table = append(ch.ports, relayed), appendWords(table, 0, 0, 0, 0, 0)
		err = cmp.Or(err, relayed.open())
	}
	return cmp.Or(err, d.driver.Upload(d.setup, ch.table.addr, table))
}

func (ch *Channels) tryMapping(rank int, o *channelOffer) *mappedPort {
	d, me := ch.session.device, ch.net.Rank()
	m := &mappedPort{channels: ch, window: ch.window.addr, table: ch.table.addr}
	if !ch.session.near(rank) {
		return nil
	} else if rank != me {
		d.hold(o.card.process)
		ch.held = append(ch.held, o.card.process)
		if o.window.addr == 0 || o.table.addr == 0 || !d.reaches(&o.card) {
			return nil
		}
		m.window, _ = d.resolve(o.card.process, &o.window)
		m.table, _ = d.resolve(o.card.process, &o.table)
	}
	var err error
	if m.table == 0 || m.window == 0 && rank != me {
		return nil
	} else if m.inbox, err = openPages(o.board); err != nil {
		return nil
	}
	return m
}

func (ch *Channels) barrier(ctx context.Context) error {
	return ch.net.Collective(ctx, engine.Call{Request: plan.Request{Operation: plan.Barrier}})
}

// Proxy returns the proxy that a launch must wake.
func (ch *Channels) Proxy() *Proxy { return ch.proxy }

// AppendParam appends the tutti::Channels that a kernel takes.
func (ch *Channels) AppendParam(b []byte) []byte {
	b = appendWords(ch.proxy.AppendParam(b), ch.window.addr, ch.table.addr, ch.inbox.addr)
	b = binary.LittleEndian.AppendUint32(b, uint32(ch.net.Rank()))
	return binary.LittleEndian.AppendUint32(b, uint32(ch.net.Size()))
}

func signalsIn(inbox *pages) []atomic.Uint64 { return buffer.As[atomic.Uint64](inbox.mem) }

func (ch *Channels) handle(t trigger) (err error) {
	const mask = 1<<offsetBits - 1
	dst, src, size := int(t.a&mask), int(t.b&mask), int(t.a>>offsetBits<<9|t.b>>offsetBits&511)
	kind, peer := t.b>>45&7, int(t.b>>48)
	if peer >= len(ch.ports) {
		return fmt.Errorf("a kernel of rank %d used the channel to rank %d, but there are %d ranks", ch.net.Rank(), peer, len(ch.ports))
	}
	if kind&kindPut != 0 {
		if src+size > ch.window.bytes || dst+size > ch.sizes[peer] {
			return fmt.Errorf("a kernel put %d bytes from offset %d of rank %d's window of %d bytes to offset %d of rank %d's window of %d bytes",
				size, src, ch.net.Rank(), ch.window.bytes, dst, peer, ch.sizes[peer])
		}
		err = ch.ports[peer].put(dst, src, size)
	}
	if err == nil && kind&kindSignal != 0 {
		err = ch.ports[peer].signal()
	}
	if err == nil && kind&kindFlush != 0 {
		err = ch.settle()
	}
	return err
}

func (ch *Channels) settle() error { return ch.copies.sync() }

func (ch *Channels) release(cause error) {
	ch.session.comm.Fail(cause)
	ch.net.Fail(cause)
	for rank := range ch.ports {
		signalsIn(ch.inbox)[rank].Store(released)
	}
}

// Close waits for this rank's kernels and for all peers to close, after which nobody touches the window.
func (ch *Channels) Close() (err error) {
	if ch.closed.Swap(true) {
		return nil
	}
	s := ch.session
	if ch.proxy != nil {
		err = ch.proxy.Close()
	}
	for _, p := range ch.ports {
		err = cmp.Or(err, p.leave())
	}
	ch.listening.Wait()
	if ch.net != nil {
		err = cmp.Or(err, ch.barrier(context.Background()))
		_ = ch.net.Close() // the barrier has reported its failure
	}

	for _, p := range ch.ports {
		err = cmp.Or(err, p.close())
	}
	for _, p := range ch.held {
		err = cmp.Or(err, s.device.drop(p))
	}
	if ch.copies != nil {
		err = cmp.Or(err, ch.copies.close())
	}
	if ch.inbox != nil {
		err = cmp.Or(err, ch.inbox.Close())
	}
	if ch.table.addr != 0 {
		err = cmp.Or(err, s.device.driver.Free(ch.table.addr))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.channels = slices.DeleteFunc(s.channels, func(c *Channels) bool { return c == ch })
	return err
}
