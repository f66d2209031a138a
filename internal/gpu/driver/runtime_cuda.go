//go:build linux && !tutti_static

package driver

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/ebitengine/purego"
)

// Constants of cuda.h.
const (
	errInvalidValue    = 1
	eventDisableTiming = 2
	memoryUnified      = 4
)

var (
	cuMemGetInfo              = declare("cuMemGetInfo_v2")
	cuMemset2DAsync           = declare("cuMemsetD2D8Async")
	cuMemcpy2DAsync           = declare("cuMemcpy2DAsync_v2")
	cuEventCreate             = declare("cuEventCreate")
	cuEventDestroy            = declare("cuEventDestroy_v2")
	cuEventRecord             = declare("cuEventRecord")
	cuEventSynchronize        = declare("cuEventSynchronize")
	cuEventElapsedTime        = declare("cuEventElapsedTime")
	cuStreamWaitEvent         = declare("cuStreamWaitEvent")
	cuModuleGetGlobal         = declare("cuModuleGetGlobal_v2")
	cuFuncGetAttribute        = declare("cuFuncGetAttribute")
	cuFuncSetAttribute        = declare("cuFuncSetAttribute")
	cuOccupancy               = declare("cuOccupancyMaxActiveBlocksPerMultiprocessor")
	cuLaunchCooperativeKernel = declare("cuLaunchCooperativeKernel")

	cuFuncGetParamInfo = &function{name: "cuFuncGetParamInfo"} // newer than the oldest driver
)

var loadRuntime = sync.OnceValue(func() error {
	if _, err := load(); err != nil {
		return err
	}
	lib, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err == nil {
		cuFuncGetParamInfo.addr, err = purego.Dlsym(lib, cuFuncGetParamInfo.name)
	}
	if err != nil {
		return errors.New("the NVIDIA driver is too old for a GPU server; install version 550 or newer")
	}
	return nil
})

// NVIDIA is the Host of this machine's GPUs.
type NVIDIA struct{}

func (NVIDIA) Count() (int, error) {
	if err := loadRuntime(); err != nil {
		return 0, err
	}
	return Count()
}

func (NVIDIA) Describe(ordinal int) (Info, []int32, error) {
	info, err := describe(ordinal)
	if err != nil {
		return info, nil, err
	}
	f := newFrame(0)
	defer f.release()
	err = f.call(cuDeviceGet, f.out(0), uintptr(ordinal))
	attributes := make([]int32, Attributes)
	for i := range attributes {
		if f.call(cuDeviceGetAttribute, f.out(1), uintptr(i), uintptr(f.words[0])) == nil {
			attributes[i] = int32(f.words[1])
		}
	}
	return info, attributes, err
}

func (NVIDIA) Open(ordinal int) (Runtime, error) {
	if err := loadRuntime(); err != nil {
		return nil, err
	}
	d, err := Open(ordinal)
	if err != nil {
		return nil, err
	}
	return d.(*gpu), nil
}

// Result returns the CUresult, for packages that also build without a driver.
func (e *Error) Result() int { return e.Code }

func (g *gpu) Memory() (free, total int, err error) {
	f := newFrame(g.context)
	defer f.release()
	err = f.call(cuMemGetInfo, f.out(0), f.out(1))
	return int(f.words[0]), int(f.words[1]), err
}

func (g *gpu) Fill2D(s Stream, dst Block, value byte) error {
	if dst.Rows == 1 {
		return g.do(cuMemsetAsync, dst.Addr, uintptr(value), uintptr(dst.Width), uintptr(s))
	}
	return g.do(cuMemset2DAsync, dst.Addr, uintptr(dst.Pitch), uintptr(value), uintptr(dst.Width), uintptr(dst.Rows), uintptr(s))
}

