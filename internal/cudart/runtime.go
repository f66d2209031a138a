//go:build linux

// Package cudart is the CUDA runtime, for a GPU that another host lends. Its callers are libnccl, and the stand-ins for
// NVIDIA's runtime, driver and libraries.
//
// The server runs plain streams, events and kernels on plain memory. The rest of CUDA's behaviour is made here: the
// default stream's order among the others, graphs, and host memory that kernels use. A call that this side can
// judge alone is queued without a round trip.
package cudart

import (
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A Thread is a thread of the program, during one call.
type Thread struct {
	ID uintptr // differs among living threads
	// Device and CaptureMode start at zero, and last as long as the thread.
	Device, CaptureMode *int32
	// Run calls a C function of the program. Any goroutine may use it, also after the call.
	Run func(function uintptr, args [3]uintptr)
}

// state is all that the process has made. A call holds the lock, except while it waits for a stream.
var state = struct {
	sync.Mutex
	devices    map[int]*device
	pinned     []*pinned // by address
	lastHandle uintptr
	streams    table[*stream]
	events     table[*event]
	graphs     table[graph]
	instances  table[*instance]
	captures   map[*capture]bool

	modules          table[*module]
	functions        table[*kernel]
	descriptors      table[*descriptor]
	libraryFunctions map[uintptr]*library.Function
}{
	devices:    map[int]*device{},
	lastHandle: 0xff, // the default streams have small numbers
	streams:    table[*stream]{},
	events:     table[*event]{},
	graphs:     table[graph]{},
	instances:  table[*instance]{},
	captures:   map[*capture]bool{},

	modules:          table[*module]{},
	functions:        table[*kernel]{},
	descriptors:      table[*descriptor]{},
	libraryFunctions: map[uintptr]*library.Function{},
}

// unlocked lets other threads make calls during fn, which may be waiting for them.
func unlocked(fn func() error) error {
	state.Unlock()
	defer state.Lock()
	return fn()
}

// A table holds what the program has handles for. No handle is used twice, in any table.
type table[T any] map[uintptr]T

func (t table[T]) add(v T) uintptr {
	state.lastHandle++
	t[state.lastHandle] = v
	return state.lastHandle
}

func (t table[T]) get(what string, handle uintptr) (T, error) {
	v, ok := t[handle]
	if !ok {
		return v, invalidHandle.errorf("%#x is no %s, or has been destroyed", handle, what)
	}
	return v, nil
}

// A code is a cudaError_t. The driver's results, which the server passes on, have the same numbers.
type code int

const (
	invalidValue       code = 1
	outOfMemory        code = 2
	invalidPitch       code = 12
	invalidDirection   code = 21
	unavailable        code = 46
	noDevice           code = 100
	invalidDevice      code = 101
	fileNotFound       code = 301
	invalidHandle      code = 400
	illegalState       code = 401
	notReady           code = 600
	alreadyRegistered  code = 712
	notRegistered      code = 713
	launchFailure      code = 719
	cooperativeTooBig  code = 720
	notSupported       code = 801
	captureUnsupported code = 900
	captureInvalidated code = 901
	captureMerge       code = 902
	captureUnmatched   code = 903
	captureUnjoined    code = 904
	captureIsolation   code = 905
	captureImplicit    code = 906
	capturedEvent      code = 907
	captureWrongThread code = 908
	invalidCluster     code = 912
)

type codedError struct {
	code code
	error
}

func (e codedError) Unwrap() error { return e.error }

func (c code) errorf(format string, args ...any) error {
	return codedError{c, fmt.Errorf(format, args...)}
}

var errNotReady = notReady.errorf("the work has not finished")

// Code returns the cudaError_t of an error. One that is not CUDA's is the loss of the server.
func Code(err error) int {
	if err == nil {
		return 0
	} else if e, ok := errors.AsType[codedError](err); ok {
		return int(e.code)
	} else if e, ok := errors.AsType[*remotegpu.Error](err); ok {
		return int(e.Code)
	}
	return int(unavailable)
}
