package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type instruction func(...operand.Op)

// byLane picks the single-precision or the double-precision form of an instruction.
func (g *x86) byLane(single, double instruction) instruction {
	if g.lane() == 8 {
		return double
	}
	return single
}

// native returns the one instruction that does o, or nil if it takes several.
func (g *x86) native(o op) instruction {
	if !g.float && g.size == 8 && g.set == avx2 && o != opSum {
		return nil
	}
	table := map[string][opXor + 1]instruction{
		"Int8":    {opSum: g.VPADDB, opMin: g.VPMINSB, opMax: g.VPMAXSB},
		"Uint8":   {opSum: g.VPADDB, opMin: g.VPMINUB, opMax: g.VPMAXUB, opAnd: g.VANDPS, opOr: g.VORPS, opXor: g.VXORPS},
		"Int32":   {opSum: g.VPADDD, opProd: g.VPMULLD, opMin: g.VPMINSD, opMax: g.VPMAXSD},
		"Uint32":  {opSum: g.VPADDD, opProd: g.VPMULLD, opMin: g.VPMINUD, opMax: g.VPMAXUD},
		"Int64":   {opSum: g.VPADDQ, opProd: g.VPMULLQ, opMin: g.VPMINSQ, opMax: g.VPMAXSQ},
		"Uint64":  {opSum: g.VPADDQ, opProd: g.VPMULLQ, opMin: g.VPMINUQ, opMax: g.VPMAXUQ},
		"Float32": {opSum: g.VADDPS, opProd: g.VMULPS},
		"Float64": {opSum: g.VADDPD, opProd: g.VMULPD},
	}
	if g.narrow() {
		return table["Float32"][o]
	}
	return table[g.element.name][o]
}

// combine sets acc to o of acc and next, and may overwrite next.
func (g *x86) combine(o op, next, acc reg.Register) {
	switch {
	case g.native(o) != nil:
		g.native(o)(next, acc, acc)
	case g.float:
		g.extremeFloat(o, next, acc)
	case o != opProd:
		g.extreme64(o, next, acc)
	case g.size == 1:
		g.multiply8(next, acc)
	default:
		g.multiply64(next, acc)
	}
}

// extremeFloat does Min or Max. The instructions return one fixed operand for a NaN or two zeros,
// so both orders are taken, and the results differ only then. Their "or" is NaN or −0, as Min
// needs. Max subtracts their difference in bits from it, which turns just that −0 into +0.
func (g *x86) extremeFloat(o op, next, acc reg.Register) {
	t, pick := g.vec(10), g.byLane(g.VMINPS, g.VMINPD)
	if o == opMax {
		pick = g.byLane(g.VMAXPS, g.VMAXPD)
	}
	pick(next, acc, t)
	pick(acc, next, next)
	g.VORPS(t, next, acc)
	if o == opMax {
		g.VXORPS(t, next, t)
		g.byLane(g.VSUBPS, g.VSUBPD)(t, acc, acc)
	}
}

func (g *x86) extreme64(o op, next, acc reg.Register) {
	t, a, b := g.vec(10), acc, next
	if !g.signed { // the only comparison is signed
		a, b = g.vec(10), g.vec(11)
		bias := g.constant("quadSigns", 1<<63)
		g.VXORPS(bias, acc, a)
		g.VXORPS(bias, next, b)
	}
	if o == opMax {
		a, b = b, a
	}
	g.VPCMPGTQ(b, a, t)
	g.VBLENDVPD(t, next, acc, acc)
}

func (g *x86) lowBytes() operand.Mem { return g.constant("lowBytes", 0x00FF_00FF_00FF_00FF) }

// multiply8 multiplies the even and the odd bytes as words.
func (g *x86) multiply8(next, acc reg.Register) {
	even := g.vec(10)
	g.VPMULLW(next, acc, even)
	g.VANDPS(g.lowBytes(), even, even)
	g.VPSRLW(operand.U8(8), next, next)
	g.VANDPS(g.constant("highBytes", 0xFF00_FF00_FF00_FF00), acc, acc)
	g.VPMULLW(next, acc, acc)
	g.VORPS(even, acc, acc)
}

