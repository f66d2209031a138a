package channels

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/progress"
)

// A copier is a stream for copies beside running kernels. It is urgent, because some copies are kernels too.
type copier struct {
	driver  driver.Driver
	stream  driver.Stream
	pending bool
	seen    uint64        // calls, at the latest tick
	still   int           // ticks since then
	calls   atomic.Uint64 // rises at the start and at the end of each call of the driver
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
	c.calls.Add(1)
	defer c.calls.Add(1)
	return c.driver.Copy(c.stream, dst, src, bytes)
}

func (c *copier) sync() error {
	if !c.pending {
		return nil
	}
	c.pending = false
	c.calls.Add(1)
	defer c.calls.Add(1)
	return c.driver.Sync(c.stream)
}

func (c *copier) close() error { return errors.Join(c.sync(), c.driver.CloseStream(c.stream)) }

// stuck reports whether the copier has been in one call for so many ticks, of which it must be told each.
func (c *copier) stuck(ticks int) bool {
	if calls := c.calls.Load(); calls != c.seen || calls%2 == 0 {
		c.seen, c.still = calls, 0
	}
	c.still++
	return c.still > ticks
}

// longestCopy is more than any put takes: the largest window crosses PCIe 4 in less.
const longestCopy = 3 * time.Second

// watchCopies fails the channels if a copy does not run, which ends the waits that keep it from running.
func (ch *Channels) watchCopies() {
	timeout := ch.net.Config().Timeout
	limit := max(timeout, longestCopy)
	ticks := int(limit / progress.Tick)
	if timeout > 0 && ch.session.Cause() == nil && (ch.copies.stuck(ticks) || ch.relays != nil && ch.relays.arrivals.stuck(ticks)) {
		ch.session.Deadlock(fmt.Errorf("the GPU has not run a put of rank %d's channels for %v; "+
			"if many streams wait, raise CUDA_DEVICE_MAX_CONNECTIONS, and let no other library free GPU memory while a kernel waits", ch.net.Rank(), limit))
	}
}
