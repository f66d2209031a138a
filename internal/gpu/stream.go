package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A Stream orders work on a GPU. It is the device of the buffers that it carries.
type Stream struct {
	device  *Device
	handle  driver.Stream
	foreign bool
	closed  atomic.Bool

	mu       sync.Mutex
	unsynced []releaser // those that have queued work since the last Sync began
}

// A releaser makes a stream wait for something outside the GPU, and ends those waits if it fails.
type releaser interface {
	failure() error
	fail(cause error)
	listen(callers int) error
}

// NewStream makes a stream, which does not wait for the default stream.
func (d *Device) NewStream() (*Stream, error) {
	handle, err := d.driver.NewStream(false)
	if err != nil {
		return nil, err
	}
	return &Stream{device: d, handle: handle}, nil
}

// Wrap returns the Stream for a CUstream of the device's primary context, which stays its caller's. Zero is the
// default stream. It returns the same Stream until that is closed, and allocates only the first time.
func (d *Device) Wrap(handle uintptr) *Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.wrapped[driver.Stream(handle)]
	if s == nil || s.closed.Load() {
		s = &Stream{device: d, handle: driver.Stream(handle), foreign: true}
		d.wrapped[s.handle] = s
	}
	return s
}

// Device returns the stream's GPU.
func (s *Stream) Device() *Device { return s.device }

// Handle returns the CUstream.
func (s *Stream) Handle() driver.Stream { return s.handle }

func (s *Stream) String() string { return fmt.Sprintf("stream %#x of %v", s.handle, s.device) }

// View returns count elements at an address on the GPU, ordered on s.
func (s *Stream) View(addr uintptr, count int, t elem.Type) buffer.View {
	return buffer.OnDevice(s, addr, count, t)
}

var (
	errStreamClosed = errors.New("the stream is closed")
	errCapturing    = errors.New("the stream is being captured into a CUDA graph, which cannot replay this call; " +
		"make it outside the capture")
)

// Params returns the layout of a kernel's parameters, or nil if the driver cannot tell, as none before 550 can.
func (d *Device) Params(f driver.Function) []driver.Param {
	drv, ok := d.driver.(mem.Deferring).Driver.(interface {
		Params(driver.Function) ([]driver.Param, error)
	})
	if !ok {
		return nil
	}
	params, _ := drv.Params(f) // a fault shows in the launch
	return params
}

// Launch queues a kernel. The proxies that it pushes triggers to are awake while it runs, and the stream goes on
// only once they have handled those.
func (s *Stream) Launch(f driver.Function, grid driver.Grid, params []byte, proxies ...*Proxy) error {
	slices.SortFunc(proxies, func(a, b *Proxy) int { return cmp.Compare(a.queue.addr, b.queue.addr) }) // the order of their locks
	switch {
	case s.closed.Load():
		return errStreamClosed
	case len(proxies) == 0:
		return s.device.driver.Launch(s.handle, f, grid, params)
	case proxies[0].device != s.device:
		return fmt.Errorf("the queue is on %v, but the stream is on %v", proxies[0].device, s.device)
	}
	if err := s.usable(); err != nil {
		return err
	}
	s.note(proxies[0])
	return proxies[0].serve(s.handle, func() error { return s.Launch(f, grid, params, proxies[1:]...) })
}

// usable refuses a stream that is closed, or being captured.
func (s *Stream) usable() error {
	if s.closed.Load() {
		return errStreamClosed
	}
	capturing, err := s.device.driver.Capturing(s.handle)
	if capturing {
		return errCapturing
	}
	return err
}

func (s *Stream) note(r releaser) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.unsynced, r) {
		s.unsynced = append(s.unsynced, r)
	}
}

// Sync waits for the work on s, and returns the failure of any communicator or queue that has had work on it since
// the last Sync, or may have by a graph. If ctx ends first, it fails those, which ends their waits.
func (s *Stream) Sync(ctx context.Context) error {
	if err := s.usable(); err == errStreamClosed || err == errCapturing { // to wait during a capture would spoil it
		return err
	}
	s.mu.Lock()
	pending := s.unsynced
	s.unsynced = nil
	s.mu.Unlock()
	for _, ss := range s.device.openSessions() {
		if ss.hasGraphs() && !slices.Contains(pending, releaser(ss)) {
			pending = append(pending, ss)
		}
	}
	return s.wait(ctx, pending)
}

// drain waits for the work on s. Of failures it returns only those that the program must know before that can end.
func (s *Stream) drain() error {
	var holding []releaser
	s.mu.Lock()
	for _, ss := range s.device.openSessions() {
		if (slices.Contains(s.unsynced, releaser(ss)) || ss.hasGraphs()) && ss.busy() && !ss.known() {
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
				r.fail(context.Cause(ctx))
			}
		})()
	}
	for _, r := range pending {
		r.listen(1)
	}
	err := s.device.driver.Sync(s.handle)
	mem.CatchUp()
	for _, r := range pending {
		err = cmp.Or(err, r.listen(-1), r.failure())
	}
	return err
}

// Close waits for the work on s, as Sync does, and destroys the stream unless it is wrapped.
func (s *Stream) Close() error {
	err := s.Sync(context.Background())
	if s.closed.Swap(true) || s.foreign {
		return err
	}
	return errors.Join(err, s.device.driver.CloseStream(s.handle))
}
