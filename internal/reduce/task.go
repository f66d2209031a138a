package reduce

import (
	"math"
	"unsafe"

	"github.com/tutti/tutti/internal/elem"
)

const (
	cacheLine = 64

	// The scheduler cannot preempt assembly, so one call reads about maxStep bytes at most, but
	// minStep of each source at least.
	maxStep = 256 << 10
	minStep = 4 << 10
)

// A task is the argument of a vector kernel, which reads its fields by name.
type task struct {
	dsts     [][]byte // not empty
	srcs     []Source // not empty
	from, to int      // in bytes, of an operand that is not wide
	divisor  uint64   // 0, or what vectorDivisor returned
	typ      elem.Type
	op       elem.Op // never Avg; bitwise only on Uint8
	widens   bool    // Source.Wide makes a difference
	wide     bool    // the destinations have elements of twice the size
	stream   bool
	reread   bool // only the first destination is streamed
}

// The kernels step through the sources by a shift.
var _ [4 * unsafe.Sizeof(uintptr(0))]byte = [unsafe.Sizeof(Source{})]byte{}

// prepare puts spec in the terms that the kernels know, and reports whether one of them applies.
func (t *task) prepare(spec *Spec) bool {
	switch {
	case t.op >= elem.And:
		t.typ = elem.Uint8
	case t.typ == elem.Bool:
		t.typ, t.op = elem.Uint8, boolOp(t.op)
	case t.typ > elem.Float64:
		return false
	case t.op == elem.Avg:
		t.op = elem.Sum
		if spec.Divide > 1 {
			t.divisor = vectorDivisor(t.typ, spec.Divide)
		}
	}
	switch t.typ {
	case elem.Float16, elem.BFloat16:
		t.widens = t.op <= elem.Prod
		t.wide = t.widens && spec.Wide
	case elem.Int64, elem.Uint64:
		return t.divisor == 0 && (t.op != elem.Prod || active != neon)
	}
	return true
}

// vectorDivisor returns d, which is at least 2, in the form in which the kernels of t use it.
func vectorDivisor(t elem.Type, d int) uint64 {
	switch t {
	case elem.Int8, elem.Uint8:
		return 1<<16/uint64(d) + 1 // x/d is x times this, over 2¹⁶, for any x up to 255
	case elem.Float16, elem.BFloat16, elem.Float32:
		return uint64(math.Float32bits(float32(d)))
	}
	return math.Float64bits(float64(d))
}

// checkLengths panics where a kernel would run past a slice.
func (t *task) checkLengths() {
	narrow, wide := uint(t.to), uint(t.to)
	if t.widens {
		wide *= 2
	}
	short := len(t.srcs) == 0
	for i := range t.srcs {
		size := uint(len(t.srcs[i].Data))
		short = short || size < narrow || size < wide && t.srcs[i].Wide
	}
	for i := range t.dsts {
		size := uint(len(t.dsts[i]))
		short = short || size < narrow || size < wide && t.wide
	}
	if short {
		panic("reduce: an operand is missing or too short")
	}
}

// runInSteps runs a task of any length.
func (t *task) runInSteps(stream bool) {
	end := t.to
	if head, ok := t.head(); ok && head < end {
		if t.to = head; head > 0 {
			t.run()
		}
		t.from, t.stream = head, stream && !t.aliased()
	}
	step := max(maxStep/len(t.srcs)&^(minStep-1), minStep)
	for t.from < end {
		t.to = min(t.from+step, end)
		t.run()
		t.from = t.to
	}
	if t.stream {
		fence()
	}
}

// head returns the offset at which the first destination starts a cache line, if an element does.
// Stores that straddle lines are slow, and non-temporal ones must not.
func (t *task) head() (offset int, ok bool) {
	offset, size := toLine(t.dsts[0]), t.typ.Size()
	if t.wide {
		return offset / 2, offset&(2*size-1) == 0
	}
	return offset, offset&(size-1) == 0
}

// aliased reports whether several destinations lie just ahead of the sources within their pages.
// Loads then wait for unrelated non-temporal stores: 2 GB/s against 7 on an EPYC 7003.
func (t *task) aliased() bool {
	lead := (address(t.dsts[0]) - address(t.srcs[0].Data)) % 4096
	return len(t.dsts) > 1 && !t.reread && lead > 64 && lead < 512
}

// toLine returns the bytes from the start of b to the next start of a cache line.
func toLine(b []byte) int { return int(-address(b) % cacheLine) }

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
