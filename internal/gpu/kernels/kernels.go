// Package kernels holds the GPU code of the collectives, and packs its launches.
package kernels

import (
	_ "embed"
	"unsafe"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
)

//go:generate ../../../scripts/ptx fold.cu
//go:embed fold.ptx
var ptx []byte

// Names lists the kernels of fold.cu.
var Names = [...]string{
	"fold_copy", "fold_int8", "fold_int16", "fold_int32", "fold_int64",
	"fold_float16", "fold_bfloat16", "fold_float32", "fold_float64", "fold_mixed",
}

// Indices into Names.
const (
	foldCopy  = 0
	foldMixed = 9
)

var kernelOf = [elem.LastType + 1]int{
	elem.Int8: 1, elem.Uint8: 1, elem.Int16: 2, elem.Int32: 3, elem.Uint32: 3, elem.Int64: 4, elem.Uint64: 4,
	elem.Float16: 5, elem.BFloat16: 6, elem.Float32: 7, elem.Float64: 8,
	elem.Float8E4M3: foldMixed, elem.Float8E5M2: foldMixed,
}

// The threads of a block. A bounded grid has large ones, to keep enough loads in flight.
const threads, boundedThreads = 256, 768

// blocksPerMultiprocessor bounds a grid; threads then loop. On an H100, an all-reduce of 256 MiB took 419 µs with 6,
// 408 with 32, and 393 with no loop.
const blocksPerMultiprocessor = 512

// An AbortFlag is a word of GPU memory. Once it holds Key, the kernels that were queued with it do nothing.
type AbortFlag struct {
	Addr driver.Ptr
	Key  uint64
}

// Work is the parameter of every kernel, as fold.cu declares it.
type Work struct {
	AbortFlag             AbortFlag
	Divide                uint32
	Sources, Destinations uint16
	In, Out               elem.Type
	Op                    elem.Op
	Signed, Scalar        bool
	Barrier               Barrier
	Ending                Ending
	Words                 [113]uintptr // for each move: its count, its sources, its destinations
}

// A Set is the kernels, loaded on one GPU.
type Set struct {
	driver    driver.Driver
	functions [len(Names)]driver.Function
	transfer  driver.Function
	maxBlocks int
}

// Load loads every kernel now, because loading one later would wait for streams that wait for it.
func Load(d driver.Driver) (*Set, error) {
	module, err := d.Load(ptx)
	s := &Set{driver: d, maxBlocks: d.Info().Multiprocessors * blocksPerMultiprocessor}
	for i := 0; i < len(Names) && err == nil; i++ {
		s.functions[i], err = d.Function(module, Names[i])
	}
	return s, err
}

// A Spec says how sources of type In become destinations of type Out. The two differ only where one is the other's
// Partial. Without an Op, the one source is copied.
type Spec struct {
	In, Out elem.Type
	Op      elem.Op
	Divide  int  // the result is divided by this, unless it is zero
	Scalar  bool // the second source is one element, repeated to fill ScalarBytes
}

// Bytes is the Spec of a plain copy.
var Bytes = Spec{In: elem.Uint8, Out: elem.Uint8}

// ScalarBytes is the size of a scalar source.
const ScalarBytes = 16

// A Batch gathers moves into as few launches as their parameters allow.
type Batch struct {
	set     *Set
	stream  driver.Stream
	kernel  int
	scale   int // the kernel's elements in one of the caller's
	chunk   int // the kernel's elements that a thread takes at once
	bound   int
	moves   int
	longest int
	err     error
	work    Work
}

// Begin starts a batch on a stream.
func (b *Batch) Begin(set *Set, stream driver.Stream, spec Spec, abort AbortFlag) {
	b.set, b.stream, b.bound, b.moves, b.longest, b.err = set, stream, 0, 0, 0, nil
	if spec.In == elem.Bool {
		spec = boolAsBytes(spec)
	}
	b.kernel, b.scale, b.chunk = kernelOf[spec.In], 1, 16/spec.In.Size()
	switch {
	case spec.Op == 0:
		b.kernel, b.scale, b.chunk = foldCopy, spec.In.Size(), 16
	case spec.In != spec.Out || b.kernel == foldMixed:
		b.kernel, b.chunk = foldMixed, 4
	}
	w := &b.work
	w.AbortFlag, w.Divide, w.In, w.Out, w.Op = abort, uint32(spec.Divide), spec.In, spec.Out, spec.Op
	w.Barrier, w.Ending, w.Scalar = Barrier{}, Ending{}, spec.Scalar
	w.Signed = spec.In == elem.Int8 || spec.In == elem.Int16 || spec.In == elem.Int32 || spec.In == elem.Int64
}

// Bound limits each launch to so many blocks, and so multiprocessors, unless that is zero.
func (b *Batch) Bound(blocks int) { b.bound = blocks }

func boolAsBytes(spec Spec) Spec {
	spec.In, spec.Out = elem.Uint8, elem.Uint8
	switch spec.Op {
	case elem.Sum:
		spec.Op = elem.Max
	case elem.Prod:
		spec.Op = elem.Min
	}
	return spec
}

// Add folds count elements of srcs, in their order, into each of dsts. Moves of a batch run in any order.
func (b *Batch) Add(dsts, srcs []driver.Ptr, count int) {
	if count == 0 || len(dsts) == 0 {
		return
	}
	w, size := &b.work, 1+len(srcs)+len(dsts)
	fits := int(w.Sources) == len(srcs) && int(w.Destinations) == len(dsts) && (b.moves+1)*size <= len(w.Words)
	if b.moves > 0 && (!fits || b.moves == b.bound) {
		b.launch()
	}
	w.Sources, w.Destinations = uint16(len(srcs)), uint16(len(dsts))
	move := w.Words[b.moves*size:]
	move[0] = uintptr(count * b.scale)
	copy(move[1:], srcs)
	copy(move[1+len(srcs):], dsts)
	b.moves, b.longest = b.moves+1, max(b.longest, count*b.scale)
}

// End launches what is left, and returns the first error of the batch.
func (b *Batch) End() error {
	if b.moves == 0 && b.work.Barrier.State != 0 {
		b.work.Words[0], b.moves, b.longest = 0, 1, 1
	}
	b.launch()
	return b.err
}

func (b *Batch) launch() {
	if b.moves > 0 && b.err == nil {
		threads, most := threads, b.set.maxBlocks
		if b.bound > 0 {
			most = b.bound
		}
		if b.bound > 0 && (b.longest > threads*b.chunk || int(b.work.Barrier.Bytes) > threads*16) {
			threads = boundedThreads
		}
		perBlock := threads * b.chunk
		blocks := min((b.longest+perBlock-1)/perBlock, max(most/b.moves, 1))
		grid := driver.Grid{Blocks: [3]int{blocks, b.moves}, Threads: [3]int{threads}}
		params := unsafe.Slice((*byte)(unsafe.Pointer(&b.work)), unsafe.Sizeof(b.work))
		b.err = b.set.driver.Launch(b.stream, b.set.functions[b.kernel], grid, params)
	}
	b.moves, b.longest, b.work.Barrier = 0, 0, Barrier{}
}
