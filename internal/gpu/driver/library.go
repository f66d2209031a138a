//go:build linux && !tutti_static

package driver

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// oldestVersion is the CUDA that compiled the embedded PTX. It came with driver 525.
const oldestVersion = 12000

// A function is an entry point of libcuda.
type function struct {
	name string
	addr uintptr
}

var functions []*function

func declare(name string) *function {
	functions = append(functions, &function{name: name})
	return functions[len(functions)-1]
}

var (
	cuInit                    = declare("cuInit")
	cuGetErrorString          = declare("cuGetErrorString")
	cuDriverGetVersion        = declare("cuDriverGetVersion")
	cuDeviceGetCount          = declare("cuDeviceGetCount")
	cuDeviceGet               = declare("cuDeviceGet")
	cuDeviceGetName           = declare("cuDeviceGetName")
	cuDeviceGetUUID           = declare("cuDeviceGetUuid_v2")
	cuDeviceGetAttribute      = declare("cuDeviceGetAttribute")
	cuDevicePrimaryCtxRetain  = declare("cuDevicePrimaryCtxRetain")
	cuCtxPushCurrent          = declare("cuCtxPushCurrent_v2")
	cuCtxPopCurrent           = declare("cuCtxPopCurrent_v2")
	cuCtxEnablePeerAccess     = declare("cuCtxEnablePeerAccess")
	cuMemAlloc                = declare("cuMemAlloc_v2")
	cuMemFree                 = declare("cuMemFree_v2")
	cuMemHostRegister         = declare("cuMemHostRegister_v2")
	cuMemHostUnregister       = declare("cuMemHostUnregister")
	cuMemHostGetDevicePointer = declare("cuMemHostGetDevicePointer_v2")
	cuPointerGetAttributes    = declare("cuPointerGetAttributes")
	cuIpcGetMemHandle         = declare("cuIpcGetMemHandle")
	cuIpcOpenMemHandle        = declare("cuIpcOpenMemHandle_v2")
	cuIpcCloseMemHandle       = declare("cuIpcCloseMemHandle")
	cuStreamCreate            = declare("cuStreamCreateWithPriority")
	cuStreamDestroy           = declare("cuStreamDestroy_v2")
	cuStreamSynchronize       = declare("cuStreamSynchronize")
	cuStreamQuery             = declare("cuStreamQuery")
	cuStreamIsCapturing       = declare("cuStreamIsCapturing")
	cuStreamBatchMemOp        = declare("cuStreamBatchMemOp_v2")
	cuMemsetAsync             = declare("cuMemsetD8Async")
	cuMemcpyAsync             = declare("cuMemcpyAsync")
	cuMemcpyHtoDAsync         = declare("cuMemcpyHtoDAsync_v2")
	cuMemcpyDtoHAsync         = declare("cuMemcpyDtoHAsync_v2")
	cuModuleLoadDataEx        = declare("cuModuleLoadDataEx")
	cuModuleUnload            = declare("cuModuleUnload")
	cuModuleGetFunction       = declare("cuModuleGetFunction")
	cuLaunchKernel            = declare("cuLaunchKernel")
)

// load opens libcuda, and returns the version of its CUDA.
var load = sync.OnceValues(func() (int, error) {
	lib, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, fmt.Errorf("no NVIDIA driver (%w); install it, or start the container with its GPUs", err)
	}
	var missing error
	for _, f := range functions {
		if f.addr, err = purego.Dlsym(lib, f.name); err != nil {
			missing = err
		}
	}
	f := newFrame(0)
	defer f.release()
	if missing != nil || f.call(cuDriverGetVersion, f.out(0)) != nil || f.words[0] < oldestVersion {
		return 0, fmt.Errorf("the NVIDIA driver is too old; install version 525 or newer")
	}
	if err := f.call(cuInit, 0); err != nil {
		return 0, fmt.Errorf("%w; see whether nvidia-smi lists a GPU, and CUDA_VISIBLE_DEVICES hides none", err)
	}
	return int(f.words[0]), nil
})

// An Error is a failed call of the driver.
type Error struct {
	Call string
	Code int // the CUresult
	Text string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s (CUDA error %d)", e.Call, e.Text, e.Code) }

// A frame is the arguments of driver calls and the memory that they point to. It lies on the heap, which does not
// move, and is reused, so a call allocates nothing. A context belongs to a thread, so the frame holds its goroutine
// on one, and leaves that thread's own context, which may be a foreign program's, as it was.
type frame struct {
	pushed bool
	args   [16]uintptr
	words  [6 * MaxFlagOps]uint64 // the first 16 start as zeros
	params [4096]byte
}

var frames = sync.Pool{New: func() any { return new(frame) }}

func newFrame(context uintptr) *frame {
	f := frames.Get().(*frame)
	clear(f.words[:16])
	runtime.LockOSThread()
	f.pushed = context != 0 && f.call(cuCtxPushCurrent, context) == nil // if not, the next call says why
	return f
}

func (f *frame) release() {
	if f.pushed {
		f.call(cuCtxPopCurrent, f.out(0))
	}
	runtime.UnlockOSThread()
	frames.Put(f)
}

// out returns the address of word i.
func (f *frame) out(i int) uintptr { return uintptr(unsafe.Pointer(&f.words[i])) }

// stage copies b, and a zero after it, into the frame, and returns its address there.
func (f *frame) stage(b []byte) uintptr {
	f.params[copy(f.params[:len(f.params)-1], b)] = 0
	return address(f.params[:])
}

func (f *frame) call(fn *function, args ...uintptr) error {
	result, _, _ := purego.SyscallN(fn.addr, f.args[:copy(f.args[:], args)]...)
	code := int(int32(result))
	if code == 0 {
		return nil
	}
	text := new(*byte)
	purego.SyscallN(cuGetErrorString.addr, uintptr(code), uintptr(unsafe.Pointer(text)))
	return &Error{Call: fn.name, Code: code, Text: unix.BytePtrToString(*text)}
}

// address returns where b lies. Memory that reaches the driver through its interface is never on a stack.
func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
