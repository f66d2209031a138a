package reduce

import (
	"unsafe"

	"github.com/tutti/tutti/internal/elem"
)

// isPair reports whether addPair can do the task. With all addresses in registers, it is about 10%
// faster than the general kernel on an EPYC 7003, and level with a bare C loop.
func (t *task) isPair() bool {
	return t.typ == elem.Float32 && t.op == elem.Sum && t.divisor == 0 && !t.stream &&
		len(t.srcs) == 2 && len(t.dsts) <= 2 && t.from < t.to
}

// takesPair reports whether a sum of n float32 is short, or would be one call of addPair anyway, so that Fold should
// make no task. That takes 8 bytes from 29 ns to 8 on an EPYC 7003.
func takesPair(dst []byte, n int) bool {
	return active != plainGo && (uint(n-1) < 2048 || uint(n-1) < maxStep/2/4 && prefersPair() && toLine(dst) == 0)
}

func prefersPair() bool { return active == avx2 || unfetched > 0 }

// sumPair is addPair, with as much as pays left to a kernel for two results.
func sumPair(dst, dst2, a, b *byte, size int) {
	done := 0
	switch third := thirdOf(size); {
	case size < minWide || dst == dst2:
	case third > 0 && inStep(dst, dst2) && inStep(dst, a) && inStep(dst, b):
		addThirds(dst, dst2, a, b, third)
		done = 3 * third
	case goesWide && active == avx512:
		done = addWide(dst, dst2, a, b, size&^(wideBlock-1))
	}
	if rest := func(p *byte) *byte { return (*byte)(unsafe.Add(unsafe.Pointer(p), done)) }; done < size {
		addPair(rest(dst), rest(dst2), rest(a), rest(b), size-done)
	}
}

// addPair adds size bytes, not 0, of float32 at a and b into two destinations, which may be one.
//
//go:noescape
func addPair(dst, dst2, a, b *byte, size int)

// streamPair does the whole blocks of a sum of two floats into two streamed destinations, and advances t.from. The
// general kernel reads its task and lists in each round, and those loads wait for unrelated non-temporal stores.
func (t *task) streamPair() {
	const block = 128
	if !t.stream || t.reread || t.op != elem.Sum || t.divisor != 0 || t.wide || len(t.srcs) != 2 || len(t.dsts) != 2 ||
		t.srcs[0].Wide || t.srcs[1].Wide {
		return
	}
	at, size := t.from, (t.to-t.from)&^(block-1)
	if size == 0 || toLine(t.dsts[0][at:]) != 0 || toLine(t.dsts[1][at:]) != 0 {
		return
	}
	dst, dst2, a, b := &t.dsts[0][at], &t.dsts[1][at], &t.srcs[0].Data[at], &t.srcs[1].Data[at]
	switch t.typ {
	case elem.Float32:
		streamPairFloat32(dst, dst2, a, b, size)
	case elem.Float16:
		streamPairFloat16(dst, dst2, a, b, size)
	case elem.BFloat16:
		streamPairBFloat16(dst, dst2, a, b, size)
	default:
		return
	}
	t.from += size
}

//go:noescape
func streamPairFloat32(dst, dst2, a, b *byte, size int)

//go:noescape
func streamPairFloat16(dst, dst2, a, b *byte, size int)

//go:noescape
func streamPairBFloat16(dst, dst2, a, b *byte, size int)
