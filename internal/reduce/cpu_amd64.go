package reduce

import (
	"math"
	"slices"

	"golang.org/x/sys/cpu"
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

// Each is true of that and later processors of AMD's.
var (
	isZen4 = isAMD() && cpu.X86.HasAVX512F
	isZen5 = isZen4 && family() >= 0x1A
)

// onlyZen3 goes by the model, since Zen 4 has the same family and a virtual machine may hide its AVX-512.
var onlyZen3 = isAMD() && family() == 0x19 && slices.Contains([]uint32{0, 2, 4, 5}, signature>>16&0xF)

// Each leaf is read once, since CPUID traps in a virtual machine.
var (
	_, vendor, _           = cpuid(0)
	signature, _, features = cpuid(1)
)

func isAMD() bool   { return vendor == 0x68747541 } // "Auth", of AuthenticAMD
func hasF16C() bool { return features&(1<<29) != 0 }
func family() int   { return int(signature>>8&0xF + signature>>20&0xFF) }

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
	t.streamPair()
	foldAVX2(t)
}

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

func cpuid(leaf uint32) (a, b, c uint32)
