// Package cuda gives Go programs GPU buffers for tutti's calls, and lets their kernels communicate.
//
// A buffer from [Alloc] carries a [Stream]. A call of a [tutti.Comm] on such buffers is queued on that stream, and a
// nil error means "queued"; [Stream.Sync] waits for it, and reports a later failure.
//
//	gpu, err := cuda.Open(0)
//	stream, err := gpu.NewStream()
//	grads, err := cuda.Alloc[float32](stream, n)
//	err = comm.AllReduce(ctx, grads, grads, tutti.Avg)
//	err = stream.Sync(ctx)
//
// The package needs no cgo. It loads NVIDIA's driver, version 525 or newer, on the first [Count] or [Open].
// Under "tutti run --gpu", or with TUTTI_GPU set, it uses that server's GPUs instead, and needs no driver.
package cuda

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu"
)

// A Device is a GPU. It uses the primary context, as the CUDA runtime does, and lives as long as the process.
type Device struct{ inner *gpu.Device }

// Count returns the number of GPUs. With no driver, that is an error.
func Count() (int, error) {
	n, err := devices.Count()
	return n, inCall("Count", err)
}

// Open returns a GPU, counted from 0.
func Open(ordinal int) (*Device, error) {
	d, err := devices.Open(ordinal)
	if err != nil {
		return nil, inCall("Open", err)
	}
	return &Device{d}, nil
}

// String returns the GPU's ordinal and name.
func (d *Device) String() string { return d.inner.String() }

// UUID identifies the GPU in all processes and on all hosts, which its ordinal does not.
func (d *Device) UUID() [16]byte { return d.inner.Driver.Info().UUID }

// A Stream is a sequence of work on a GPU.
type Stream struct{ inner *gpu.Stream }

// NewStream makes a stream, which does not wait for CUDA's default stream.
func (d *Device) NewStream() (*Stream, error) {
	s, err := d.inner.NewStream()
	if err != nil {
		return nil, inCall("NewStream", err)
	}
	return &Stream{s}, nil
}

// WrapStream returns the Stream for a cudaStream_t that another library has made on d. Zero is the default stream.
// Do not pass cudaStreamPerThread, since a goroutine moves between threads.
func (d *Device) WrapStream(handle uintptr) *Stream { return &Stream{d.inner.Wrap(handle)} }

// Sync waits for the work on s. It returns a fault of the GPU, or the failure of a communicator or a queue that has
// had work on s since the last Sync; the results of that work are then undefined. If ctx ends first, those fail.
func (s *Stream) Sync(ctx context.Context) error { return inCall("Sync", s.inner.Sync(ctx)) }

// Close waits as Sync does, and destroys s unless it came from WrapStream. Its buffers stay valid.
func (s *Stream) Close() error { return inCall("Close", s.inner.Close()) }

// Alloc returns n zeroed elements of GPU memory, ordered on s.
func Alloc[T tutti.Element](s *Stream, n int) (tutti.Buffer, error) {
	if s == nil {
		return tutti.Buffer{}, inCall("Alloc", errors.New("the stream is nil"))
	}
	v, err := s.inner.Alloc(n, elem.Type(tutti.TypeOf[T]()))
	return bridge.Buffer(v), inCall("Alloc", err)
}

// Free waits for the work on a buffer's stream, and releases the buffer, which must come from Alloc and not be the
// window of open [Channels]. It may wait for other running work, but not for a stream that waits for a peer: a later
// call of tutti then releases the memory.
func Free(b tutti.Buffer) error {
	if s := streamOf(b); s != nil {
		return inCall("Free", s.Free(bridge.View(b)))
	} else if b.Len() > 0 {
		return inCall("Free", errors.New("the buffer is on the host"))
	}
	return nil
}

// Wrap returns n elements of type t at an address on the GPU, ordered on s. The memory stays its owner's. With
// [Addr], it also moves a buffer to another stream, or gives it another type.
func (s *Stream) Wrap(addr uintptr, n int, t tutti.Type) (tutti.Buffer, error) {
	if et := elem.Type(t); !et.Valid() || n < 0 || n > 1<<60/et.Size() {
		return tutti.Buffer{}, inCall("Wrap", fmt.Errorf("there cannot be %d elements of type %v", n, t))
	}
	return bridge.Buffer(s.inner.View(addr, n, elem.Type(t))), nil
}

// Addr returns the address of a GPU buffer, or zero for one on the host.
func Addr(b tutti.Buffer) uintptr {
	if streamOf(b) == nil {
		return 0
	}
	return bridge.View(b).Addr()
}

// Copy copies src to dst, which must have its length and type. Between GPU buffers, which must be on one stream and
// not overlap, it is queued. To or from the host, it waits as [Stream.Sync] does, and returns when the copy is complete.
func Copy(ctx context.Context, dst, src tutti.Buffer) error {
	s := streamOf(dst)
	if s == nil {
		s = streamOf(src)
	}
	switch {
	case dst.Len() != src.Len() || dst.Len() > 0 && (dst.Type() != src.Type() || dst.Type() == 0):
		return inCall("Copy", fmt.Errorf("dst is %v x %d, but src is %v x %d", dst.Type(), dst.Len(), src.Type(), src.Len()))
	case s == nil:
		return inCall("Copy", errors.New("neither dst nor src is on a GPU"))
	}
	return inCall("Copy", s.Copy(ctx, bridge.View(dst), bridge.View(src)))
}

func streamOf(b tutti.Buffer) *gpu.Stream {
	s, _ := bridge.View(b).Device().(*gpu.Stream)
	return s
}

func inCall(name string, err error) error {
	if err == nil || strings.HasPrefix(err.Error(), "tutti: ") {
		return err
	}
	return fmt.Errorf("tutti: cuda.%s: %w", name, err)
}