func (g *gpu) Copy2D(s Stream, dst Block, src Ptr, srcPitch int) error {
	if dst.Rows == 1 {
		return g.Copy(s, dst.Addr, src, dst.Width)
	}
	f := newFrame(g.context)
	defer f.release()
	*(*[16]uint64)(f.words[:]) = [16]uint64{ // a CUDA_MEMCPY2D
		2: memoryUnified, 4: uint64(src), 6: uint64(srcPitch),
		9: memoryUnified, 11: uint64(dst.Addr), 13: uint64(dst.Pitch),
		14: uint64(dst.Width), 15: uint64(dst.Rows),
	}
	return f.call(cuMemcpy2DAsync, f.out(0), uintptr(s))
}

func (g *gpu) NewEvent(timing bool) (Event, error) {
	var flags uintptr
	if !timing {
		flags = eventDisableTiming
	}
	e, err := g.get(cuEventCreate, flags, 0)
	return Event(e), err
}

func (g *gpu) CloseEvent(e Event) error       { return g.do(cuEventDestroy, uintptr(e)) }
func (g *gpu) Record(e Event, s Stream) error { return g.do(cuEventRecord, uintptr(e), uintptr(s)) }
func (g *gpu) SyncEvent(e Event) error        { return g.do(cuEventSynchronize, uintptr(e)) }

func (g *gpu) WaitEvent(s Stream, e Event) error {
	return g.do(cuStreamWaitEvent, uintptr(s), uintptr(e), 0)
}

func (g *gpu) Elapsed(from, to Event) (float32, error) {
	bits, err := g.get(cuEventElapsedTime, uintptr(from), uintptr(to))
	return math.Float32frombits(uint32(bits)), err
}

func (g *gpu) Global(m Module, name string) (Ptr, int, error) {
	f := newFrame(g.context)
	defer f.release()
	err := f.call(cuModuleGetGlobal, f.out(0), f.out(1), uintptr(m), f.stage([]byte(name)))
	return Ptr(f.words[0]), int(f.words[1]), err
}

func (g *gpu) Params(fn Function) (params []Param, err error) {
	if err := loadRuntime(); err != nil {
		return nil, err
	}
	f := newFrame(g.context)
	defer f.release()
	for {
		err := f.call(cuFuncGetParamInfo, uintptr(fn), uintptr(len(params)), f.out(0), f.out(1))
		if e, ok := err.(*Error); ok && e.Code == errInvalidValue { // past the last
			return params, nil
		} else if err != nil {
			return nil, err
		}
		params = append(params, Param{int(f.words[0]), int(f.words[1])})
	}
}

func (g *gpu) FuncAttribute(fn Function, which int) (int, error) {
	value, err := g.get(cuFuncGetAttribute, uintptr(which), uintptr(fn))
	return int(int32(value)), err
}

func (g *gpu) SetFuncAttribute(fn Function, which, value int) error {
	return g.do(cuFuncSetAttribute, uintptr(fn), uintptr(which), uintptr(value))
}

func (g *gpu) Occupancy(fn Function, threads, sharedBytes int) (int, error) {
	f := newFrame(g.context)
	defer f.release()
	err := f.call(cuOccupancy, f.out(0), uintptr(fn), uintptr(threads), uintptr(sharedBytes))
	return int(f.words[0]), err
}

// LaunchCooperative takes the parameters apart, since the driver wants a pointer to each.
func (g *gpu) LaunchCooperative(s Stream, fn Function, grid Grid, params []byte) error {
	layout, err := g.Params(fn)
	if err != nil {
		return err
	}
	f := newFrame(g.context)
	defer f.release()
	if len(layout) > len(f.words) {
		return fmt.Errorf("a cooperative kernel has %d parameters; the limit is %d", len(layout), len(f.words))
	}
	staged := f.stage(params)
	for i, p := range layout {
		f.words[i] = uint64(staged) + uint64(p.Offset)
	}
	dim := func(n int) uintptr { return uintptr(max(n, 1)) }
	b, t := grid.Blocks, grid.Threads
	return f.call(cuLaunchCooperativeKernel, uintptr(fn), dim(b[0]), dim(b[1]), dim(b[2]), dim(t[0]), dim(t[1]), dim(t[2]),
		uintptr(grid.SharedBytes), uintptr(s), f.out(0))
}
