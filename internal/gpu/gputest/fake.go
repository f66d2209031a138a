//go:build linux && !tutti_static

// Package gputest gives tests a GPU: the real one if there is one, and otherwise a fake that is made of host memory.
// Only tests import it.
package gputest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A Fake is a driver whose streams are goroutines. Other processes can map its memory, as with a real GPU. Work that
// strays outside an allocation, a mapping or pinned memory is a fault, after which nothing runs.
type Fake struct {
	// OneQueue puts all streams but the urgent ones in one hardware queue, where a wait holds up all later work.
	// A real GPU has eight.
	OneQueue bool
	// ClockRate is how many times too fast the clock of kernels runs, unless it is zero.
	ClockRate int

	freeing sync.Mutex // held while a call waits for all streams, as NVIDIA's driver holds its lock

	mu       sync.Mutex
	blocks   []*block
	lastID   uint64
	streams  []*queue
	shared   *queue
	standard queue // the default stream
	names    []string
	captures map[driver.Stream]*fakeGraph
	graphs   []*fakeGraph
	waiting  sync.Map // for a stream whose latest kernel waits beside its hardware queue, a channel that closes after it
	fault    atomic.Pointer[error]
}

type block struct {
	mem     []byte
	id      uint64
	file    *os.File // of an allocation
	foreign bool
	unknown bool // to Find, as a graph's own memory is during the capture
}

type queue struct {
	sync.Mutex
	work    []func()
	running bool
}

func (f *Fake) Info() driver.Info {
	return driver.Info{Name: "fake", UUID: [16]byte{1}, Multiprocessors: 2, Version: 12000}
}

func (f *Fake) Err() error {
	if fault := f.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// Fault stops the GPU, as a bad kernel does.
func (f *Fake) Fault(err error) { f.fault.CompareAndSwap(nil, &err) }

// Blocks returns how many allocations, mappings and runs of pinned memory there are.
func (f *Fake) Blocks() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.blocks)
}

// Holdings returns the bytes of all those, and how many streams have been made.
func (f *Fake) Holdings() (bytes, streams int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.blocks {
		bytes += len(b.mem)
	}
	return bytes, len(f.streams)
}

// Allocated returns the bytes of the allocations alone.
func (f *Fake) Allocated() (bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.blocks {
		if b.file != nil {
			bytes += len(b.mem)
		}
	}
	return bytes
}

func (f *Fake) add(mem []byte, file *os.File) driver.Ptr {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastID++
	f.blocks = append(f.blocks, &block{mem: mem, id: f.lastID, file: file})
	return buffer.Address(mem)
}

func (f *Fake) find(p driver.Ptr, remove bool) *block {
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, b := range f.blocks {
		if p-buffer.Address(b.mem) < uintptr(len(b.mem)) {
			if remove {
				f.blocks = slices.Delete(f.blocks, i, i+1)
			}
			return b
		}
	}
	return nil
}

// Bytes returns the memory at p, for work that is running.
func (f *Fake) Bytes(p driver.Ptr, n int) []byte {
	if b := f.find(p, false); b != nil && int(p-buffer.Address(b.mem))+n <= len(b.mem) {
		return b.mem[p-buffer.Address(b.mem):][:n]
	}
	f.Fault(fmt.Errorf("an illegal memory access of %d bytes at %#x", n, p))
	return make([]byte, n)
}

// Word returns the word at p, for work that is running.
func (f *Fake) Word(p driver.Ptr) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&f.Bytes(p, 8)[0]))
}

// reach polls until the word at p is at least value, or the GPU has stopped, and returns the word.
func (f *Fake) reach(p driver.Ptr, value uint64) uint64 {
	for i := 0; ; i++ {
		if v := f.Word(p).Load(); v >= value || f.Err() != nil {
			return v
		}
		pause(i)
	}
}

func pause(polls int) {
	nap := unix.NsecToTimespec(int64(time.Duration(min(polls, 500)) * time.Microsecond))
	_ = unix.Nanosleep(&nap, nil)
}

