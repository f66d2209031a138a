package channels

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
)

// Channels connect one window of GPU memory on each rank, for kernels to use through tutti.cuh.
type Channels struct {
	session   *gpu.Session
	net       *comm.Comm // fails with the session's
	window    mem.Region
	table     mem.Region // a tutti::detail::Peer for each rank
	inbox     *mem.Pages // a mailbox for each rank
	copies    *copier
	ports     []port
	sizes     []int // of the ranks' windows
	held      []ipc.Process
	relays    *relayHub // nil if all peers are mapped
	proxy     *Proxy
	warned    map[int]time.Time // when a wait for each rank was last logged
	live      bool              // peers may have begun to use the window
	protected *gpu.Window
	detach    func()

	leaving sync.Once
	left    chan struct{} // closed once this rank's kernels and copies are over for good
	outcome error         // of those
	closed  atomic.Bool
	done    chan struct{} // closed once nothing more can come from peers
	running sync.WaitGroup
}

// A mailbox is what one rank has told this rank's kernels. It is a tutti::detail::Mailbox.
type mailbox struct {
	signals atomic.Uint64 // on the port channel
	left    atomic.Uint64 // zero while it may still signal, or write to the window
}

// The other values of mailbox.left.
const leftByClosing, leftByFailing = 1, 2

func mailboxes(inbox *mem.Pages) []mailbox { return buffer.As[mailbox](inbox.Mem) }

const (
	channelSlots = 512
	peerBytes    = 40 // the size of a tutti::detail::Peer
	peerArrived  = 16 // the offset of its field arrived
)

// A windowInfo is what a rank tells all others about its window.
type windowInfo struct {
	identity      stream.Identity
	inbox         mem.PagesName
	window, table ipc.Ref
	size          int
}

// Connect makes the channels between the windows of all ranks of c, once the work on s is done. It is collective.
func Connect(ctx context.Context, s *gpu.Stream, c *comm.Comm, window buffer.View) (*Channels, error) {
	if err := c.Usable(); err != nil {
		return nil, err
	}
	for rank := range c.Size() {
		if c.Member(rank).RemoteGPU {
			return nil, fmt.Errorf("rank %d: %w", rank, errNotServed)
		}
	}
	if err := s.Usable(); err != nil {
		return nil, err
	}
	ss, err := s.SessionOf(c)
	if err != nil {
		return nil, err
	}
	ch := &Channels{session: ss, warned: map[int]time.Time{}, left: make(chan struct{}), done: make(chan struct{})}
	if ch.window, err = s.Region("the window", window); err != nil {
		return nil, s.Refuse(c, err)
	} else if ch.window.Bytes > maxWindow || c.Size() > maxChannelRanks {
		return nil, fmt.Errorf("channels take windows of under 64 GiB, and at most %d ranks", maxChannelRanks)
	}
	ch.protected, ch.detach = s.Device().Protect(ch.window), func() {}
	if err = s.Sync(ctx); err == nil {
		err = ch.open(ctx)
	}
	if err != nil {
		if err = ss.Abort(err); ch.net != nil {
			ch.net.Fail(err)
		}
		_ = ch.Close() // it can only repeat err
		return nil, err
	}
	ch.detach = ss.Attach(ch)
	return ch, nil
}

func (ch *Channels) open(ctx context.Context) (err error) {
	d, size := ch.session.Device, ch.session.Comm.Size()
	if ch.table, err = d.Alloc(size * peerBytes); err != nil {
		return err
	}
	if ch.inbox, err = mem.PinnedPages(d.Driver, size*mem.SizeOf[mailbox]()); err != nil {
		return err
	}
	if ch.copies, err = newCopier(d.Driver); err != nil {
		return err
	}
	mine := windowInfo{identity: d.Identity, inbox: ch.inbox.Name, size: ch.window.Bytes}
	mine.window, _ = d.Exports.Export(ch.window) // peers relay to a window that they cannot map
	mine.table, _ = d.Exports.Export(ch.table)
	windows, err := net.AllGather(ctx, ch.session.Comm, mine)
	if err != nil {
		return err
	}
	if ch.net, err = ch.session.Control.Split(ctx, 0, 0); err != nil {
		return err
	}
	ch.net.Quiet() // listeners wait for as long as no kernel sends
	if err := ch.openPorts(ctx, windows); err != nil {
		return err
	}
	if ch.proxy, err = newProxy(d, channelSlots, ch); err != nil {
		return err
	}
	ch.live = true
	ch.running.Go(ch.leaveOnFailure)
	unwatch := ch.net.Watch(ch.watchCopies)
	ch.running.Go(func() { <-ch.done; unwatch() })
	return ch.barrier(ctx) // no peer signals into a table that is yet to be filled
}

