//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"bytes"
	"context"
	"sync"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/cudart"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
)

// A place is where a call's buffers are: on the host, or on the GPU of a stream.
type place struct {
	stream *gpu.Stream
	shared *cudart.Shared // if libcudart has made the stream
}

func placeOf(p *C.tutti_place) (place, error) {
	if p == nil || p.on_gpu == 0 {
		return place{}, nil
	}
	device, err := devices.Open(int(p.device))
	if err != nil {
		return place{}, refusal{err}
	}
	// A stream is no pointer to Go: the default ones are small numbers, on which the runtime would choke.
	handle, shared, err := cudart.Share(int(p.device), *(*uintptr)(unsafe.Pointer(&p.stream)))
	if err != nil {
		return place{}, refusal{err}
	}
	return place{device.Wrap(handle), shared}, nil
}

func (p place) onGPU() bool { return p.stream != nil }

// tooMany is more elements than any buffer has, and few enough that a block for each rank does not overflow.
const tooMany = 1 << 44

func (p place) view(name string, data unsafe.Pointer, count uint64, typ C.tutti_type) (buffer.View, error) {
	t := elem.Type(min(typ, 255))
	switch {
	case !t.Valid():
		return buffer.View{}, refuse("the type is %d, which is none of tutti_type", typ)
	case count >= tooMany:
		return buffer.View{}, refuse("%s would have more than 2^44 elements; is a count negative?", name)
	case data == nil && count > 0:
		return buffer.View{}, errNull(name)
	case p.onGPU():
		addr, err := p.shared.Address(uintptr(data))
		return p.stream.View(addr, int(count), t), err
	}
	return buffer.Host(data, int(count), t), nil
}

func (p place) copy(dst, src buffer.View) error {
	if p.onGPU() {
		return p.stream.Copy(context.Background(), dst, src)
	}
	copy(dst.Bytes(), src.Bytes())
	return nil
}

// A scratch is memory for one call.
type scratch struct {
	place
	comm     *comm.Comm
	releases []func()
}

// like returns memory with the length and type of v.
func (s *scratch) like(v buffer.View) (buffer.View, error) {
	if !s.onGPU() {
		return buffer.FromBytes(make([]byte, v.Size()), v.Type()), nil
	}
	own, release, err := s.stream.Borrow(s.comm, v)
	if err == nil {
		s.releases = append(s.releases, release)
	}
	return own, err
}

func (s *scratch) release() {
	for _, release := range s.releases {
		release()
	}
}

func (s *scratch) clone(v buffer.View) (buffer.View, error) {
	own, err := s.like(v)
	if err != nil {
		return own, err
	}
	return own, s.copy(own, v)
}

// multiply returns src times the one element of factor, on the host.
func multiply(src, factor buffer.View) buffer.View {
	product := buffer.FromBytes(make([]byte, src.Size()), src.Type())
	const piece = 2048
	factors := bytes.Repeat(factor.Bytes(), piece)
	for from := 0; from < src.Len(); from += piece {
		to := min(from+piece, src.Len())
		operands := []reduce.Source{{Data: src.Slice(from, to).Bytes()}, {Data: factors}}
		reduce.Fold(reduce.Spec{Type: src.Type(), Op: elem.Prod}, [][]byte{product.Slice(from, to).Bytes()}, operands, to-from)
	}
	return product
}

// allocations has, for the address of each of tutti_alloc's blocks, the function that frees it.
var allocations sync.Map

// hold keeps tutti_free from the host memory of a call that has to wait for its turn, until release.
func hold(views ...buffer.View) (release func()) {
	var held []*shared.Segment
	for _, v := range views {
		if !v.OnHost() {
			continue
		}
		if s := shared.Hold(v.Bytes()); s != nil {
			held = append(held, s)
		}
	}
	if held == nil {
		return func() {}
	}
	return func() {
		for _, s := range held {
			s.Release()
		}
	}
}

// alloc returns new memory, and the function that frees it.
func (p place) alloc(size int) (addr uintptr, free func() error, err error) {
	if !p.onGPU() {
		mem, err := shared.Alloc(size)
		return buffer.Address(mem), func() error { return shared.Free(mem) }, err
	}
	v, err := p.stream.Alloc(size, elem.Uint8)
	if err == nil {
		err = p.stream.Drain() // it is zero for other streams too
	}
	return v.Addr(), func() error { return p.stream.Free(v) }, err
}

//export core_alloc
func core_alloc(self *C.caller, size C.size_t, at *C.tutti_place, out *C.uintptr_t) C.int {
	return guard(self, func() error {
		if out == nil {
			return errNull("memory")
		}
		*out = 0
		p, err := placeOf(at)
		if err != nil || size == 0 {
			return err
		} else if size >= tooMany {
			return refuse("cannot allocate %d bytes", size)
		}
		addr, free, err := p.alloc(int(size))
		if err == nil {
			allocations.Store(addr, free)
			*out = C.uintptr_t(addr)
		}
		return err
	})
}

//export core_free
func core_free(self *C.caller, addr C.uintptr_t) C.int {
	return guard(self, func() error {
		if addr == 0 {
			return nil
		}
		free, ok := allocations.LoadAndDelete(uintptr(addr))
		if !ok {
			return refuse("%#x did not come from tutti's allocator, or has been freed", addr)
		}
		if err := free.(func() error)(); err != nil {
			allocations.Store(uintptr(addr), free)
			return refusal{err}
		}
		return nil
	})
}
