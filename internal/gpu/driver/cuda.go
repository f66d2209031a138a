//go:build linux && !tutti_static

package driver

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Constants of cuda.h.
const (
	errOutOfMemory              = 2
	errStubLibrary              = 34
	errAlreadyMapped            = 208
	errPeerAccessAlreadyEnabled = 704
	errCaptureImplicit          = 906

	attrMultiprocessors  = 16
	attrMaxDynamicShared = 8 // of a function

	pointerMemoryType = 2
	pointerBufferID   = 7
	pointerOrdinal    = 9
	pointerIPCCapable = 10
	pointerRangeStart = 11
	pointerRangeSize  = 12

	registerPortable, registerDeviceMap = 1, 2
	memoryDevice                        = 2
	ipcLazyPeerAccess                   = 1
	streamNonBlocking                   = 1
	memOpWait64, memOpWrite64           = 4, 5
	jitErrorLog, jitErrorLogSize        = 5, 6
	launchBuffer, launchBufferSize      = 1, 2
)

// A gpu drives the primary context of a GPU, which the CUDA runtime, and so PyTorch, uses too.
type gpu struct {
	info    Info
	context uintptr
	idle    Stream // never has work, so a query of it returns only faults of the context
}

// Count returns the number of GPUs.
func Count() (int, error) {
	if _, err := load(); err != nil {
		return 0, err
	}
	f := newFrame(0)
	defer f.release()
	err := f.call(cuDeviceGetCount, f.out(0))
	return int(f.words[0]), err
}

// Open returns the driver of a GPU. Its context lives as long as the process.
func Open(ordinal int) (Driver, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d; this process sees %d, counted from 0", ordinal, count)
	}
	g := &gpu{}
	if g.info, err = describe(ordinal); err != nil {
		return nil, err
	}
	if g.context, err = primaryContext(ordinal); err != nil {
		return nil, err
	}
	g.idle, err = g.NewStream(false)
	return g, err
}

func describe(ordinal int) (Info, error) {
	info := Info{Ordinal: ordinal}
	info.Version, _ = load()
	f := newFrame(0)
	defer f.release()
	if err := f.call(cuDeviceGet, f.out(0), uintptr(ordinal)); err != nil {
		return info, err
	}
	device, text := uintptr(f.words[0]), f.params[:]
	err := errors.Join(
		f.call(cuDeviceGetAttribute, f.out(1), attrMultiprocessors, device),
		f.call(cuDeviceGetUUID, address(text), device),
		f.call(cuDeviceGetName, address(text[16:]), 256, device))
	info.Multiprocessors, info.UUID, info.Name = int(f.words[1]), [16]byte(text), unix.ByteSliceToString(text[16:])
	if err != nil {
		return info, err
	}
	return info, checkFitness(info, func(attribute uintptr) (int, error) {
		err := f.call(cuDeviceGetAttribute, f.out(2), attribute, device)
		return int(f.words[2]), err
	})
}

// needs are the attributes of a GPU that tutti cannot do without. Virtual and embedded GPUs may lack the later ones.
var needs = []struct {
	attribute uintptr
	least     int
	what      string
}{
	{75, 7, "compute capability 7.0"},
	{41, 1, "unified addressing"},
	{99, 1, "the registering of host memory"},
	{122, 1, "64-bit stream memory operations"},
}

func checkFitness(info Info, get func(attribute uintptr) (int, error)) error {
	for _, n := range needs {
		if value, err := get(n.attribute); err != nil {
			return err
		} else if value < n.least {
			return fmt.Errorf("GPU %d (%s) lacks %s, which tutti needs", info.Ordinal, info.Name, n.what)
		}
	}
	return nil
}

func primaryContext(ordinal int) (uintptr, error) {
	f := newFrame(0)
	defer f.release()
	if err := f.call(cuDeviceGet, f.out(0), uintptr(ordinal)); err != nil {
		return 0, err
	}
	err := f.call(cuDevicePrimaryCtxRetain, f.out(1), uintptr(f.words[0]))
	return uintptr(f.words[1]), err
}

// do calls fn in the GPU's context.
func (g *gpu) do(fn *function, args ...uintptr) error {
	f := newFrame(g.context).relax()
	defer f.release()
	return f.call(fn, args...)
}

// frameFor returns a frame for work on s. The handles of the default streams name no context.
func (g *gpu) frameFor(s Stream) *frame {
	const perThreadStream = 2
	f := lightFrame(g.context)
	if s <= perThreadStream && f.wanted != 0 {
		f.push(g.context)
	}
	return f
}

