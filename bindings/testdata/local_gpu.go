// A test adds this file to the core, which then has a fake GPU of its own, and is its libcuda and libcudart too.

package main

import "C"

import (
	"unsafe"

	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu"
)

var fake gputest.Fake

func init() {
	if !remotegpu.Wanted() {
		fake.NewStream(false) // CUDA keeps the handles 1 and 2 for its default streams
		fake.NewStream(false)
		if err := devices.Adopt(&fake); err != nil {
			panic(err)
		}
	}
}

const cudaInvalid, cudaNotSupported = 1, 801

func cudaResult(err error) C.int {
	if err != nil {
		return cudaInvalid
	}
	return 0
}

func onFake(p unsafe.Pointer) bool {
	found, _ := fake.Find(uintptr(p))
	return found.Size > 0
}

//export cudaMalloc
func cudaMalloc(out *uintptr, bytes C.size_t) C.int {
	p, err := fake.Alloc(int(bytes))
	*out = p
	return cudaResult(err)
}

//export cudaStreamCreateWithFlags
func cudaStreamCreateWithFlags(out *uintptr) C.int {
	s, err := fake.NewStream(false)
	*out = uintptr(s)
	return cudaResult(err)
}

//export cudaStreamSynchronize
func cudaStreamSynchronize(s uintptr) C.int { return cudaResult(fake.Sync(driver.Stream(s))) }

//export cudaMemcpyAsync
func cudaMemcpyAsync(dst, src unsafe.Pointer, bytes C.size_t, kind C.int, s uintptr) C.int {
	if onFake(dst) {
		return cudaResult(fake.Upload(driver.Stream(s), uintptr(dst), unsafe.Slice((*byte)(src), bytes)))
	}
	return cudaResult(fake.Download(driver.Stream(s), unsafe.Slice((*byte)(dst), bytes), uintptr(src)))
}

//export cuInit
func cuInit() C.int { return 0 }

//export cuDeviceGetCount
func cuDeviceGetCount(out *C.int) C.int { *out = 1; return 0 }

//export cuCtxGetDevice
func cuCtxGetDevice(out *C.int) C.int { *out = 0; return 0 }

// libnccl asks for the type of the memory first.
//
//export cuPointerGetAttributes
func cuPointerGetAttributes(count C.uint, which *C.int, out **C.int, p unsafe.Pointer) C.int {
	const deviceMemory = 2
	if onFake(p) {
		**out = deviceMemory
	}
	return 0
}

// libnccl looks the rest up, but calls them only for host memory, or for a group on several streams.

//export cuStreamIsCapturing
func cuStreamIsCapturing() C.int { return cudaNotSupported }

//export cuDevicePrimaryCtxRetain
func cuDevicePrimaryCtxRetain() C.int { return cudaNotSupported }

//export cuCtxPushCurrent_v2
func cuCtxPushCurrent_v2() C.int { return cudaNotSupported }

//export cuCtxPopCurrent_v2
func cuCtxPopCurrent_v2() C.int { return cudaNotSupported }

//export cuEventCreate
func cuEventCreate() C.int { return cudaNotSupported }

//export cuEventRecord
func cuEventRecord() C.int { return cudaNotSupported }

//export cuStreamWaitEvent
func cuStreamWaitEvent() C.int { return cudaNotSupported }

//export cuEventDestroy_v2
func cuEventDestroy_v2() C.int { return cudaNotSupported }
