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

func hasF16C() bool { return cpuFeatures()&(1<<29) != 0 }

// run does the task in one go. The AVX-512 kernels do only whole blocks, and divide no integers;
// they advance t.from, and AVX2 does the rest.
func (t *task) run() {
	if active == avx512 && t.to-t.from >= minAVX512 && (t.divisor == 0 || t.typ.Float()) {
		if foldAVX512(t); t.from == t.to {
			return
		}
	}
	t.streamPair()
	foldAVX2(t)
}

// Pause tells the processor that the caller is in a spin loop.
func Pause()

// cpuFeatures returns ECX of CPUID's leaf 1.
func cpuFeatures() uint32
