package reduce

import "github.com/tutti/tutti/internal/elem"

// takesPair reports whether a sum of n float32 is so short that Fold should make no task. Without it, an all-reduce
// of 8 B in the training loop takes nearly a fifth longer on an EPYC 7003.
func takesPair(n int) bool { return active != plainGo && uint(n-1) < 2048 }

// addPair adds size bytes, not 0, of float32 at a and b into two destinations, which may be one.
//
//go:noescape
func addPair(dst, dst2, a, b *byte, size int)

// streamPair does the whole blocks of a sum of two floats into two streamed destinations, and advances t.from. The
// general kernel reads its task and lists in each round, and those loads wait for unrelated non-temporal stores:
// an all-reduce of 16 MiB of Alloc memory then takes a quarter longer in the training loop.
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
