//go:build linux && !tutti_static

package driver

import (
	"errors"
	"fmt"
	"sync"

	"github.com/ebitengine/purego"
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
	cuExchangeCaptureMode     = declare("cuThreadExchangeStreamCaptureMode")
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
var load = sync.OnceValues(func() (int, error) { return loadFrom("libcuda.so.1") })

func loadFrom(path string) (int, error) {
	lib, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, fmt.Errorf("no NVIDIA driver (%w); install it, or start the container with its GPUs", err)
	}
	tooOld := errors.New("the NVIDIA driver is too old; install version 525 or newer")
	for _, f := range functions {
		if f.addr, err = purego.Dlsym(lib, f.name); err != nil {
			return 0, tooOld
		}
	}
	f := newFrame(0)
	defer f.release()
	switch err := f.call(cuDriverGetVersion, f.out(0)); {
	case hasCode(err, errStubLibrary):
		return 0, errors.New("no NVIDIA driver: libcuda.so.1 is the toolkit's stub; take its folder out of LD_LIBRARY_PATH")
	case err != nil:
		return 0, err
	case f.words[0] < oldestVersion:
		return 0, tooOld
	}
	if err := f.call(cuInit, 0); err != nil {
		return 0, fmt.Errorf("%w; see whether nvidia-smi lists a GPU, and CUDA_VISIBLE_DEVICES hides none", err)
	}
	return int(f.words[0]), nil
}
