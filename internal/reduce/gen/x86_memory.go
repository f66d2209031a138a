package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A unit is one register's worth of a source. It has one accumulator, or two for a narrow float:
// float16 keeps the lower and upper half of its elements in them, and bfloat16 the even and the
// odd ones, which takes no shuffle.

func (g *x86) units() int { return max(1, g.block/g.width) }

func (g *x86) unrolled() bool { return g.block > g.width }

func (g *x86) single() bool { return g.block < g.width }

func (g *x86) accumulators(unit int) []reg.Register {
	if g.narrow() {
		return []reg.Register{g.vec(2 * unit), g.vec(2*unit + 1)}
	}
	return []reg.Register{g.vec(unit)}
}

func (g *x86) allAccumulators() (all []reg.Register) {
	for unit := range g.units() {
		all = append(all, g.accumulators(unit)...)
	}
	return all
}

func (g *x86) vec(i int) reg.Register { return reg.Vector.Lookup(reg.Index(i), g.spec) }

// resized returns the vector register r with another width.
func resized(r reg.Register, s reg.Spec) reg.Register {
	return reg.Vector.Lookup(reg.ToPhysical(r).PhysicalIndex(), s)
}

// half returns the lower half of r.
func (g *x86) half(r reg.Register) reg.Register {
	if g.set == avx512 {
		return resized(r, reg.S256)
	}
	return resized(r, reg.S128)
}

// memory addresses the i-th register's worth of the current block.
func (g *x86) memory(i int) operand.Mem { return operand.Mem{Base: data, Disp: i * g.width} }

// constant returns 64 read-only bytes that repeat the given quadwords.
func (g *x86) constant(name string, words ...uint64) operand.Mem {
	if _, ok := g.constants[name]; !ok {
		g.constants[name] = g.StaticGlobal(name)
		g.DataAttributes(attr.RODATA | attr.NOPTR)
		for i := range 8 {
			g.AppendDatum(operand.U64(words[i%len(words)]))
		}
	}
	return g.constants[name]
}

func (g *x86) highWords() reg.Register { return g.vec(12) }
func (g *x86) wordOnes() reg.Register  { return g.vec(13) }

// loadMasks fills those two, for bfloat16. A load in the loop would wait, once in each page, for the non-temporal
// stores that have its place in theirs.
func (g *x86) loadMasks() {
	if g.element.name != "BFloat16" {
		return
	}
	g.VMOVUPS(g.constant("highWords", 0xFFFF0000_FFFF0000), g.highWords())
	g.VMOVUPS(g.constant("wordOnes", 0x0001_0001_0001_0001), g.wordOnes())
}

// indexes returns a constant of 16 doublewords.
func (g *x86) indexes(name string, at func(i uint64) uint64) operand.Mem {
	var words []uint64
	for i := uint64(0); i < 16; i += 2 {
		words = append(words, at(i)|at(i+1)<<32)
	}
	return g.constant(name, words...)
}

// ahead is the distance of prefetches in bytes. On an EPYC 7003 it was better than 512, and made
// a 1 MiB all-reduce of two cores about 10% faster than none.
const ahead = 1024

// prefetch emits a hint for each line of a block of size bytes that lies further on. It stays
// within the task, for the memory beyond may be what another core is working on.
func (g *x86) prefetch(name string, size int, hint func(disp int)) {
	g.CMPQ(offset, near)
	g.JGT(g.to(name + "_prefetched"))
	for line := 0; line < size; line += 64 {
		hint(ahead + line)
	}
	g.label(name + "_prefetched")
}

func (g *x86) prefetchSource(name string) {
	if g.unrolled() {
		g.prefetch(name, g.block, func(disp int) { g.PREFETCHT0(g.memory(0).Offset(disp)) })
	}
}

func (g *x86) prefetchDestination(prefix string, size int) {
	g.prefetch(prefix+"destination", size, func(disp int) {
		g.Instruction(&ir.Instruction{Opcode: fmt.Sprintf("PREFETCHW_DX(%d)", disp)})
	})
}

// load reads one unit of the current source into the registers of to, as accumulators hold it.
func (g *x86) load(unit int, wide bool, to []reg.Register) {
	switch {
	case g.single():
		g.loadSingle(wide, to)
	case !g.narrow():
		g.VMOVUPS(g.memory(unit), to[0])
	case g.element.name == "Float16" && wide:
		g.VMOVUPS(g.memory(2*unit), to[0])
		g.VMOVUPS(g.memory(2*unit+1), to[1])
	case g.element.name == "Float16":
		g.VCVTPH2PS(g.memory(unit), to[0])
		g.VCVTPH2PS(g.memory(unit).Offset(g.width/2), to[1])
	case wide:
		g.deinterleave(g.memory(2*unit), g.memory(2*unit+1), to[0], to[1])
	default:
		g.VMOVUPS(g.memory(unit), to[1])
		g.VPSLLD(operand.U8(16), to[1], to[0])
		g.VANDPS(g.highWords(), to[1], to[1])
	}
}