// get is do for a function whose first parameter takes its result.
func (g *gpu) get(fn *function, a, b uintptr) (uintptr, error) {
	f := newFrame(g.context).relax()
	defer f.release()
	err := f.call(fn, f.out(0), a, b)
	return uintptr(f.words[0]), err
}

func (g *gpu) Info() Info { return g.info }
func (g *gpu) Err() error { return g.do(cuStreamQuery, uintptr(g.idle)) }

func (g *gpu) Alloc(bytes int) (Ptr, error) { return g.get(cuMemAlloc, uintptr(bytes), 0) }
func (g *gpu) Free(p Ptr) error             { return g.do(cuMemFree, p) }
func (g *gpu) Unpin(b []byte) error         { return g.do(cuMemHostUnregister, address(b)) }
func (g *gpu) Unmap(p Ptr) error            { return g.do(cuIpcCloseMemHandle, p) }
func (g *gpu) CloseStream(s Stream) error   { return g.do(cuStreamDestroy, uintptr(s)) }
func (g *gpu) Sync(s Stream) error          { return g.do(cuStreamSynchronize, uintptr(s)) }
func (g *gpu) Unload(m Module) error        { return g.do(cuModuleUnload, uintptr(m)) }

func (g *gpu) Pin(b []byte) (Ptr, error) {
	if err := g.do(cuMemHostRegister, address(b), uintptr(len(b)), registerPortable|registerDeviceMap); err != nil {
		return 0, err
	}
	p, err := g.get(cuMemHostGetDevicePointer, address(b), 0)
	if err != nil { // a GPU that cannot map host memory says so only here
		return 0, errors.Join(err, g.Unpin(b))
	}
	return p, nil
}

func (g *gpu) Find(p Ptr) (Allocation, error) {
	f := lightFrame(g.context)
	defer f.release()
	const results, names, pointers = 0, 8, 16
	f.words[names] = pointerBufferID | pointerRangeStart<<32
	f.words[names+1] = pointerRangeSize | pointerIPCCapable<<32
	f.words[names+2] = pointerOrdinal | pointerMemoryType<<32
	for i := range 6 {
		f.words[pointers+i] = uint64(f.out(results + i))
	}
	err := f.call(cuPointerGetAttributes, 6, f.out(names), f.out(pointers), p)
	w := f.words[results:]
	here := int(w[4]) == g.info.Ordinal
	return Allocation{ID: w[0], Base: Ptr(w[1]), Size: int(w[2]), Exportable: w[3] != 0 && here, Foreign: w[5] == memoryDevice && !here}, err
}

func (g *gpu) Export(base Ptr) (Handle, error) {
	f := newFrame(g.context).relax()
	defer f.release()
	err := f.call(cuIpcGetMemHandle, f.out(0), base)
	return Handle(f.words[:]), err
}

// Map passes the handle by value: amd64 puts so large a struct on the stack, after the six registers, and arm64
// passes a pointer to a copy.
func (g *gpu) Map(h *Handle) (Ptr, error) {
	f := newFrame(g.context).relax()
	defer f.release()
	copy(f.words[1:], h[:])
	args := []uintptr{f.out(0), f.out(1), ipcLazyPeerAccess}
	if runtime.GOARCH == "amd64" {
		args = []uintptr{f.out(0), ipcLazyPeerAccess, 0, 0, 0, 0}
		for _, word := range h {
			args = append(args, uintptr(word))
		}
	}
	err := f.call(cuIpcOpenMemHandle, args...)
	return Ptr(f.words[0]), err
}

func (g *gpu) Reach(ordinal int) error {
	if ordinal == g.info.Ordinal {
		return nil
	}
	peer, err := primaryContext(ordinal)
	if err != nil {
		return err
	}
	err = g.do(cuCtxEnablePeerAccess, peer, 0)
	if hasCode(err, errPeerAccessAlreadyEnabled) {
		return nil
	}
	return err
}

func (g *gpu) NewStream(urgent bool) (Stream, error) {
	priority := 0
	if urgent {
		priority = -100 // the driver clamps it to its highest
	}
	s, err := g.get(cuStreamCreate, streamNonBlocking, uintptr(priority))
	return Stream(s), err
}

func (g *gpu) Capturing(s Stream) (bool, error) {
	f := g.frameFor(s)
	defer f.release()
	err := f.call(cuStreamIsCapturing, uintptr(s), f.out(0))
	if hasCode(err, errCaptureImplicit) { // s is the default stream, which a capture elsewhere takes in
		return true, nil
	}
	return f.words[0] != 0, err
}

