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
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/plan"
)

// A session is the GPU's side of one rank of one communicator. It is made by the first call, and ends with Close.
type session struct {
	comm          *comm.Comm
	device        *Device
	abortFlag     kernels.AbortFlag
	hold          mem.Flag
	holdName      mem.PagesName
	sharesProcess bool // this process has other ranks of comm; see streamState.wait
	maxBlocks     int  // as the user has set it
	queues        int  // of the hardware

	// Other contexts of comm. Callers' goroutines use control, and streams' proxies the others.
	control  *comm.Comm // identities
	data     *comm.Comm // pieces of collectives, and the messages that stand for uneven ones
	messages *comm.Comm // pieces of the program's messages, under its tags

	// Only collectives, which come one at a time, touch these.
	last         mark
	lastCaptured capturedCall
	captures     uint64

	checking   atomic.Bool  // a goroutine is asking the driver for faults
	reclaiming atomic.Bool  // a goroutine is giving memory back
	replaying  atomic.Bool  // serveReplays has been started
	faulted    atomic.Bool  // no stream will pass anything
	sharesGPU  atomic.Bool  // with a rank of another process
	limit      atomic.Int64 // a time.Duration; see Stream.Limit
	agreeing   atomic.Int32 // proxies that wait for all ranks
	replayTurn sync.Mutex

	mu           sync.Mutex
	team         *team
	streamStates []*streamState
	pairings     map[int]*pairing
	pairs        []*pair
	serverGroups []*serverGroup     // of the team and the pairs, on a server
	flows        map[sequence]*flow // the latest of each, until it ends
	channels     []*Channels
	failureFlags []failureFlags // its own, the team's and the pairs'
	listeners    int
	overdue      mark
	replays      uint64 // how often the watcher has found that a graph had moved
	err          error  // why waits were released

	capturedMessages map[route]uint64

	quit    chan struct{}
	running sync.WaitGroup
}

// prepare returns c's session, and the capture that s is in.
func (s *Stream) prepare(c *comm.Comm) (*session, driver.Capture, error) {
	ss, err := s.sessionOf(c)
	if err != nil {
		return nil, driver.Capture{}, err
	}
	capture, err := s.capture()
	if err != nil {
		return nil, capture, s.refuse(c, err)
	}
	return ss, capture, nil
}

// sessionOf returns c's session, which must be on s's GPU.
func (s *Stream) sessionOf(c *comm.Comm) (*session, error) {
	if s.closed.Load() {
		return nil, errStreamClosed
	}
	attached, err := c.Attachment(func() (io.Closer, error) { return newSession(c, s.device) })
	if err != nil {
		return nil, s.refuse(c, err)
	}
	ss := attached.(*session)
	if ss.device != s.device {
		return nil, fmt.Errorf("the buffer is on %v, but this rank has used %v; a rank keeps to one GPU", s.device, ss.device)
	}
	return ss, nil
}

func newSession(c *comm.Comm, d *Device) (*session, error) {
	s := &session{
		comm: c, device: d, queues: hardwareQueues(), maxBlocks: c.Config().GPUBlocks, quit: make(chan struct{}),
		pairings: map[int]*pairing{}, flows: map[sequence]*flow{}, capturedMessages: map[route]uint64{},
	}
	if err := s.makeFailureFlags(); err != nil {
		return nil, err
	}
	s.control = c.NextContext()
	s.data = s.control.NextContext()
	s.messages = s.data.NextContext()
	me := c.Member(c.Rank())
	for rank := range c.Size() {
		m := c.Member(rank)
		s.sharesProcess = s.sharesProcess || rank != c.Rank() && m.Pid == me.Pid && m.Host == me.Host && d.server == nil
	}
	s.running.Go(s.watch)
	s.running.Go(s.releaseOnFailure)
	s.running.Go(s.servePairRequests)
	d.setOpen(s, true)
	return s, nil
}

// replayed returns the context in which graphs do what ordinary calls do in net. The host cannot tell in which order
// the two kinds run.
func (s *session) replayed(net *comm.Comm) *comm.Comm {
	switch net {
	case s.data:
		return s.messages.NextContext()
	case s.messages:
		return s.messages.NextContext().NextContext()
	}
	return net.NextContext()
}

// blocks returns the most that a kernel may have, or zero for no bound. One that waits for peers, or for the links to
// their GPUs, leaves most multiprocessors to the program's own; NCCL's take as many.
func (s *session) blocks(withPeers bool) int {
	if s.maxBlocks == 0 && withPeers {
		return 32
	}
	return s.maxBlocks
}

