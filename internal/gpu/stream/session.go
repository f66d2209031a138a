package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Session has the streams of one rank of one communicator. It holds them after a failure, and watches them.
type Session struct {
	Comm          *comm.Comm
	Device        *Device
	AbortFlag     kernels.AbortFlag
	Hold          mem.Flag
	SharesProcess bool        // this process has other ranks of the communicator; see State.Wait
	SharesGPU     atomic.Bool // with a rank of another process

	peers     Peers
	holdName  mem.PagesName
	maxBlocks int // as the user has set it
	queues    int // of the hardware

	// Only collectives, which come one at a time, touch these.
	last         mark
	lastCaptured capturedCall
	lastLaunched driver.Mark // see FollowLaunches

	replaying atomic.Bool // serveReplays has been started
	faulted   atomic.Bool // no stream will pass anything
	watch     watch

	mu           sync.Mutex
	states       []*State
	failureFlags []FailureFlags // its own, and those of the peers
	listeners    int
	overdue      mark
	replays      uint64 // how often the watchdog has found that a graph had moved
	err          error  // why waits were released

	quit    chan struct{}
	running sync.WaitGroup
}

// Peers is the other ranks, as far as a session's streams wait for them without the host's help.
type Peers interface {
	// Late returns those that have yet to make a call which this rank has made, and whether it would know of all.
	Late() (ranks []int, all bool)
	// Spread passes the communicator's failure on.
	Spread(cause error)
	// Cancelled reports whether a peer has given up, which the communicator may not know yet.
	Cancelled() bool
	// Release ends the waits before kernels and copies. With all set, it also ends those for the kernels of peers.
	Release(all bool)
}

// Start makes s the session of c.
func (s *Session) Start(c *comm.Comm, d *Device, peers Peers) error {
	s.Comm, s.Device, s.peers, s.queues, s.maxBlocks, s.quit = c, d, peers, hardwareQueues(), c.Config().GPUBlocks, make(chan struct{})
	if err := s.makeFailureFlags(); err != nil {
		return err
	}
	me := c.Member(c.Rank())
	for rank := range c.Size() {
		m := c.Member(rank)
		s.SharesProcess = s.SharesProcess || rank != c.Rank() && m.Pid == me.Pid && m.Host == me.Host && d.Server == nil
	}
	s.watch.stop = c.Watch(s.tick)
	s.running.Go(s.releaseOnFailure)
	d.setOpen(s, true)
	return nil
}

// Go runs fn, which must end once quit is closed or the communicator has failed. Stop waits for it.
func (s *Session) Go(fn func(quit <-chan struct{})) { s.running.Go(func() { fn(s.quit) }) }

// OwnsGPU reports whether no rank of another process is known to use the device.
func (d *Device) OwnsGPU() bool {
	return !slices.ContainsFunc(d.openSessions(), func(s *Session) bool { return s.SharesGPU.Load() })
}

// blocks returns the most that a kernel may have, or zero for no bound. One that waits for peers, or for the links to
// their GPUs, leaves most multiprocessors to the program's own; NCCL's take as many.
func (s *Session) blocks(withPeers bool) int {
	if s.maxBlocks == 0 && withPeers {
		return 32
	}
	return s.maxBlocks
}

// NoteSharing notes it if another process uses this GPU.
func (s *Session) NoteSharing(c *Identity) {
	if own := &s.Device.Identity; c.GPU == own.GPU && c.Process != own.Process && s.Device.Server == nil {
		s.SharesGPU.Store(true)
	}
}

// Await polls until done, unless the communicator fails or ctx ends first.
func (s *Session) Await(ctx context.Context, done func() bool) error {
	for wait := (mem.Poller{}); !done(); {
		if wait.Pause() == 0 {
			continue
		}
		if IsClosed(s.Comm.Failed()) {
			return s.Cause()
		} else if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// Cause returns why the communicator failed, without the prefix that callers add.
func (s *Session) Cause() error { return errors.Unwrap(s.Comm.Err()) }

// Abort fails the communicator, and returns the first cause of its failure.
func (s *Session) Abort(err error) error {
	s.Comm.Fail(err)
	return cmp.Or(s.Cause(), err)
}

// ErrAbandoned is found by errors.Is in what Close returns if it is the first to tell of calls that have failed.
var ErrAbandoned = errors.New("GPU calls were abandoned")

type abandoned struct{ error }

func (a abandoned) Unwrap() []error { return []error{a.error, ErrAbandoned} }

// Stop waits for the calls that are queued, and ends the session's goroutines. It returns a failure of those calls,
// unless the program has known of it before.
func (s *Session) Stop(known bool) (err error) {
	if s.busy() {
		s.Listen(1)
		for wait := (mem.Poller{}); s.busy(); {
			wait.Pause()
		}
		s.Listen(-1)
		if cause := s.Failure(); cause != nil && !known {
			err = fmt.Errorf("GPU calls that were queued have no result: %w", abandoned{cause})
		}
	}
	_ = s.Failure() // keeps it for a later Sync
	s.watch.stop()
	close(s.quit)
	s.running.Wait()
	s.Device.setOpen(s, false)
	return err
}

// Free follows Stop. It frees the memory that streams use, and then calls rest; later, if a graph may still use it.
func (s *Session) Free(rest func() error) error {
	if s.dropGraphs(); s.hasGraphs() {
		go func() {
			s.outlastGraphs()
			_ = s.Free(rest) // nobody is left to tell
		}()
		return nil
	}
	s.mu.Lock()
	states, failureFlags := s.states, s.failureFlags
	s.states, s.failureFlags, s.Hold, s.overdue = nil, nil, mem.Flag{}, mark{}
	s.mu.Unlock()
	var err error
	if s.lastLaunched != nil {
		err = s.lastLaunched.Close()
	}
	for _, st := range states {
		err = errors.Join(err, st.close())
	}
	for _, g := range failureFlags {
		err = errors.Join(err, g.hold.Close())
	}
	return errors.Join(err, rest())
}

// IsClosed reports whether c is.
func IsClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
