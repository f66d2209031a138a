// Package driver is what tutti needs of a GPU, and NVIDIA's driver behind it, loaded without cgo.
package driver

import "errors"

// ErrNoRoom is found by errors.Is where a Free or an Unmap could help: memory has run out, or an old mapping of the
// same range is in the way.
var ErrNoRoom = errors.New("out of memory")

// A Ptr is an address that a GPU can use: in its own memory, a peer's, or pinned host memory.
type Ptr = uintptr

// Handles of the driver's objects. A Stream is a CUstream, so zero is the default stream.
type (
	Stream   uintptr
	Module   uintptr
	Function uintptr
)

// A Handle lets another process map an allocation.
type Handle [8]uint64

// Info describes a GPU.
type Info struct {
	Ordinal         int
	Name            string
	UUID            [16]byte
	Multiprocessors int
	Version         int // of the driver's CUDA: 12000 is 12.0
}

// An Allocation is the block of memory that holds some address.
type Allocation struct {
	ID         uint64 // never used twice in a process; zero if the address is unknown
	Base       Ptr
	Size       int
	Exportable bool // it is plain memory of this GPU, which peers can map
	Foreign    bool // it lies on another GPU, so only copies are sure to reach it
}

// A FlagOp writes Value to the word at Flag, or holds the stream until that word is at least Value.
type FlagOp struct {
	Wait  bool
	Flag  Ptr
	Value uint64
}

// MaxFlagOps is the most operations of one call to Flags.
const MaxFlagOps = 64

// A Grid is the shape of a launch. A dimension of zero counts as one.
type Grid struct {
	Blocks, Threads [3]int
	SharedBytes     int
}

// A Driver drives one GPU. Any goroutine may call it. Methods that take a stream queue work on it and return.
type Driver interface {
	Info() Info
	// Err reports a fault after which the GPU runs nothing more for this process.
	Err() error

	Alloc(bytes int) (Ptr, error)
	// Free may wait for all streams, and so may Unpin, Unmap and Unload.
	Free(p Ptr) error
	// Pin lets the GPU use b, which is whole pages outside the Go heap.
	Pin(b []byte) (Ptr, error)
	Unpin(b []byte) error

	Find(p Ptr) (Allocation, error)
	Export(base Ptr) (Handle, error)
	// Map opens an allocation of another process. It keeps the memory alive until Unmap.
	Map(h *Handle) (Ptr, error)
	Unmap(p Ptr) error
	// Reach lets this GPU use what this process has allocated on another.
	Reach(ordinal int) error

	// NewStream makes a stream that does not wait for the default stream.
	NewStream(urgent bool) (Stream, error)
	CloseStream(s Stream) error
	Sync(s Stream) error
	Capturing(s Stream) (bool, error)
	Zero(s Stream, p Ptr, bytes int) error
	Copy(s Stream, dst, src Ptr, bytes int) error
	// Upload and Download take any host memory, and return when the copy is complete.
	Upload(s Stream, dst Ptr, src []byte) error
	Download(s Stream, dst []byte, src Ptr) error
	Flags(s Stream, ops []FlagOp) error

	// Load takes PTX, a cubin or a fat binary.
	Load(image []byte) (Module, error)
	Unload(m Module) error
	Function(m Module, name string) (Function, error)
	// Launch takes the kernel's parameters packed as a C struct.
	Launch(s Stream, f Function, grid Grid, params []byte) error
}
