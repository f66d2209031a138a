//go:build linux && !tutti_static

package gputest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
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
	Island   int    // or, if this is set too, only within its process and each run of so many numbers
	Astray   []int  // the GPUs whose memory it seems to map, but does not reach
	Dir      string // shared by all processes of the test
}

var errNoPeerAccess = errors.New("peer access is not supported between these two devices")

func (p Pose) Info() driver.Info {
	info := p.Driver.Info()
	info.Ordinal, info.UUID[15] = p.Number, byte(p.Number)
	return info
}

func (p Pose) Reach(ordinal int) error {
	if island := max(p.Island, 1); p.Isolated && ordinal/island != p.Number/island {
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
	for _, number := range p.Astray {
		if _, err := os.Stat((Pose{Number: number, Dir: p.Dir}).mark(h)); err == nil {
			mem, err := p.Alloc(4 << 20)
			astray.Store(mem, true)
			return mem, err
		}
	}
	return p.Driver.Map(h)
}

var astray sync.Map // what Map has returned in place of a peer's memory

func (p Pose) Unmap(addr driver.Ptr) error {
	if _, ok := astray.LoadAndDelete(addr); ok {
		return p.Free(addr)
	}
	return p.Driver.Unmap(addr)
}

func (p Pose) Capture(s driver.Stream) (driver.Capture, error) {
	return p.Driver.(driver.Graphs).Capture(s)
}
func (p Pose) Watch(g driver.Graph) (func() bool, error) { return p.Driver.(driver.Graphs).Watch(g) }
func (p Pose) NewMark() (driver.Mark, error)             { return p.Driver.(driver.Graphs).NewMark() }
func (p Pose) Follow(s driver.Stream, nodes []driver.Node) error {
	return p.Driver.(driver.Graphs).Follow(s, nodes)
}

// Unexportable returns memory that other processes cannot map, as the stream-ordered allocator's. It is never freed.
// In a capture it is the graph's, which can then be launched once.
func Unexportable(t testing.TB, d driver.Driver, s driver.Stream, bytes int) driver.Ptr {
	if f, ok := d.(*Fake); ok {
		mem, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			t.Fatal(err)
		}
		p := f.add(mem, nil)
		f.find(p, false).unknown = f.captureOf(s) != nil
		return p
	}
	p := new(driver.Ptr)
	call(t, s, "cuMemAllocAsync", uintptr(unsafe.Pointer(p)), uintptr(bytes), uintptr(s))
	return *p
}

// OnAnotherGPU makes the fake's allocation at p one that copies reach, but tutti's kernels do not.
func (f *Fake) OnAnotherGPU(p driver.Ptr) { f.find(p, false).foreign = true }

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
