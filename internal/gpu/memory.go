package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// Alloc returns count elements of new memory, zeroed in the order of s.
func (s *Stream) Alloc(count int, t elem.Type) (buffer.View, error) {
	switch err := s.Usable(); {
	case err != nil:
		return buffer.View{}, err
	case count < 0 || count > 1<<60/t.Size():
		return buffer.View{}, fmt.Errorf("cannot allocate %d elements", count)
	case count == 0:
		return s.View(0, 0, t), nil
	}
	r, err := s.device.Alloc(count * t.Size())
	if err != nil {
		return buffer.View{}, err
	}
	if err := s.device.Driver.Zero(s.Handle, r.Addr, r.Bytes); err != nil {
		return buffer.View{}, errors.Join(err, s.device.Driver.Free(r.Addr))
	}
	s.device.allocated.Store(r.In.ID, true)
	return s.View(r.Addr, count, t), nil
}

// Free releases all of an allocation, after the work on s, whose failure it returns. While another stream waits for a
// peer, the release is put off.
func (s *Stream) Free(v buffer.View) error {
	r, err := s.device.Find(v.Addr(), v.Size())
	if err != nil || r.Bytes == 0 {
		return err
	}
	if _, ok := s.device.allocated.Load(r.In.ID); !ok {
		return errors.New("the memory did not come from Alloc; leave it to the library that allocated it")
	} else if r.Addr != r.In.Base {
		return fmt.Errorf("the buffer starts %d bytes into its allocation; pass what Alloc returned", r.Addr-r.In.Base)
	}
	if s.device.windows.isOpen(r.In.ID) {
		return errors.New("the buffer holds the window of open channels, which peers may write to; close those first")
	}
	if err = s.Usable(); err == stream.ErrCapturing {
		return err
	} else if err == stream.ErrClosed {
		err = nil
	} else {
		err = s.Drain()
	}
	s.device.allocated.Delete(r.In.ID)
	return cmp.Or(err, s.device.free(r.In))
}

// Copy copies between views of one size, in the order of s. If either is host memory, it waits as Sync does.
func (s *Stream) Copy(ctx context.Context, dst, src buffer.View) error {
	if s.Closed() {
		return stream.ErrClosed
	}
	for _, v := range []buffer.View{dst, src} {
		if v.Device() == nil {
			if err := s.Sync(ctx); err != nil {
				return err
			}
		} else if _, err := s.find(v); err != nil {
			return err
		}
	}
	switch drv := s.device.Driver; {
	case src.Size() == 0:
		return nil
	case src.Device() == nil:
		return drv.Upload(s.Handle, dst.Addr(), src.Bytes())
	case dst.Device() == nil:
		return drv.Download(s.Handle, dst.Bytes(), src.Addr())
	case dst.Device() != src.Device():
		return errors.New("dst and src are on different streams, so nothing would order the copy with src's work; " +
			"Sync src's stream, and Wrap src on dst's")
	case dst.Addr() == src.Addr():
		return nil
	case dst.Overlaps(src): // the driver leaves the result undefined
		return errors.New("dst and src overlap")
	default:
		return drv.Copy(s.Handle, dst.Addr(), src.Addr(), src.Size())
	}
}

// Region checks a buffer of a call that is queued on s.
func (s *Stream) Region(name string, v buffer.View) (mem.Region, error) {
	if v.Len() > 0 && v.Device() != buffer.Device(s) {
		return mem.Region{}, fmt.Errorf("%s is not on %v; all buffers of a call must be on one stream", name, s)
	}
	r, err := s.find(v)
	if err != nil {
		return r, fmt.Errorf("%s: %w", name, err)
	}
	return r, nil
}

// find looks a buffer up. The driver knows of what a graph allocates only from its launch on, so in a capture any
// address may be such memory, which peers cannot map.
func (s *Stream) find(v buffer.View) (mem.Region, error) {
	r, err := s.device.Find(v.Addr(), v.Size())
	if errors.Is(err, mem.ErrUnknown) && s.Usable() == stream.ErrCapturing {
		return mem.Region{Addr: v.Addr(), Bytes: v.Size()}, nil
	}
	return r, err
}

// Borrow returns memory with the length and type of v, for the work on s up to the end of a call on c. Release
// must follow that call.
func (s *Stream) Borrow(c *comm.Comm, v buffer.View) (_ buffer.View, release func(), err error) {
	ss, capture, err := s.prepare(c)
	if err != nil {
		return buffer.View{}, nil, err
	}
	addr, release, err := ss.Borrow(s.Stream, capture, v.Size())
	return s.View(addr, v.Len(), v.Type()), release, err
}
