//go:build linux

package cudart

import (
	"math/bits"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// An area is rows of bytes, each pitch bytes after the last.
type area struct{ addr, pitch, width, rows uintptr }

// An end is an area that has been looked up.
type end struct {
	area
	device *device // nil for the host; mirrored memory counts as the device's
	pinned *pinned
}

func (e end) row(i uintptr) driver.Ptr { return e.addr + i*e.pitch }
func (e end) bytes(i uintptr) []byte   { return list[byte](e.row(i), int(e.width)) }
func (e end) all() []byte              { return list[byte](e.addr, int((e.rows-1)*e.pitch+e.width)) }

func (e end) block() driver.Block {
	return driver.Block{Addr: e.addr, Width: int(e.width), Rows: int(e.rows), Pitch: int(e.pitch)}
}

// onHost reports whether the program can read e.
func (e end) onHost() bool { return e.device == nil || e.pinned != nil }

// locate looks up an area that is not empty, for work on d.
func (d *device) locate(name string, a area) (end, error) {
	over, span := bits.Mul64(uint64(a.rows-1), uint64(a.pitch))
	switch {
	case a.width > a.pitch:
		return end{}, invalidPitch.errorf("%s has rows of %d bytes, but a pitch of %d", name, a.width, a.pitch)
	case a.addr == 0:
		return end{}, invalidValue.errorf("%s is NULL", name)
	case over != 0 || span >= tooBig || a.width >= tooBig:
		return end{}, invalidValue.errorf("%s is larger than any memory; is a size negative?", name)
	}
	e, bytes := end{area: a, pinned: findPinned(a.addr)}, uintptr(span)+a.width
	limit := a.addr + bytes
	if p := e.pinned; p != nil {
		if limit = p.addr + p.bytes; p.mirrored {
			e.device, e.addr = d, p.mirror.Addr+a.addr-p.addr
		}
	} else if other, end := owner(a.addr); other != nil {
		e.device, limit = other, end
	}
	if a.addr+bytes > limit {
		return end{}, invalidValue.errorf("the %d bytes of %s, at %#x, run past the end of their allocation", bytes, name, a.addr)
	}
	return e, nil
}

// The values of cudaMemcpyKind.
const (
	hostToHost = iota
	hostToDevice
	deviceToHost
	deviceToDevice
	inferred
)

// locateBoth looks up the ends of a copy. As in CUDA the addresses decide, unless the kind names a GPU where none is.
func (d *device) locateBoth(to, from area, kind int) (dst, src end, err error) {
	if dst, err = d.locate("dst", to); err != nil {
		return dst, src, err
	} else if src, err = d.locate("src", from); err != nil {
		return dst, src, err
	}
	if dst.device == nil && dst.pinned == nil && (kind == hostToDevice || kind == deviceToDevice) {
		err = invalidValue.errorf("dst, %#x, is not GPU memory, or has been freed", dst.addr)
	} else if src.device == nil && src.pinned == nil && (kind == deviceToHost || kind == deviceToDevice) {
		err = invalidValue.errorf("src, %#x, is not GPU memory, or has been freed", src.addr)
	}
	return dst, src, err
}

// copy queues a copy. With wait, one that involves the host is complete when it returns.
func (s *stream) copy(to, from area, kind int, wait bool) error {
	if kind < hostToHost || kind > inferred {
		return invalidDirection.errorf("there is no copy of kind %d", kind)
	} else if to.width == 0 || to.rows == 0 {
		return nil
	}
	dst, src, err := s.device.locateBoth(to, from, kind)
	switch {
	case err != nil:
		return err
	case s.capture != nil && !wait:
		return s.submit(func(s *stream) error { return s.copy(to, from, kind, false) })
	case dst.device == nil && src.device == nil, dst.device != nil && dst.device != s.device, src.device != nil && src.device != s.device:
		return s.copyThroughHost(dst, src)
	case src.device == nil:
		err = s.upload(dst, src)
	case dst.device == nil:
		err, wait = s.download(dst, src), wait || dst.pinned == nil
	default:
		err = s.queue(func() error { return s.device.gpu.Copy2D(s.handle, dst.block(), src.addr, int(src.pitch)) })
	}
	if err != nil || !wait || !dst.onHost() && !src.onHost() {
		return err
	}
	return s.sync()
}

// queue adds a piece of work to s. That may have to wait for the server to take it.
func (s *stream) queue(work func() error) error {
	if err := s.begin(); err != nil {
		return err
	}
	defer s.count()
	return unlocked(work)
}

// upload reads src at once if it can. If work that comes earlier may write there, or the server has no room, pinned
// memory is read when the stream has come so far, and for other memory the caller waits.
func (s *stream) upload(dst, src end) error {
	gpu, unsettled := s.device.gpu, s.device.functions.pending()
	if src.pinned == nil {
		if unsettled {
			if err := s.settle(); err != nil {
				return err
			}
		}
		return s.queue(func() error { return gpu.Upload2D(s.handle, dst.block(), src.all(), int(src.pitch)) })
	}
	unsettled = unsettled || src.pinned.landing.pending()
	return s.queue(func() error {
		if !unsettled {
			if sent, err := gpu.TryUpload(s.handle, dst.block(), src.all(), int(src.pitch)); sent || err != nil {
				return err
			}
		}
		return gpu.UploadLater(s.handle, dst.block(), src.all(), int(src.pitch))
	})
}

func (s *stream) download(dst, src end) error {
	err := s.queue(func() error { return s.device.gpu.Download2D(s.handle, dst.all(), int(dst.pitch), src.block()) })
	if dst.pinned != nil {
		dst.pinned.landing.add(s)
	}
	return err
}

// copyThroughHost does a copy that the GPU of s cannot do, once the work on s has finished.
func (s *stream) copyThroughHost(dst, src end) error {
	if err := s.settle(); err != nil {
		return err
	}
	for _, e := range []end{dst, src} {
		if e.device != nil && e.device != s.device {
			if err := e.device.legacy.sync(); err != nil {
				return err
			}
		}
	}
	return unlocked(func() (err error) {
		for i := uintptr(0); i < dst.rows && err == nil; i++ {
			err = moveRow(dst, src, i)
		}
		return err
	})
}

func moveRow(dst, src end, i uintptr) error {
	var row []byte
	if d := src.device; d == nil {
		row = src.bytes(i)
	} else {
		row = make([]byte, src.width)
		if err := d.gpu.Download(d.side.handle, row, src.row(i)); err != nil {
			return err
		}
	}
	if d := dst.device; d != nil {
		return d.gpu.Upload(d.side.handle, dst.row(i), row)
	}
	copy(dst.bytes(i), row)
	return nil
}

// fill queues a fill. With wait, one of host memory is complete when it returns.
func (s *stream) fill(to area, value byte, wait bool) error {
	if to.width == 0 || to.rows == 0 {
		return nil
	} else if to.width > to.pitch { // which for a copy is an error of its own
		return invalidValue.errorf("the memory has rows of %d bytes, but a pitch of %d", to.width, to.pitch)
	}
	dst, err := s.device.locate("the memory", to)
	switch {
	case err != nil:
		return err
	case dst.device != s.device && (dst.device != nil || dst.pinned == nil):
		return invalidValue.errorf("%#x is not memory of GPU %d, or has been freed", to.addr, s.device.ordinal)
	case s.capture != nil && !wait:
		return s.submit(func(s *stream) error { return s.fill(to, value, false) })
	case dst.device == nil:
		err := s.settle()
		for i := uintptr(0); i < dst.rows && err == nil; i++ {
			row := dst.bytes(i)
			for k := range row {
				row[k] = value
			}
		}
		return err
	}
	err = s.queue(func() error { return s.device.gpu.Fill2D(s.handle, dst.block(), value) })
	if err != nil || !wait || !dst.onHost() {
		return err
	}
	return s.sync()
}
