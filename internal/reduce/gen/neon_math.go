package main

import (
	"math/bits"
	"strings"
)

// Go's assembler lacks most of NEON, so vector instructions are written as words. These are their
// encodings with all registers 0 and the smallest lane, from the Arm Architecture Reference Manual.
// Those whose name ends in 2 work on the upper half of the narrower operand.
var encodings = map[string]uint32{
	"add": 0x4E208400, "sub": 0x6E208400, "mul": 0x4E209C00, "abs": 0x4E20B800,
	"smin": 0x4E206C00, "smax": 0x4E206400, "umin": 0x6E206C00, "umax": 0x6E206400,
	"cmgt": 0x4E203400, "cmhi": 0x6E203400, "cmlt0": 0x4E20A800,
	"and": 0x4E201C00, "orr": 0x4EA01C00, "eor": 0x6E201C00, "bit": 0x6EA01C00, "bif": 0x6EE01C00,
	"uzp1": 0x4E001800, "uzp2": 0x4E005800,
	"umull": 0x2E20C000, "umull2": 0x6E20C000, "addhn": 0x0E204000, "addhn2": 0x4E204000,
	"shll": 0x2E213800, "shll2": 0x6E213800,
	"uxtl": 0x2F08A400, "uxtl2": 0x6F08A400, "sxtl": 0x0F08A400, "sxtl2": 0x4F08A400,
	"ushr16": 0x6F300400,
	"fadd":   0x4E20D400, "fmul": 0x6E20DC00, "fdiv": 0x6E20FC00, "fmin": 0x4EA0F400, "fmax": 0x4E20F400,
	"fcmeq": 0x4E20E400, "fcvtzs": 0x4EA1B800, "scvtf": 0x4E21D800,
	"fcvtl": 0x0E217800, "fcvtl2": 0x4E217800, "fcvtn": 0x0E216800, "fcvtn2": 0x4E216800,
}

// emit writes an instruction on lanes of the given bytes (the narrower ones, where they differ).
// The registers come in Arm's order: the destination first.
func (g *neon) emit(name string, lane int, regs ...int) {
	word, size := encodings[name], uint32(bits.TrailingZeros(uint(lane)))
	switch {
	case word == 0:
		panic("no encoding for " + name)
	case strings.Contains(name, "xtl"):
		word = word&^(1<<19) | uint32(lane)<<19
	case name[0] == 'f' || name == "scvtf":
		word |= uint32(lane/8) << 22
	case name != "ushr16":
		word |= size << 22
	}
	for i, r := range regs {
		word |= uint32(r) << []int{0, 5, 16}[i]
	}
	g.line("WORD $0x%08x // %s.%c %v", word, name, "bhsd"[size], regs)
}

// move loads ("ldr") or stores ("str") one unit of the memory at R8, in v and, if wide, in v+1.
func (g *neon) move(name string, unit int, wide bool, v int) {
	size, count := min(g.block, 16), 1
	switch {
	case wide && size < 16:
		size = 4
	case wide:
		unit, count = 2*unit, 2
	}
	for i := range count {
		pair := []any{"FMOV" + map[int]string{4: "S", 8: "D", 16: "Q"}[size], (unit + i) * size, v + i}
		switch {
		case size < 4:
			word := 0x3D000000 | uint32(size/2)<<30 | 8<<5 | uint32(v)
			if name == "ldr" {
				word |= 1 << 22
			}
			g.line("WORD $0x%08x // %s %c%d, [x8]", word, name, "bh"[size/2], v)
		case name == "ldr":
			g.line("%s %d(R8), F%d", pair...)
		default:
			g.line("%[1]s F%[3]d, %[2]d(R8)", pair...)
		}
	}
}

// load reads one unit of the current source into v, and for a narrow float into v+1 too.
func (g *neon) load(unit int, wide bool, v int) {
	g.move("ldr", unit, wide, v)
	if g.narrow() && !wide {
		widen := map[string]string{"Float16": "fcvtl", "BFloat16": "shll"}[g.name]
		g.emit(widen+"2", 2, v+1, v)
		g.emit(widen, 2, v, v)
	}
}

// round narrows v and v+1 into v.
func (g *neon) round(v int) {
	for i, upper := range []string{"", "2"} {
		if g.name == "Float16" {
			g.emit("fcvtn"+upper, 2, v, v+i)
			continue
		}
		g.emit("ushr16", 4, vScratch, v+i)
		g.emit("and", 1, vScratch, vScratch, vOne)
		g.emit("add", 4, vScratch, vScratch, vHalf)
		g.emit("addhn"+upper, 2, v, v+i, vScratch)
	}
}

// combine sets acc to o of acc and next. NEON's own fmin and fmax treat NaN and −0 as required.
func (g *neon) combine(o op, acc, next int) {
	name := [...]string{opSum: "add", opProd: "mul", opMin: "min", opMax: "max", opAnd: "and", opOr: "orr", opXor: "eor"}[o]
	switch {
	case g.float:
		g.emit("f"+name, g.lane(), acc, acc, next)
	case o != opMin && o != opMax:
		g.emit(name, g.size, acc, acc, next)
	case g.size < 8:
		g.emit(g.bySign("s", "u")+name, g.size, acc, acc, next)
	default:
		g.emit(g.bySign("cmgt", "cmhi"), 8, vScratch, acc, next)
		g.emit(map[op]string{opMin: "bit", opMax: "bif"}[o], 1, acc, next, vScratch)
	}
}

func (g *neon) bySign(signed, unsigned string) string {
	if g.signed {
		return signed
	}
	return unsigned
}

// divide divides acc by task.divisor, which the Go side has prepared for the type.
func (g *neon) divide(acc int) {
	const low, high, t, sign = vScratch, vScratch + 1, vScratch + 2, vScratch + 3
	switch {
	case g.float:
		g.emit("fdiv", g.lane(), acc, acc, vDivisor)
	case g.size == 4: // as float64, which is exact after truncation
		g.emit(g.bySign("sxtl", "uxtl"), 4, low, acc)
		g.emit(g.bySign("sxtl2", "uxtl2"), 4, high, acc)
		for _, v := range []int{low, high} {
			g.emit("scvtf", 8, v, v)
			g.emit("fdiv", 8, v, v, vDivisor)
			g.emit("fcvtzs", 8, v, v)
		}
		g.emit("uzp1", 4, acc, low, high)
	default: // the magnitudes, times a reciprocal
		if g.signed {
			g.emit("cmlt0", 1, sign, acc)
			g.emit("abs", 1, acc, acc)
		}
		g.emit("uxtl", 1, low, acc)
		g.emit("uxtl2", 1, high, acc)
		for _, v := range []int{low, high} {
			g.emit("umull", 2, t, v, vDivisor)
			g.emit("umull2", 2, v, v, vDivisor)
			g.emit("uzp2", 2, v, t, v)
		}
		g.emit("uzp1", 1, acc, low, high)
		if g.signed {
			g.emit("eor", 1, acc, acc, sign)
			g.emit("sub", 1, acc, acc, sign)
		}
	}
}
