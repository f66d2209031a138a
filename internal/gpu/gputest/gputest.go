//go:build linux && !tutti_static

package gputest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// Real reports whether this host has a GPU.
func Real() bool {
	n, _ := driver.Count()
	return n > 0
}

// A Pose makes a GPU look like one of several.
type Pose struct {
	driver.Driver
	Number   int
	Isolated bool   // it has no peer access
	Dir      string // shared by all processes of the test
}

var errNoPeerAccess = errors.New("peer access is not supported between these two devices")

func (p Pose) Info() driver.Info {
	info := p.Driver.Info()
	info.Ordinal, info.UUID[15] = p.Number, byte(p.Number)
	return info
}

func (p Pose) Reach(ordinal int) error {
	if p.Isolated && ordinal != p.Number {
		return errNoPeerAccess
	}
	return nil
}

// mark returns the file that exists if the GPU with this number exported h.
func (p Pose) mark(h *driver.Handle) string {
	return filepath.Join(p.Dir, fmt.Sprintf("%d-%x", p.Number, *h))
}

func (p Pose) Export(base driver.Ptr) (driver.Handle, error) {
	h, err := p.Driver.Export(base)
	return h, errors.Join(err, os.WriteFile(p.mark(&h), nil, 0o666))
}

func (p Pose) Map(h *driver.Handle) (driver.Ptr, error) {
	if _, err := os.Stat(p.mark(h)); err != nil && p.Isolated {
		return 0, errNoPeerAccess
	}
	return p.Driver.Map(h)
}

// Unexportable returns memory that other processes cannot map, as the stream-ordered allocator's. It is never freed.
func Unexportable(t testing.TB, d driver.Driver, s driver.Stream, bytes int) driver.Ptr {
	if f, ok := d.(*Fake); ok {
		mem, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			t.Fatal(err)
		}
		return f.add(mem, nil)
	}
	p := new(driver.Ptr)
	call(t, s, "cuMemAllocAsync", uintptr(unsafe.Pointer(p)), uintptr(bytes), uintptr(s))
	return *p
}

// OnAnotherGPU makes the fake's allocation at p one that copies reach, but tutti's kernels do not.
func (f *Fake) OnAnotherGPU(p driver.Ptr) { f.find(p, false).foreign = true }

// Capture runs fn while s is being captured into a graph, in CUDA's default mode. It fails if that spoils the capture.
func Capture(t testing.TB, d driver.Driver, s driver.Stream, fn func()) {
	if f, ok := d.(*Fake); ok {
		f.queue(s).capturing = true
		fn()
		f.queue(s).capturing = false
		return
	}
	const global = 0
	runtime.LockOSThread() // such a capture must end on the thread where it began
	defer runtime.UnlockOSThread()
	graph := new(uintptr)
	call(t, s, "cuStreamBeginCapture_v2", uintptr(s), global)
	fn()
	call(t, s, "cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(graph)))
	call(t, s, "cuGraphDestroy", *graph)
}

// call calls the real driver, in the context of s.
//
//go:uintptrescapes
func call(t testing.TB, s driver.Stream, name string, args ...uintptr) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	context := new(uintptr)
	rawCall(t, "cuStreamGetCtx", uintptr(s), uintptr(unsafe.Pointer(context)))
	rawCall(t, "cuCtxSetCurrent", *context)
	defer rawCall(t, "cuCtxSetCurrent", 0)
	rawCall(t, name, args...)
}

//go:uintptrescapes
func rawCall(t testing.TB, name string, args ...uintptr) {
	lib, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		t.Fatal(err)
	}
	fn, err := purego.Dlsym(lib, name)
	if err != nil {
		t.Fatal(err)
	}
	if code, _, _ := purego.SyscallN(fn, args...); int32(code) != 0 {
		t.Fatalf("%s: CUDA error %d", name, int32(code))
	}
}