// loadSingle reads one element into the lowest lane, and zeroes all other lanes.
func (g *x86) loadSingle(wide bool, to []reg.Register) {
	x := g.half(to[0])
	switch {
	case g.size == 8:
		g.VMOVQ(g.memory(0), x)
	case g.size == 4 || wide:
		g.VMOVD(g.memory(0), x)
	case g.size == 1:
		g.MOVBLZX(g.memory(0), reg.EAX)
		g.VMOVD(reg.EAX, x)
	default:
		g.MOVWLZX(g.memory(0), reg.EAX)
		g.VMOVD(reg.EAX, x)
		if g.element.name == "Float16" {
			g.VCVTPH2PS(x, x)
		} else {
			g.VPSLLD(operand.U8(16), x, x)
		}
	}
	if g.narrow() {
		g.VXORPS(to[1], to[1], to[1])
	}
}

func (g *x86) encodeAll(wide bool) (results []reg.Register) {
	for unit := range g.units() {
		results = append(results, g.encode(wide, g.accumulators(unit))...)
	}
	return results
}

// encode turns the accumulators of a unit into what is stored, and returns its registers.
func (g *x86) encode(wide bool, accs []reg.Register) []reg.Register {
	switch {
	case !g.narrow() || wide && g.element.name == "Float16":
		return accs
	case wide:
		g.interleave(accs[0], accs[1])
		return accs
	case g.element.name == "BFloat16":
		g.roundBFloat16(accs[0], accs[1])
		return accs[:1]
	}
	const toNearestEven = operand.U8(0)
	g.VCVTPS2PH(toNearestEven, accs[0], g.half(accs[0]))
	g.VCVTPS2PH(toNearestEven, accs[1], g.half(accs[1]))
	if g.set == avx512 {
		g.VINSERTF64X4(operand.U8(1), g.half(accs[1]), accs[0], accs[0])
	} else {
		g.VINSERTF128(operand.U8(1), g.half(accs[1]), accs[0], accs[0])
	}
	return accs[:1]
}

// roundBFloat16 leaves all elements in even. It gathers their upper and their lower words first,
// to round twice as many at once: upper += 1 if lower ≥ 0x8000, or > 0x8000 for an even upper.
func (g *x86) roundBFloat16(even, odd reg.Register) {
	upper, lower := g.vec(8), even
	g.VPSRLD(operand.U8(16), even, upper)
	g.takeHighWords(odd, upper)
	g.VPSLLD(operand.U8(16), odd, odd)
	g.takeHighWords(odd, lower)
	g.VANDNPS(g.wordOnes(), upper, odd)
	g.VPSUBUSW(odd, lower, lower)
	g.VPSRLW(operand.U8(15), lower, lower)
	g.VPADDW(upper, lower, even)
}

// takeHighWords replaces the upper word of each doubleword of into.
func (g *x86) takeHighWords(from, into reg.Register) {
	if g.set == avx512 {
		g.VPTERNLOGD(operand.U8(0xD8), g.highWords(), from, into)
	} else {
		g.VPBLENDW(operand.U8(0xAA), from, into, into)
	}
}

// deinterleave reads two registers of float32, and parts the even elements from the odd ones.
func (g *x86) deinterleave(low, high operand.Mem, even, odd reg.Register) {
	t := g.vec(10)
	g.VMOVUPS(low, t)
	if g.set == avx512 {
		g.VMOVUPS(g.indexes("evens", func(i uint64) uint64 { return 2 * i }), even)
		g.VMOVUPS(g.indexes("odds", func(i uint64) uint64 { return 2*i + 1 }), odd)
		g.VPERMI2PS(high, t, even)
		g.VPERMI2PS(high, t, odd)
		return
	}
	g.VSHUFPS(operand.U8(0x88), high, t, even)
	g.VSHUFPS(operand.U8(0xDD), high, t, odd)
	g.VPERMPD(operand.U8(0xD8), even, even)
	g.VPERMPD(operand.U8(0xD8), odd, odd)
}

// interleave is the inverse of deinterleave, within the two registers.
func (g *x86) interleave(even, odd reg.Register) {
	low, high := g.vec(8), g.vec(9)
	if g.set == avx512 {
		g.VMOVUPS(g.indexes("lowPairs", func(i uint64) uint64 { return i/2 + i%2*16 }), low)
		g.VMOVUPS(g.indexes("highPairs", func(i uint64) uint64 { return 8 + i/2 + i%2*16 }), high)
		g.VPERMI2PS(odd, even, low)
		g.VPERMI2PS(odd, even, high)
		g.VMOVUPS(low, even)
		g.VMOVUPS(high, odd)
		return
	}
	g.VUNPCKLPS(odd, even, low)
	g.VUNPCKHPS(odd, even, high)
	g.VPERM2F128(operand.U8(0x20), high, low, even)
	g.VPERM2F128(operand.U8(0x31), high, low, odd)
}

// stream writes results to the current destination, past the cache.
func (g *x86) stream(results []reg.Register) {
	for i, r := range results {
		g.VMOVNTPS(r, g.memory(i))
	}
}

// store writes results to the current destination, through the cache.
func (g *x86) store(wide bool, results []reg.Register) {
	switch x := g.half(results[0]); {
	case !g.single():
		for i, r := range results {
			g.VMOVUPS(r, g.memory(i))
		}
	case g.size == 8:
		g.VMOVQ(x, g.memory(0))
	case g.size == 4 || wide:
		g.VMOVD(x, g.memory(0))
	case g.size == 2:
		g.VPEXTRW(operand.U8(0), x, g.memory(0))
	default:
		g.VPEXTRB(operand.U8(0), x, g.memory(0))
	}
}
