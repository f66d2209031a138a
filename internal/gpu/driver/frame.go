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

// An Error is a failed call of the driver.
type Error struct {
	Call string
	Code int // the CUresult
	Text string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s (CUDA error %d)", e.Call, e.Text, e.Code) }

// Is serves errors.Is.
func (e *Error) Is(target error) bool {
	return target == ErrNoRoom && (e.Code == errOutOfMemory || e.Code == errAlreadyMapped)
}

func hasCode(err error, code int) bool {
	e, ok := err.(*Error)
	return ok && e.Code == code
}

// A frame is the arguments of driver calls and the memory that they point to. It lies on the heap, which does not
// move, and is reused, so a call allocates nothing. A context belongs to a thread, so the frame holds its goroutine
// on one, and leaves that thread's own context, which may be a foreign program's, as it was.
type frame struct {
	pushed   bool
	wanted   uintptr // a context that is yet to be pushed
	unusable error   // the context could not be made current
	mode     uint32  // the thread's own capture mode, while it is relaxed
	relaxed  bool
	args     [16]uintptr
	words    [6 * MaxFlagOps]uint64 // the first 16 start as zeros
	params   [maxParams + 1]byte
}

// maxParams is the most bytes that a kernel's parameters may take on every GPU and driver.
const maxParams = 4096

var frames = sync.Pool{New: func() any { return new(frame) }}

var cuCtxGetCurrent = declare("cuCtxGetCurrent")

const errInvalidContext = 201

func newFrame(context uintptr) *frame {
	f := frames.Get().(*frame)
	clear(f.words[:16])
	runtime.LockOSThread()
	f.pushed, f.unusable, f.wanted = false, nil, 0
	if context != 0 {
		f.push(context)
	}
	return f
}

// lightFrame is newFrame for calls on the path of every collective, whose stream or address names the context. On a
// thread that has none, it pushes the context only if the driver asks for one. Pushes take turns among threads: on an
// H200, three of them took four threads' launches from 8.2 µs to 10.1.
func lightFrame(context uintptr) *frame {
	f := newFrame(0)
	f.unusable = f.call(cuCtxGetCurrent, f.out(0))
	current := uintptr(f.words[0])
	if f.words[0] = 0; current == 0 {
		f.wanted = context
	} else if current != context {
		f.push(context)
	}
	return f
}

func (f *frame) push(context uintptr) {
	f.wanted = 0
	f.unusable = f.call(cuCtxPushCurrent, context)
	f.pushed = f.unusable == nil
}

// relax lets the frame allocate, free, query and wait while some stream of the process is being captured into a graph.
// By default the driver refuses that on every thread, and spoils the capture.
func (f *frame) relax() *frame {
	const relaxed = 2
	f.mode = relaxed
	f.relaxed = f.call(cuExchangeCaptureMode, uintptr(unsafe.Pointer(&f.mode))) == nil
	return f
}

func (f *frame) release() {
	if f.relaxed {
		f.call(cuExchangeCaptureMode, uintptr(unsafe.Pointer(&f.mode)))
		f.relaxed = false
	}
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
	if f.unusable != nil {
		return f.unusable
	}
	result, _, _ := purego.SyscallN(fn.addr, f.args[:copy(f.args[:], args)]...)
	code := int(int32(result))
	if code == 0 {
		return nil
	} else if code == errInvalidContext && f.wanted != 0 {
		f.push(f.wanted)
		return f.call(fn, args...)
	}
	text := new(*byte)
	purego.SyscallN(cuGetErrorString.addr, uintptr(code), uintptr(unsafe.Pointer(text)))
	return &Error{Call: fn.name, Code: code, Text: unix.BytePtrToString(*text)}
}

// address returns where b lies. Memory that reaches the driver through its interface is never on a stack.
func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
