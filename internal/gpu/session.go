package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
)

// A session is the GPU's side of one rank of one communicator. It is made by the first call, and ends with Close.
type session struct {
	comm    *comm.Comm
	device  *Device
	gate    kernels.Gate
	crowded bool // this process has other ranks of comm; see lane.wait

	// Other contexts of comm. Callers' goroutines use control, and lanes' proxies the others.
	control  *comm.Comm // cards
	data     *comm.Comm // pieces of collectives, and the messages that stand for uneven ones
	messages *comm.Comm // pieces of the program's messages, under its tags

	last     mark         // the latest collective; only collectives, which come one at a time, touch it
	checking atomic.Bool  // a goroutine is asking the driver for faults
	limit    atomic.Int64 // a time.Duration; see Stream.Limit
	agreeing atomic.Int32 // proxies that wait for all ranks

	mu       sync.Mutex
	team     *team
	lanes    []*lane
	pairings map[int]*pairing
	pairs    []*pair
	parties  []*party        // of the team and the pairs, on a server
	flows    map[route]*flow // the latest of each route, until it ends
	channels []*Channels
	gates    []kernels.Gate // of the team and the pairs
	err      error          // why waits were released

	quit    chan struct{}
	running sync.WaitGroup
}

// sessionOf returns c's session, which must be on s's GPU.
func (s *Stream) sessionOf(c *comm.Comm) (*session, error) {
	if err := s.usable(); err != nil {
		return nil, s.refuse(c, err)
	}
	attached, err := c.Attachment(func() (io.Closer, error) { return newSession(c, s.device), nil })
	if err != nil {
		return nil, err
	}
	ss := attached.(*session)
	if ss.device != s.device {
		return nil, fmt.Errorf("the buffer is on %v, but this rank has used %v; a rank keeps to one GPU", s.device, ss.device)
	}
	return ss, nil
}

func newSession(c *comm.Comm, d *Device) *session {
	s := &session{comm: c, device: d, pairings: map[int]*pairing{}, flows: map[route]*flow{}, quit: make(chan struct{})}
	s.gate = gateAt(d.card.gates.addr, d.keys.Add(1))
	s.gates = []kernels.Gate{s.gate}
	s.control = c.NextContext()
	s.data = s.control.NextContext()
	s.messages = s.data.NextContext()
	me := c.Member(c.Rank())
	for rank := range c.Size() {
		m := c.Member(rank)
		s.crowded = s.crowded || rank != c.Rank() && m.Pid == me.Pid && m.Host == me.Host && d.server == nil
	}
	s.running.Go(s.watch)
	s.running.Go(s.releaseOnFailure)
	s.running.Go(s.answerStrangers)
	return s
}

// region checks a buffer of a call that is queued on s.
func (s *Stream) region(name string, v buffer.View) (region, error) {
	if v.Len() > 0 && v.Device() != buffer.Device(s) {
		return region{}, fmt.Errorf("%s is not on %v; all buffers of a call must be on one stream", name, s)
	}
	r, err := s.device.find(v.Addr(), v.Size())
	if err != nil {
		return r, fmt.Errorf("%s: %w", name, err)
	}
	return r, nil
}

func (s *session) offer(board *pages) offer { return offer{s.device.card, board.name, s.gate.Key} }

// near reports whether a rank may share GPU memory with this one: both are on one host, or both use servers.
func (s *session) near(rank int) bool {
	me, other := s.comm.Member(s.comm.Rank()), s.comm.Member(rank)
	return me.RemoteGPU == other.RemoteGPU && (me.RemoteGPU || me.Node == other.Node)
}

// await polls until done, unless the communicator fails or ctx ends first.
func (s *session) await(ctx context.Context, done func() bool) error {
	for wait := (poller{}); !done(); {
		if wait.pause() == 0 {
			continue
		}
		if isClosed(s.comm.Failed()) {
			return s.cause()
		} else if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// cause returns why the communicator failed, without the prefix that callers add.
func (s *session) cause() error { return errors.Unwrap(s.comm.Err()) }

// abort fails the communicator, and returns the first cause of its failure.
func (s *session) abort(err error) error {
	s.comm.Fail(err)
	return cmp.Or(s.cause(), err)
}

// allGather returns every rank's value of a type that holds no Go pointer.
func allGather[T any](ctx context.Context, c *comm.Comm, mine T) ([]T, error) {
	all := make([]T, c.Size())
	request := plan.Request{Operation: plan.AllGather, Type: elem.Uint8, Count: sizeOf[T]()}
	return all, c.Collective(ctx, &comm.Call{Request: request, Dst: raw(all), Src: raw([]T{mine})})
}

// swap trades a value that holds no Go pointer with one peer.
func swap[T any](ctx context.Context, c *comm.Comm, peer int, mine T) (T, error) {
	theirs := make([]T, 1)
	err := c.Exchange(ctx, []comm.Message{{Buf: raw(theirs), Peer: peer}}, []comm.Message{{Buf: raw([]T{mine}), Peer: peer}})
	return theirs[0], err
}

// Close waits for the calls that are queued, and frees all that the session holds.
func (s *session) Close() (err error) {
	s.mu.Lock()
	channels := slices.Clone(s.channels)
	s.mu.Unlock()
	for _, c := range channels {
		if closeErr := c.Close(); s.cause() == nil { // the engine reports a failure
			err = errors.Join(err, closeErr)
		}
	}
	for wait := (poller{}); s.busy(); {
		wait.pause()
	}
	_ = s.failure() // keeps it for a later Sync
	close(s.quit)
	s.running.Wait()

	s.mu.Lock()
	lanes, pairs, team := s.lanes, s.pairs, s.team
	parties := s.parties
	s.lanes, s.pairs, s.team, s.parties = nil, nil, nil, nil
	s.mu.Unlock()
	for _, p := range parties {
		p.Close()
	}
	for _, l := range lanes {
		err = errors.Join(err, l.close())
	}
	for _, p := range pairs {
		err = errors.Join(err, p.pages.Close(), s.device.drop(p.process))
	}
	if team != nil {
		err = errors.Join(err, team.close())
	}
	return err
}
