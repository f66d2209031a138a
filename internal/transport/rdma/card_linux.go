package rdma

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A card is a device, and what its links share.
//
//   - A segment of Alloc memory is registered once, whole, and with no access for peers. The region is
//     filed under the segment's id, never an address, and goes once the segment is freed or renewed and no transfer uses it.
//   - Other memory is registered for one transfer, so nothing is left when its address is used again.
//   - Peers get at either through a window that is bound to just the bytes in use. Without windows, those bytes
//     have a region of their own, which is kept for the next time if they are Alloc memory.
type card struct {
	*verbs.Device
	maxWindow int

	mu       sync.Mutex // links and Drop come from any goroutine
	segments map[uint64]*cachedRegion
	kept     map[uint64]*keptRegions
	windows  []*verbs.Window // bound to nothing

	// A connection to itself, on which windows are bound. No peer can delay it, so a key is valid, or
	// revoked, a moment after asking.
	binder   *verbs.QP
	binderCQ *verbs.CQ
	bindErr  error // why there are no windows
}

type cachedRegion struct {
	*verbs.Region
	segment *shared.Segment
	users   atomic.Int32 // its registrations, and the card until the segment is dropped
}

func (r *cachedRegion) release() error {
	if r.users.Add(-1) > 0 {
		return nil
	}
	return r.Close()
}

var errNoWindows = errors.New("the device has no memory windows")

func newCard(d *verbs.Device) *card {
	c := &card{Device: d, maxWindow: verbs.MaxWindow, segments: map[uint64]*cachedRegion{}, kept: map[uint64]*keptRegions{}}
	if !d.Windows {
		c.bindErr = errNoWindows
	}
	return c
}

// mostCells returns the longest ring whose requests fit the device's queues.
func (c *card) mostCells() int {
	return min(c.MaxQueue-spareRequests, (c.MaxCQ-2*maxReads)/2-spareRequests)
}

// A registration is registered memory for one transfer.
type registration struct {
	*verbs.Region
	cached *cachedRegion // nil if the region is its own
}

func (l registration) end() {
	if l.cached != nil {
		_ = l.cached.release()
	} else {
		_ = l.Close() // fails only while a window is bound to it
	}
}

var errForkUnsafe = errors.New("this kernel or libibverbs cannot keep ordinary memory right across fork while it is " +
	"registered; use Alloc, or Linux 5.12 with rdma-core 35")

// acquire registers p, or finds it registered.
func (c *card) acquire(p []byte, access verbs.Access) (registration, error) {
	switch s := shared.Find(p); {
	case s == nil && !verbs.ForkSafe():
		return registration{}, errForkUnsafe
	case s != nil && access&verbs.RemoteRead == 0:
		if r, err := c.segment(s); err == nil { // if the whole is over the limit, a part may still fit
			return registration{r.Region, r}, nil
		}
	}
	r, err := c.Register(p, access)
	if err != nil && c.clearKept() { // they count against the limit
		r, err = c.Register(p, access)
	}
	return registration{Region: r}, explain(err)
}

// segment returns the region of s, which the caller must release.
func (c *card) segment(s *shared.Segment) (*cachedRegion, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cached, ok := c.segments[s.ID()]; ok {
		cached.users.Add(1)
		return cached, nil
	}
	access := verbs.LocalWrite
	if c.Windows {
		access |= verbs.BindWindows
	}
	r, err := c.Register(s.File().Mem, access)
	if err != nil {
		return nil, err
	}
	cached := &cachedRegion{Region: r, segment: s}
	cached.users.Store(2)
	c.segments[s.ID()] = cached
	s.Watch(c)
	return cached, nil
}

// Drop implements shared.Watcher.
func (c *card) Drop(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cached := c.segments[id]; cached != nil {
		_ = cached.release()
		delete(c.segments, id)
	}
	if kept := c.kept[id]; kept != nil {
		_ = kept.clear()
		delete(c.kept, id)
	}
}

// explain adds the remedy to an error that comes of too low a limit on pinned memory.
func explain(err error) error {
	var limit unix.Rlimit
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) ||
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("the memlock limit of %d KiB is too low (%w); raise it with ulimit -l unlimited", limit.Cur>>10, err)
}

func (c *card) close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := errors.Join(c.binder.Close(), c.binderCQ.Close())
	for _, w := range c.windows {
		err = errors.Join(err, w.Close())
	}
	for _, cached := range c.segments {
		cached.segment.Unwatch(c)
		err = errors.Join(err, cached.release())
	}
	for _, kept := range c.kept {
		kept.segment.Unwatch(c)
		err = errors.Join(err, kept.clear())
	}
	c.windows, c.segments, c.kept = nil, nil, nil
	return errors.Join(err, c.Close())
}