func (s *session) noteSharing(c *identity) {
	if own := &s.device.identity; c.gpu == own.gpu && c.process != own.process && s.device.server == nil {
		s.sharesGPU.Store(true)
	}
}

// region checks a buffer of a call that is queued on s.
func (s *Stream) region(name string, v buffer.View) (mem.Region, error) {
	if v.Len() > 0 && v.Device() != buffer.Device(s) {
		return mem.Region{}, fmt.Errorf("%s is not on %v; all buffers of a call must be on one stream", name, s)
	}
	r, err := s.device.find(v.Addr(), v.Size())
	if err != nil {
		return r, fmt.Errorf("%s: %w", name, err)
	}
	return r, nil
}

func (s *session) peerInfo(controlBlock *mem.Pages) peerInfo {
	return peerInfo{s.device.identity, controlBlock.Name, s.abortFlag.Key, s.holdName}
}

// near reports whether a rank may share GPU memory with this one: both are on one host, or both use servers.
func (s *session) near(rank int) bool {
	me, other := s.comm.Member(s.comm.Rank()), s.comm.Member(rank)
	return me.RemoteGPU == other.RemoteGPU && (me.RemoteGPU || me.Node == other.Node)
}

// await polls until done, unless the communicator fails or ctx ends first.
func (s *session) await(ctx context.Context, done func() bool) error {
	for wait := (mem.Poller{}); !done(); {
		if wait.Pause() == 0 {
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
	request := plan.Request{Operation: plan.AllGather, Type: elem.Uint8, Count: mem.SizeOf[T]()}
	return all, c.Collective(ctx, &comm.Call{Request: request, Dst: mem.Raw(all), Src: mem.Raw([]T{mine})})
}

// swap trades a value that holds no Go pointer with one peer.
func swap[T any](ctx context.Context, c *comm.Comm, peer int, mine T) (T, error) {
	theirs := make([]T, 1)
	err := c.Exchange(ctx, []comm.Message{{Buf: mem.Raw(theirs), Peer: peer}}, []comm.Message{{Buf: mem.Raw([]T{mine}), Peer: peer}})
	return theirs[0], err
}

// Close waits for the calls that are queued, and frees all that the session holds.
func (s *session) Close() (err error) {
	known := s.known()
	s.mu.Lock()
	channels := slices.Clone(s.channels)
	s.mu.Unlock()
	for _, c := range channels {
		if closeErr := c.Close(); s.cause() == nil { // the engine reports a failure
			err = errors.Join(err, closeErr)
		}
	}
	if s.busy() {
		s.listen(1)
		for wait := (mem.Poller{}); s.busy(); {
			wait.Pause()
		}
		s.listen(-1)
		if cause := s.failure(); cause != nil && !known {
			err = errors.Join(err, fmt.Errorf("GPU calls that were queued have no result: %w", abandoned{cause}))
		}
	}
	_ = s.failure() // keeps it for a later Sync
	close(s.quit)
	s.running.Wait()
	s.device.setOpen(s, false)

	s.mu.Lock()
	team, serverGroups := s.team, s.serverGroups
	s.serverGroups = nil
	s.mu.Unlock()
	for _, p := range serverGroups {
		p.Close()
	}
	if team != nil {
		team.closeRail()
	}
	if s.dropGraphs(); s.hasGraphs() {
		go s.outlastGraphs()
		return err
	}
	return errors.Join(err, s.free())
}

// ErrAbandoned is found by errors.Is in what Close returns if it is the first to tell of calls that have failed.
var ErrAbandoned = errors.New("GPU calls were abandoned")

type abandoned struct{ error }

func (a abandoned) Unwrap() []error { return []error{a.error, ErrAbandoned} }

// free frees the memory that streams use.
func (s *session) free() (err error) {
	s.mu.Lock()
	streamStates, pairs, team, failureFlags := s.streamStates, s.pairs, s.team, s.failureFlags
	s.streamStates, s.pairs, s.team, s.failureFlags, s.hold, s.overdue = nil, nil, nil, nil, mem.Flag{}, mark{}
	s.mu.Unlock()
	for _, st := range streamStates {
		err = errors.Join(err, st.close())
	}
	for _, g := range failureFlags {
		err = errors.Join(err, g.hold.Close())
	}
	for _, p := range pairs {
		err = errors.Join(err, p.pages.Close(), s.device.imports.Drop(p.process))
	}
	if team != nil {
		err = errors.Join(err, team.close())
	}
	return err
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