func (f *Fake) Alloc(bytes int) (driver.Ptr, error) {
	if bytes > 1<<36 {
		return 0, driver.ErrNoRoom
	}
	fd, err := unix.MemfdCreate("gpu", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	file := os.NewFile(uintptr(fd), "gpu")
	if err := file.Truncate(int64(bytes)); err != nil {
		return 0, err
	}
	mem, err := unix.Mmap(fd, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	return f.add(mem, file), nil
}

// remove takes a block away, once all streams are idle. Only Flags can be queued meanwhile.
func (f *Fake) remove(p driver.Ptr) *block {
	f.freeing.Lock()
	defer f.freeing.Unlock()
	f.mu.Lock()
	streams := len(f.streams)
	f.mu.Unlock()
	for s := range driver.Stream(streams + 1) {
		_ = f.Sync(s) // a fault ends the wait too
	}
	return f.find(p, true)
}

func (f *Fake) Free(p driver.Ptr) error {
	b := f.remove(p)
	if b == nil {
		return errors.New("invalid value")
	} else if b.file != nil {
		b.file.Close()
	}
	return unix.Munmap(b.mem)
}

func (f *Fake) Pin(b []byte) (driver.Ptr, error) { return f.add(b, nil), nil }

func (f *Fake) Unpin(b []byte) error {
	if f.remove(buffer.Address(b)) == nil {
		return errors.New("host memory not registered")
	}
	return nil
}

func (f *Fake) Find(p driver.Ptr) (driver.Allocation, error) {
	b := f.find(p, false)
	if b == nil || b.unknown {
		return driver.Allocation{}, nil
	}
	return driver.Allocation{ID: b.id, Base: buffer.Address(b.mem), Size: len(b.mem), Exportable: b.file != nil && !b.foreign, Foreign: b.foreign}, nil
}

func (f *Fake) Export(base driver.Ptr) (driver.Handle, error) {
	b := f.find(base, false)
	return driver.Handle{uint64(os.Getpid()), uint64(b.file.Fd()), uint64(len(b.mem))}, nil
}

func (f *Fake) Map(h *driver.Handle) (driver.Ptr, error) {
	if int(h[0]) == os.Getpid() {
		return 0, errors.New("a process cannot map its own memory")
	}
	file, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/%d", h[0], h[1]), os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	mem, err := unix.Mmap(int(file.Fd()), 0, int(h[2]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	return f.add(mem, nil), nil
}

func (f *Fake) Unmap(p driver.Ptr) error { return f.Free(p) }
func (f *Fake) Reach(int) error          { return nil }

func (f *Fake) NewStream(urgent bool) (driver.Stream, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	q := new(queue)
	if f.OneQueue && !urgent {
		if f.shared == nil {
			f.shared = q
		}
		q = f.shared
	}
	f.streams = append(f.streams, q)
	return driver.Stream(len(f.streams)), nil
}

func (f *Fake) CloseStream(driver.Stream) error { return nil }

func (f *Fake) queue(s driver.Stream) *queue {
	f.mu.Lock()
	defer f.mu.Unlock()
	if s == 0 {
		return &f.standard
	}
	return f.streams[s-1]
}

// run queues work that is skipped after a fault.
func (f *Fake) run(s driver.Stream, work func()) error {
	f.freeing.Lock()
	defer f.freeing.Unlock()
	return f.runUnlocked(s, work)
}

func (f *Fake) runUnlocked(s driver.Stream, work func()) error {
	if g := f.captureOf(s); g != nil {
		g.nodes = append(g.nodes, func() func() { return work })
		return nil
	}
	f.queue(s).add(func() {
		if f.join(s); f.Err() == nil {
			work()
		}
	})
	return f.Err()
}

// beside lets the other streams of a hardware queue pass a kernel, until its own stream has more work.
func (f *Fake) beside(s driver.Stream, kernel func()) {
	done := make(chan struct{})
	f.waiting.Store(s, done)
	go func() { kernel(); close(done) }()
}

func (f *Fake) join(s driver.Stream) {
	if done, ok := f.waiting.LoadAndDelete(s); ok {
		<-done.(chan struct{})
	}
}

func (q *queue) add(work func()) {
	q.Lock()
	defer q.Unlock()
	if q.work = append(q.work, work); !q.running {
		q.running = true
		go q.drain()
	}
}

func (q *queue) drain() {
	q.Lock()
	defer q.Unlock()
	for ; len(q.work) > 0; q.Lock() {
		work := q.work[0]
		q.work = q.work[1:]
		q.Unlock()
		work()
	}
	q.running = false
}

func (f *Fake) Sync(s driver.Stream) error {
	done := make(chan struct{})
	f.queue(s).add(func() { f.join(s); close(done) })
	<-done
	return f.Err()
}

func (f *Fake) Capturing(s driver.Stream) (bool, error) { return f.captureOf(s) != nil, nil }

func (f *Fake) Zero(s driver.Stream, p driver.Ptr, bytes int) error {
	return f.run(s, func() { clear(f.Bytes(p, bytes)) })
}

func (f *Fake) Copy(s driver.Stream, dst, src driver.Ptr, bytes int) error {
	return f.run(s, func() { copy(f.Bytes(dst, bytes), f.Bytes(src, bytes)) })
}

func (f *Fake) Upload(s driver.Stream, dst driver.Ptr, src []byte) error {
	return errors.Join(f.run(s, func() { copy(f.Bytes(dst, len(src)), src) }), f.Sync(s))
}

func (f *Fake) Download(s driver.Stream, dst []byte, src driver.Ptr) error {
	return errors.Join(f.run(s, func() { copy(dst, f.Bytes(src, len(dst))) }), f.Sync(s))
}

func (f *Fake) Flags(s driver.Stream, ops []driver.FlagOp) error {
	ops = slices.Clone(ops)
	return f.runUnlocked(s, func() {
		for _, op := range ops {
			if op.Wait {
				f.reach(op.Flag, op.Value)
			} else if f.Err() == nil {
				f.Word(op.Flag).Store(op.Value)
			}
		}
	})
}

func (f *Fake) Load([]byte) (driver.Module, error) { return 1, nil }
func (f *Fake) Unload(driver.Module) error         { return nil }

func (f *Fake) Function(_ driver.Module, name string) (driver.Function, error) {
	if kernelNamed(name) == nil {
		return 0, errors.New("named symbol not found")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.names = append(f.names, name)
	return driver.Function(len(f.names)), nil
}

func (f *Fake) Launch(s driver.Stream, fn driver.Function, grid driver.Grid, params []byte) error {
	f.mu.Lock()
	name := f.names[fn-1]
	f.mu.Unlock()
	params = append(make([]byte, 0, len(params)+8), params...)
	if f.OneQueue && name == kernels.TransferName && f.captureOf(s) == nil {
		return f.run(s, func() { f.beside(s, func() { transfer(f, name, grid, params) }) })
	}
	return f.run(s, func() { kernelNamed(name)(f, name, grid, params) })
}
