package gpu

import (
	"sync"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A Device is one GPU, as this process uses it. It lives as long as the process.
type Device struct {
	*stream.Device
	allocated sync.Map // the ids of what Stream.Alloc has returned
	windows   windows

	wrapping sync.Mutex
	wrapped  map[driver.Stream]*Stream
}

// NewDevice returns a Device on any driver.
func NewDevice(drv driver.Driver) (*Device, error) {
	d, err := stream.Open(drv)
	if err != nil {
		return nil, err
	}
	return &Device{Device: d, wrapped: map[driver.Stream]*Stream{}}, nil
}

// A Stream orders work on a GPU. It is the device of the buffers that it carries.
type Stream struct {
	*stream.Stream
	device *Device
}

// NewStream makes a stream, which does not wait for the default stream.
func (d *Device) NewStream() (*Stream, error) {
	handle, err := d.Driver.NewStream(false)
	if err != nil {
		return nil, err
	}
	return &Stream{stream.New(d.Device, handle, false), d}, nil
}

// Wrap returns the Stream for a CUstream of the device's primary context, which stays its caller's. Zero is the
// default stream. It returns the same Stream until that is closed, and allocates only the first time.
func (d *Device) Wrap(handle uintptr) *Stream {
	d.wrapping.Lock()
	defer d.wrapping.Unlock()
	s := d.wrapped[driver.Stream(handle)]
	if s == nil || s.Closed() {
		s = &Stream{stream.New(d.Device, driver.Stream(handle), true), d}
		d.wrapped[s.Handle] = s
	}
	return s
}

// Device returns the stream's GPU.
func (s *Stream) Device() *Device { return s.device }

// View returns count elements at an address on the GPU, ordered on s.
func (s *Stream) View(addr uintptr, count int, t elem.Type) buffer.View {
	return buffer.OnDevice(s, addr, count, t)
}