// openPorts maps the peers that can also map this rank, and relays to the others.
func (ch *Channels) openPorts(ctx context.Context, windows []windowInfo) error {
	d, me := ch.session.Device, ch.net.Rank()
	mapped, able, mutual := make([]*mappedPort, len(windows)), make([]bool, len(windows)), make([]bool, len(windows))
	var recvs, sends []comm.Message
	for rank := range windows {
		if ch.session.Near(rank) {
			if proved, err := ch.session.Proves(ctx, rank, &windows[rank].identity); err != nil {
				return err
			} else if proved {
				mapped[rank] = ch.tryMapping(rank, &windows[rank])
			}
			able[rank] = mapped[rank] != nil
			recvs = append(recvs, comm.Message{Buf: mem.Raw(mutual[rank:][:1]), Peer: rank})
			sends = append(sends, comm.Message{Buf: mem.Raw(able[rank:][:1]), Peer: rank})
		}
	}
	err := ch.net.Exchange(ctx, recvs, sends)
	var table []byte
	relayed := map[int]*relayedPort{}
	for rank, m := range mapped {
		ch.sizes = append(ch.sizes, windows[rank].size)
		if m != nil && mutual[rank] {
			ch.ports = append(ch.ports, m)
			table = appendWords(table, m.window, m.table+driver.Ptr(me*peerBytes+peerArrived), 0, 0, 0)
			continue
		} else if m != nil {
			err = errors.Join(err, m.close())
		}
		relayed[rank] = &relayedPort{channels: ch, peer: rank}
		ch.ports, table = append(ch.ports, relayed[rank]), appendWords(table, 0, 0, 0, 0, 0)
	}
	if err == nil && len(relayed) > 0 {
		ch.relays = &relayHub{channels: ch, ports: relayed}
		err = ch.relays.open()
	}
	return cmp.Or(err, d.Driver.Upload(d.Setup, ch.table.Addr, table))
}

func (ch *Channels) tryMapping(rank int, o *windowInfo) *mappedPort {
	d, me := ch.session.Device, ch.net.Rank()
	m := &mappedPort{channels: ch, window: ch.window.Addr, table: ch.table.Addr, name: o.inbox}
	if rank != me {
		d.Imports.Hold(o.identity.Process)
		ch.held = append(ch.held, o.identity.Process)
		if o.window.Addr == 0 || o.table.Addr == 0 || d.Reaches(&o.identity) != nil {
			return nil
		}
		m.window, _ = d.Imports.Resolve(o.identity.Process, &o.window)
		m.table, _ = d.Imports.Resolve(o.identity.Process, &o.table)
	}
	var err error
	if m.table == 0 || m.window == 0 && rank != me {
		return nil
	} else if m.inbox, err = mem.OpenPages(o.inbox); err != nil {
		return nil
	}
	return m
}

func (ch *Channels) barrier(ctx context.Context) error {
	return ch.net.Collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.Barrier}})
}

// Proxy returns the proxy that a launch must wake.
func (ch *Channels) Proxy() *Proxy { return ch.proxy }

// AppendParam appends the tutti::Channels that a kernel takes.
func (ch *Channels) AppendParam(b []byte) []byte {
	b = appendWords(ch.proxy.AppendParam(b), ch.window.Addr, ch.table.Addr, ch.inbox.Addr)
	b = binary.LittleEndian.AppendUint32(b, uint32(ch.net.Rank()))
	return binary.LittleEndian.AppendUint32(b, uint32(ch.net.Size()))
}