func (g *gpu) Zero(s Stream, p Ptr, bytes int) error {
	return g.do(cuMemsetAsync, p, 0, uintptr(bytes), uintptr(s))
}

func (g *gpu) Copy(s Stream, dst, src Ptr, bytes int) error {
	return g.do(cuMemcpyAsync, dst, src, uintptr(bytes), uintptr(s))
}

func (g *gpu) Upload(s Stream, dst Ptr, src []byte) error {
	return g.copyPageable(s, cuMemcpyHtoDAsync, dst, address(src), src)
}

func (g *gpu) Download(s Stream, dst []byte, src Ptr) error {
	return g.copyPageable(s, cuMemcpyDtoHAsync, address(dst), src, dst)
}

// copyPageable waits for the stream first. Inside the copy, the driver would wait holding locks that a proxy needs.
func (g *gpu) copyPageable(s Stream, fn *function, dst, src uintptr, host []byte) error {
	defer runtime.KeepAlive(host)
	if err := g.Sync(s); err != nil {
		return err
	}
	if err := g.do(fn, dst, src, uintptr(len(host)), uintptr(s)); err != nil {
		return err
	}
	return g.Sync(s)
}

func (g *gpu) Flags(s Stream, ops []FlagOp) error {
	f := g.frameFor(s)
	defer f.release()
	for i, op := range ops {
		kind := uint64(memOpWrite64)
		if op.Wait {
			kind = memOpWait64
		}
		*(*[6]uint64)(f.words[6*i:]) = [6]uint64{kind, uint64(op.Flag), op.Value}
	}
	return f.call(cuStreamBatchMemOp, uintptr(s), uintptr(len(ops)), f.out(0), 0)
}

func (g *gpu) Load(image []byte) (Module, error) {
	f := newFrame(g.context).relax()
	defer f.release()
	image = append(slices.Clip(image), 0)
	defer runtime.KeepAlive(image)
	f.words[1] = jitErrorLog | jitErrorLogSize<<32
	f.words[2], f.words[3] = uint64(f.stage(nil)), uint64(len(f.params))
	err := f.call(cuModuleLoadDataEx, f.out(0), address(image), 2, f.out(1), f.out(2))
	if log := unix.ByteSliceToString(f.params[:]); err != nil && log != "" {
		err = fmt.Errorf("%w: %s", err, log)
	}
	return Module(f.words[0]), err
}

func (g *gpu) Function(m Module, name string) (Function, error) {
	text, err := unix.BytePtrFromString(name) // a mangled name can be of any length
	if err != nil {
		return 0, errors.New("the name holds a zero byte")
	}
	f := newFrame(g.context).relax()
	defer f.release()
	var pinner runtime.Pinner // which also keeps it off the stack
	pinner.Pin(text)
	defer pinner.Unpin()
	err = f.call(cuModuleGetFunction, f.out(0), uintptr(m), uintptr(unsafe.Pointer(text)))
	return Function(f.words[0]), err
}

func (g *gpu) Launch(s Stream, fn Function, grid Grid, params []byte) error {
	f := g.frameFor(s)
	defer f.release()
	if len(params) > maxParams {
		return fmt.Errorf("a kernel's parameters take %d bytes; the limit is %d", len(params), maxParams)
	}
	var extra uintptr
	if len(params) > 0 {
		*(*[6]uint64)(f.words[:]) = [6]uint64{launchBuffer, uint64(f.stage(params)), launchBufferSize, uint64(f.out(5)), 0, uint64(len(params))}
		extra = f.out(0)
	}
	dim := func(n int) uintptr { return uintptr(max(n, 1)) }
	b, t := grid.Blocks, grid.Threads
	launch := func() error {
		return f.call(cuLaunchKernel, uintptr(fn), dim(b[0]), dim(b[1]), dim(b[2]), dim(t[0]), dim(t[1]), dim(t[2]),
			uintptr(grid.SharedBytes), uintptr(s), 0, extra)
	}
	err := launch()
	// A kernel gets more than 48 KiB of shared memory only once it has asked for that.
	if grid.SharedBytes > 0 && hasCode(err, errInvalidValue) &&
		f.call(cuFuncSetAttribute, uintptr(fn), attrMaxDynamicShared, uintptr(grid.SharedBytes)) == nil {
		return launch()
	}
	return err
}
