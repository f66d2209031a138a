package driver

// An Event marks a point in a stream.
type Event uintptr

// A Block is Rows runs of Width bytes, which start Pitch bytes apart.
type Block struct {
	Addr               Ptr
	Width, Rows, Pitch int
}

// Line returns the block of one row.
func Line(addr Ptr, bytes int) Block { return Block{addr, bytes, 1, bytes} }

// Extent returns the bytes from the start of b to its end, unless b is empty or impossible.
func (b Block) Extent() (bytes int, ok bool) {
	const most = 1 << 60
	if b.Width < 1 || b.Rows < 1 || b.Pitch < b.Width || b.Pitch > most/b.Rows {
		return 0, false
	}
	return (b.Rows-1)*b.Pitch + b.Width, true
}

// A Param is the place of one parameter among those of a kernel.
type Param struct{ Offset, Size int }

// A Runtime is a Driver with what else a GPU server needs, to stand behind a CUDA runtime.
type Runtime interface {
	Driver
	Memory() (free, total int, err error)

	Fill2D(s Stream, dst Block, value byte) error
	// Copy2D copies from a block of the same shape.
	Copy2D(s Stream, dst Block, src Ptr, srcPitch int) error

	NewEvent(timing bool) (Event, error)
	CloseEvent(e Event) error
	Record(e Event, s Stream) error
	// WaitEvent holds s until the latest Record of e so far has been reached.
	WaitEvent(s Stream, e Event) error
	SyncEvent(e Event) error
	// Elapsed returns milliseconds.
	Elapsed(from, to Event) (float32, error)

	Global(m Module, name string) (addr Ptr, bytes int, err error)
	Params(f Function) ([]Param, error)
	// FuncAttribute and SetFuncAttribute take a CUfunction_attribute.
	FuncAttribute(f Function, which int) (int, error)
	SetFuncAttribute(f Function, which, value int) error
	// Occupancy returns how many blocks of a kernel fit one multiprocessor.
	Occupancy(f Function, threads, sharedBytes int) (int, error)
	LaunchCooperative(s Stream, f Function, grid Grid, params []byte) error
}

// A Host is the GPUs that a server lends.
type Host interface {
	Count() (int, error)
	// Describe takes none of the GPU's memory. The attributes are indexed by CUdevice_attribute, and are zero where
	// the driver knows none.
	Describe(ordinal int) (info Info, attributes []int32, err error)
	Open(ordinal int) (Runtime, error)
}

// Attributes is how many attributes a GPU has.
const Attributes = 160
