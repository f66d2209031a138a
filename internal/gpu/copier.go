package gpu

import (
	"errors"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A copier is a stream for copies beside running kernels. It is urgent, because some copies are kernels too.
type copier struct {
	driver  driver.Driver
	stream  driver.Stream
	pending bool
	syncs   atomic.Uint64 // rises at the start and at the end of each wait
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
	c.syncs.Add(1)
	defer c.syncs.Add(1)
	return c.driver.Sync(c.stream)
}

func (c *copier) close() error { return errors.Join(c.sync(), c.driver.CloseStream(c.stream)) }