// multiply64 adds up three products of halves.
func (g *x86) multiply64(next, acc reg.Register) {
	a, b := g.vec(10), g.vec(11)
	g.VPSRLQ(operand.U8(32), acc, a)
	g.VPSRLQ(operand.U8(32), next, b)
	g.VPMULUDQ(next, a, a)
	g.VPMULUDQ(acc, b, b)
	g.VPADDQ(b, a, a)
	g.VPSLLQ(operand.U8(32), a, a)
	g.VPMULUDQ(next, acc, acc)
	g.VPADDQ(a, acc, acc)
}

// divide divides the accumulators by task.divisor, which the Go side has prepared for the type.
func (g *x86) divide() {
	by, divisor := g.vec(8), field(task, "task_divisor")
	switch {
	case g.size == 1:
		g.VPBROADCASTW(divisor, by)
	case g.float && g.lane() == 4:
		g.VBROADCASTSS(divisor, by)
	default:
		g.VBROADCASTSD(divisor, by)
	}
	for _, acc := range g.allAccumulators() {
		switch {
		case g.float:
			g.byLane(g.VDIVPS, g.VDIVPD)(by, acc, acc)
		case g.size == 1:
			g.divide8(by, acc)
		default:
			g.divide32(by, acc)
		}
	}
}

// divide8 multiplies the magnitudes, as words, by a reciprocal.
func (g *x86) divide8(reciprocal, acc reg.Register) {
	even, odd, magnitude := g.vec(9), g.vec(10), acc
	if g.signed {
		magnitude = odd
		g.VPABSB(acc, magnitude)
	}
	g.VANDPS(g.lowBytes(), magnitude, even)
	g.VPSRLW(operand.U8(8), magnitude, odd)
	g.VPMULHUW(reciprocal, even, even)
	g.VPMULHUW(reciprocal, odd, odd)
	g.VPSLLW(operand.U8(8), odd, odd)
	g.VORPS(even, odd, magnitude)
	if g.signed {
		g.VPSIGNB(acc, magnitude, acc)
	}
}

// divide32 divides as float64, which is exact after truncation. The divisor is at least 2, so an
// unsigned quotient fits the signed conversion.
func (g *x86) divide32(by, acc reg.Register) {
	high := g.vec(9)
	if !g.signed {
		g.VXORPS(g.constant("doubleSigns", 0x80000000_80000000), acc, acc)
	}
	g.VEXTRACTF128(operand.U8(1), acc, g.half(high))
	for _, r := range []reg.Register{acc, high} {
		g.VCVTDQ2PD(g.half(r), r)
		if !g.signed {
			g.VADDPD(g.constant("twoTo31", math.Float64bits(1<<31)), r, r)
		}
		g.VDIVPD(by, r, r)
		g.VCVTTPD2DQY(r, g.half(r))
	}
	g.VINSERTF128(operand.U8(1), g.half(high), acc, acc)
}

const unordered = operand.U8(3)

// findNaN clears the zero flag if an accumulator holds a NaN. One comparison tests two of them.
func (g *x86) findNaN() {
	found, more, or := operand.Op(g.vec(8)), operand.Op(g.vec(9)), func(a, b operand.Op) { g.VORPS(a, b, b) }
	if g.set == avx512 {
		found, more, or = reg.K1, reg.K2, func(a, b operand.Op) { g.KORW(a, b, b) }
	}
	accs, compare := g.allAccumulators(), g.byLane(g.VCMPPS, g.VCMPPD)
	compare(unordered, accs[0], accs[min(1, len(accs)-1)], found)
	for i := 2; i < len(accs); i += 2 {
		compare(unordered, accs[i], accs[i+1], more)
		or(more, found)
	}
	if g.set == avx512 {
		g.KORTESTW(found, found)
	} else {
		g.VTESTPS(found, found)
	}
}

func (g *x86) replaceNaN() {
	nan := g.constant("nan32", 0x7FC00000_7FC00000)
	if g.lane() == 8 {
		nan = g.constant("nan64", 0x7FF80000_00000000)
	}
	for _, acc := range g.allAccumulators() {
		if g.set == avx512 {
			g.byLane(g.VCMPPS, g.VCMPPD)(unordered, acc, acc, reg.K1)
			g.byLane(g.VMOVUPS, g.VMOVUPD)(nan, reg.K1, acc)
		} else {
			g.byLane(g.VCMPPS, g.VCMPPD)(unordered, acc, acc, g.vec(8))
			g.VBLENDVPS(g.vec(8), nan, acc, acc)
		}
	}
}
