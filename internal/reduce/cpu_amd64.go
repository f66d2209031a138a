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

// minVectorCopy is the length below which Go's own copy is as fast.
const minVectorCopy = 1024

// Copy copies src to the start of dst, which it must not overlap partly. With stream set, it uses
// non-temporal stores, and fences them.
func Copy(dst, src []byte, stream bool) {
	dst = dst[:len(src):len(dst)]
	if len(src) < minVectorCopy || active == plainGo {
		copy(dst, src)
		return
	}
	at := toLine(dst)
	if at > 0 {
		copy(dst[:at], src)
	}
	for len(src)-at >= copyBlock {
		n := min(len(src)-at, maxStep) &^ (copyBlock - 1)
		copyStep(&dst[at], &src[at], n, stream)
		at += n
	}
	if at < len(src) {
		copy(dst[at:], src[at:])
	}
	if stream {
		fence()
	}
}

const copyBlock = 128

// copyStep copies n bytes, a multiple of copyBlock, to the start of a cache line. Its entry is
// where the scheduler can preempt a long Copy.
//
//go:noinline
func copyStep(dst, src *byte, n int, stream bool) {
	if stream {
		copyStreaming(dst, src, n)
	} else {
		copyCached(dst, src, n)
	}
}

// Pause tells the processor that the caller is in a spin loop.
func Pause()

//go:noescape
func copyCached(dst, src *byte, n int)

//go:noescape
func copyStreaming(dst, src *byte, n int)

// fence orders earlier non-temporal stores before all later stores.
func fence()

func hasF16C() bool
