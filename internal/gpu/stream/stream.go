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
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Stream orders work on a GPU.
type Stream struct {
	Device  *Device
	Handle  driver.Stream
	foreign bool
	closed  atomic.Bool

	mu       sync.Mutex
	unsynced []releaser // those that have queued work since the last Sync began
}

// A releaser makes a stream wait for something outside the GPU, and ends those waits if it fails.
type releaser interface {
	Failure() error
	Fail(cause error)
	Listen(callers int) error
}

// New returns the Stream for a CUstream, which stays its owner's if it is foreign.
func New(d *Device, handle driver.Stream, foreign bool) *Stream {
	return &Stream{Device: d, Handle: handle, foreign: foreign}
}

// Closed reports whether Close has been called.
func (s *Stream) Closed() bool { return s.closed.Load() }

func (s *Stream) String() string { return fmt.Sprintf("stream %#x of %v", s.Handle, s.Device) }

var (
	ErrClosed    = errors.New("the stream is closed")
	ErrCapturing = errors.New("the stream is being captured into a CUDA graph, which cannot replay this call; " +
		"make it outside the capture")
)

// Usable refuses a stream that is closed, or being captured.
func (s *Stream) Usable() error {
	if s.closed.Load() {
		return ErrClosed
	}
	capturing, err := s.Device.Driver.Capturing(s.Handle)
	if capturing {
		return ErrCapturing
	}
	return err
}

// Note has the next Sync report the failure of r.
func (s *Stream) Note(r releaser) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.unsynced, r) {
		s.unsynced = append(slices.DeleteFunc(s.unsynced, endedWell), r) // no Sync may ever come
	}
}

func endedWell(r releaser) bool {
	s, ok := r.(*Session)
	return ok && IsClosed(s.quit) && s.Listen(0) == nil
}

// Sync waits for the work on s, and returns the failure of any communicator or queue that has had work on it since
// the last Sync, or may have by a graph. If ctx ends first, it fails those, which ends their waits.
func (s *Stream) Sync(ctx context.Context) error {
	if err := s.Usable(); err == ErrClosed || err == ErrCapturing { // to wait during a capture would spoil it
		return err
	}
	s.mu.Lock()
	pending := s.unsynced
	s.unsynced = nil
	s.mu.Unlock()
	for _, ss := range s.Device.openSessions() {
		if ss.hasGraphs() && !slices.Contains(pending, releaser(ss)) {
			pending = append(pending, ss)
		}
	}
	return s.wait(ctx, pending)
}

// Drain waits for the work on s. Of failures it returns only those that the program must know before that can end.
func (s *Stream) Drain() error {
	var holding []releaser
	s.mu.Lock()
	for _, ss := range s.Device.openSessions() {
		if (slices.Contains(s.unsynced, releaser(ss)) || ss.hasGraphs()) && ss.busy() && !ss.Known() {
			holding = append(holding, ss)
		}
	}
	s.mu.Unlock()
	return s.wait(context.Background(), holding)
}

func (s *Stream) wait(ctx context.Context, pending []releaser) error {
	if ctx.Done() != nil && len(pending) > 0 {
		defer context.AfterFunc(ctx, func() {
			for _, r := range pending {
				r.Fail(context.Cause(ctx))
			}
		})()
	}
	for _, r := range pending {
		r.Listen(1)
	}
	err := s.Device.Driver.Sync(s.Handle)
	mem.CatchUp(true)
	for _, r := range pending {
		err = cmp.Or(err, r.Listen(-1), r.Failure())
	}
	return err
}

// Close waits for the work on s, as Sync does, and destroys the stream unless it is wrapped.
func (s *Stream) Close() error {
	err := s.Sync(context.Background())
	if s.closed.Swap(true) || s.foreign {
		return err
	}
	return errors.Join(err, s.Device.Driver.CloseStream(s.Handle))
}

// Refuse returns why a call was not queued. If the GPU itself has failed then so does c, whose other ranks would wait
// for the call.
func (s *Stream) Refuse(c *comm.Comm, err error) error {
	if err == ErrCapturing { // a question to the driver would spoil the capture
		return err
	}
	if fault := s.Device.Driver.Err(); fault != nil {
		c.Fail(fault)
	}
	return err
}
