package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// Alloc returns count elements of new memory, zeroed in the order of s.
func (s *Stream) Alloc(count int, t elem.Type) (buffer.View, error) {
	switch err := s.usable(); {
	case err != nil:
		return buffer.View{}, err
	case count < 0 || count > 1<<60/t.Size():
		return buffer.View{}, fmt.Errorf("cannot allocate %d elements", count)
	case count == 0:
		return s.View(0, 0, t), nil
	}
	r, err := s.device.alloc(count * t.Size())
	if err != nil {
		return buffer.View{}, err
	}
	if err := s.device.driver.Zero(s.handle, r.Addr, r.Bytes); err != nil {
		return buffer.View{}, errors.Join(err, s.device.driver.Free(r.Addr))
	}
	s.device.allocated.Store(r.In.ID, true)
	return s.View(r.Addr, count, t), nil
}

// Free releases all of an allocation, after the work on s, whose failure it returns. While another stream waits for a
// peer, the release is put off.
func (s *Stream) Free(v buffer.View) error {
	r, err := s.device.find(v.Addr(), v.Size())
	if err != nil || r.Bytes == 0 {
		return err
	}
	if _, ok := s.device.allocated.Load(r.In.ID); !ok {
		return errors.New("the memory did not come from Alloc; leave it to the library that allocated it")
	} else if r.Addr != r.In.Base {
		return fmt.Errorf("the buffer starts %d bytes into its allocation; pass what Alloc returned", r.Addr-r.In.Base)
	}
	for _, id := range s.device.windows.Range {
		if id == r.In.ID {
			return errors.New("the buffer holds the window of open channels, which peers may write to; close those first")
		}
	}
	if err = s.usable(); err == errCapturing {
		return err
	} else if err == errStreamClosed {
		err = nil
	} else {
		err = s.drain()
	}
	s.device.allocated.Delete(r.In.ID)
	if _, ok := s.device.abandoned.Load(r.In.ID); ok {
		return err
	}
	defer s.device.exports.NoteFree()
	return cmp.Or(err, s.device.driver.Free(r.Addr))
}

// Copy copies between views of one size, in the order of s. If either is host memory, it waits as Sync does.
func (s *Stream) Copy(ctx context.Context, dst, src buffer.View) error {
	if s.closed.Load() {
		return errStreamClosed
	}
	for _, v := range []buffer.View{dst, src} {
		if v.Device() == nil {
			if err := s.Sync(ctx); err != nil {
				return err
			}
		} else if _, err := s.device.find(v.Addr(), v.Size()); err != nil {
			return err
		}
	}
	switch drv := s.device.driver; {
	case src.Size() == 0:
		return nil
	case src.Device() == nil:
		return drv.Upload(s.handle, dst.Addr(), src.Bytes())
	case dst.Device() == nil:
		return drv.Download(s.handle, dst.Bytes(), src.Addr())
	case dst.Device() != src.Device():
		return errors.New("dst and src are on different streams, so nothing would order the copy with src's work; " +
			"Sync src's stream, and Wrap src on dst's")
	case dst.Addr() == src.Addr():
		return nil
	case dst.Overlaps(src): // the driver leaves the result undefined
		return errors.New("dst and src overlap")
	default:
		return drv.Copy(s.handle, dst.Addr(), src.Addr(), src.Size())
	}
}

func (d *Device) alloc(bytes int) (mem.Region, error) {
	p, err := d.driver.Alloc(bytes)
	if err != nil {
		return mem.Region{}, fmt.Errorf("allocating %d bytes on %v: %w", bytes, d, err)
	}
	return d.find(p, bytes)
}

// allocFrom returns new memory that holds content for every stream.
func (d *Device) allocFrom(content []byte) (mem.Region, error) {
	r, err := d.alloc(len(content))
	if err != nil {
		return r, err
	}
	if err := d.driver.Upload(d.setup, r.Addr, content); err != nil {
		return mem.Region{}, errors.Join(err, d.driver.Free(r.Addr))
	}
	return r, nil
}

func (d *Device) find(addr driver.Ptr, bytes int) (mem.Region, error) {
	return mem.Find(d.driver, addr, bytes)
}
