// Package reduce combines and copies runs of elements in memory.
//
// Every instruction set gives the same bits as the plain Go in reference.go:
//
//   - Sources are combined strictly from left to right, and no two operations are fused.
//   - A NaN in a result is the canonical one of its type, also where there is one source only.
//   - Min and Max pass NaN on, and put −0 below +0.
//   - Floats narrower than float32 are combined in float32, and rounded once.
//   - Integers wrap. Their Avg is the wrapped sum, divided toward zero.
package reduce

import "github.com/tutti/tutti/internal/elem"

// A Spec says what [Fold] computes and how it stores the result.
type Spec struct {
	Type   elem.Type
	Op     elem.Op
	Divide int  // Avg: divide the result by this; 0 for a partial result
	Wide   bool // the destinations have Type.Partial(Op)
	Stream bool // non-temporal stores; fenced before Fold returns
}

// A Source is one operand of [Fold].
type Source struct {
	Data []byte
	Wide bool // the elements have Type.Partial(Op)
}

// Fold reduces n elements of srcs, which must not be empty, into every one of dsts, in one pass.
// The memory may have any alignment. A source may be exactly a destination of the same width.
// Fold allocates nothing, and none of its arguments escape.
func Fold(spec Spec, dsts [][]byte, srcs []Source, n int) {
	foldGo(spec, dsts, srcs, 0, n)
}

// Copy copies src to the start of dst, which it must not overlap partly. With stream set, it uses
// non-temporal stores, and fences them.
func Copy(dst, src []byte, stream bool) {
	copy(dst[:len(src)], src)
}

// InstructionSet names the kernels in use: "avx512", "avx2", "neon" or "go".
func InstructionSet() string { return "go" }

// Pause tells the processor that the caller is in a spin loop.
func Pause() {}
