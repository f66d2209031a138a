package reduce

import "golang.org/x/sys/cpu"

// minAVX512 is the length in bytes below which a second call, for the tail, costs more than the
// wider registers save.
const minAVX512 = 1024

// supported lists this processor's instruction sets, the best first.
func supported() []instructionSet {
	x := &cpu.X86
	switch {
	case !x.HasAVX2 || !hasF16C():
		return []instructionSet{plainGo}
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL:
		return []instructionSet{avx512, avx2, plainGo}
	}
	return []instructionSet{avx2, plainGo}
}

// run does the task in one go. The AVX-512 kernels do only whole blocks, and divide no integers;
// they advance t.from, and AVX2 does the rest.
func (t *task) run() {
	if active == avx512 && t.to-t.from >= minAVX512 && (t.divisor == 0 || t.typ.Float()) {
		if foldAVX512(t); t.from == t.to {
			return
		}
	}
	foldAVX2(t)
}

// takesPair reports whether addPair should do a sum of n float32. It is for what fits the first
// cache, where walking lists of operands shows: it takes 8 bytes from 29 ns to 8 on an EPYC 7003.
func takesPair(n int) bool { return uint(n-1) < 2048 && active != plainGo }

// addPair adds size bytes of float32 at a and b into two destinations, which may be one.
//
//go:noescape
func addPair(dst, dst2, a, b *byte, size int)

// Pause tells the processor that the caller is in a spin loop.
func Pause()

func hasF16C() bool
