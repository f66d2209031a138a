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

//go:generate go run -C gen .

import "github.com/tutti/tutti/internal/elem"

// A Spec says what [Fold] computes and how it stores the result.
type Spec struct {
	Type   elem.Type
	Op     elem.Op
	Divide int  // Avg: divide the result by this; 0 for a partial result
	Wide   bool // the destinations have Type.Partial(Op)
	Stream bool // non-temporal stores; fenced before Fold returns
	Reread bool // the destinations after the first are about to be read, so Stream spares them
}

// Fence orders earlier non-temporal stores before all later stores.
func Fence() { fence() }

// A Source is one operand of [Fold].
type Source struct {
	Data []byte
	Wide bool // the elements have Type.Partial(Op)
}

// An instructionSet is a family of kernels.
type instructionSet uint8

const (
	plainGo instructionSet = iota
	avx2
	avx512
	neon
)

// active is the best of the sets that this processor has. Only tests change it.
var active = supported()[0]

func (s instructionSet) String() string {
	return [...]string{plainGo: "go", avx2: "avx2", avx512: "avx512", neon: "neon"}[s]
}

// InstructionSet names the kernels in use: "avx512", "avx2", "neon" or "go".
func InstructionSet() string { return active.String() }

// Fold reduces n elements of srcs, which must not be empty, into every one of dsts, in one pass.
// The memory may have any alignment. A source may be exactly a destination of the same width.
// Fold allocates nothing, and none of its arguments escape.
//
// Non-temporal stores need whole cache lines, so they go to those destinations that lie in their
// lines as the first one does; any other is written through the cache.
func Fold(spec Spec, dsts [][]byte, srcs []Source, n int) {
	if spec.Type == elem.Float32 && spec.Op == elem.Sum && len(srcs) == 2 && !spec.Stream && uint(len(dsts)-1) < 2 && takesPair(n) {
		addPair(start(dsts[0], 4*n), start(dsts[len(dsts)-1], 4*n), start(srcs[0].Data, 4*n), start(srcs[1].Data, 4*n), 4*n)
		return
	}
	fold(&spec, dsts, srcs, n)
}

// start returns the address of b, and panics unless it has size bytes, which is not 0.
func start(b []byte, size int) *byte {
	_ = b[size-1]
	return &b[0]
}

func fold(spec *Spec, dsts [][]byte, srcs []Source, n int) {
	var t task
	t.dsts, t.srcs, t.typ, t.op, t.to = dsts, srcs, spec.Type, spec.Op, n*spec.Type.Size()
	if active == plainGo || !t.prepare(spec) {
		foldGo(*spec, dsts, srcs, n)
		return
	}
	t.checkLengths()
	switch {
	case len(dsts) == 0:
	case t.to <= minStep && !spec.Stream:
		t.run()
	default:
		t.reread = spec.Reread
		t.runInSteps(spec.Stream)
	}
}
