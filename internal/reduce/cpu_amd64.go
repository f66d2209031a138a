package reduce

import (
	"math"

	"golang.org/x/sys/cpu"

	"github.com/tutti/tutti/internal/elem"
)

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

// isZen4 is true of that and later processors of AMD's, which are those with AVX-512.
var isZen4 = isAMD() && cpu.X86.HasAVX512F

// unfetched is how many more bytes at the end of a fold get no software prefetch: none, or all. Zen 4 does better by
// itself. With addPair too, an all-reduce of 1 MiB then takes 8% less time within a chiplet, and 30% less between two.
var unfetched = func() int {
	if isZen4 {
		return math.MaxInt32
	}
	return 0
}()

// run does the task in one go. The AVX-512 kernels do only whole blocks, and divide no integers;
// they advance t.from, and AVX2 does the rest.
func (t *task) run() {
	if prefersPair() && t.isPair() {
		at := t.from
		addPair(&t.dsts[0][at], &t.dsts[len(t.dsts)-1][at], &t.srcs[0].Data[at], &t.srcs[1].Data[at], t.to-at)
		return
	}
	if active == avx512 && t.to-t.from >= minAVX512 && (t.divisor == 0 || t.typ.Float()) {
		if foldAVX512(t); t.from == t.to {
			return
		}
	}
	foldAVX2(t)
}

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

// addPair adds size bytes, not 0, of float32 at a and b into two destinations, which may be one.
//
//go:noescape
func addPair(dst, dst2, a, b *byte, size int)

// Prefetch brings the start of p into the core's first cache: a use for the time until a peer answers.
func Prefetch(p []byte) {
	const room = 16 << 10 // half of that cache, since as much again will be copied to or from
	if len(p) > 0 {
		prefetch(&p[0], min(len(p), room))
	}
}

//go:noescape
func prefetch(p *byte, n int)

// Pause tells the processor that the caller is in a spin loop.
func Pause()

func isAMD() bool

func hasF16C() bool
