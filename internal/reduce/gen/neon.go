package main

import (
	"bytes"
	"fmt"
)

// A neon writes the kernels of arm64. They use no non-temporal stores: Arm cores detect streams
// of writes by themselves.
//
// R0 is the task, R1 the offset, and R2 the highest offset at which a block fits. R3 to R4 are the
// sources, and R5 to R6 the destinations; R7 is the current one, and R8 points into its memory.
// R9 holds the reduction. Vector registers 0 to 7 accumulate.
type neon struct {
	bytes.Buffer
	element
	phase string // prefixes labels
	block int    // the bytes of a source that one round of the loop reads
}

// The vector registers besides the accumulators.
const (
	vNext    = 8 // and 9
	vScratch = 10
	vDivisor = 16
	vNaN     = 17
	vOne     = 18
	vHalf    = 19 // just below half of bfloat16's last place
)

func neonAssembly() []byte {
	var g neon
	g.WriteString("#include \"go_asm.h\"\n#include \"textflag.h\"\n")
	for _, g.element = range elements {
		g.kernel()
	}
	return g.Bytes()
}

func (g *neon) line(format string, args ...any) { fmt.Fprintf(g, "\t"+format+"\n", args...) }
func (g *neon) label(name string)               { fmt.Fprintf(g, "\n%s_%s:\n", g.phase, name) }
func (g *neon) jump(how, name string)           { g.line("%s %s_%s", how, g.phase, name) }

func (g *neon) kernel() {
	fmt.Fprintf(g, "\n// func fold%sNEON(t *task)\nTEXT ·fold%[1]sNEON(SB), NOSPLIT, $0-8\n", g.name)
	g.line("MOVD t+0(FP), R0")
	g.line("MOVD task_from(R0), R1")
	g.line("LDP task_srcs(R0), (R3, R4)")
	g.line("ADD R4<<5, R3, R4") // a Source has 32 bytes, and a slice 24
	g.line("LDP task_dsts(R0), (R5, R6)")
	g.line("ADD R6<<1, R6")
	g.line("ADD R6<<3, R5, R6")
	g.line("MOVBU task_op(R0), R9")
	g.constants()
	g.loop("block", 64)
	g.loop("single", g.size)
	g.line("RET")
}

func (g *neon) constants() {
	fill := func(v int, lanes string, value uint64) {
		g.line("MOVD $%#x, R10", value)
		g.line("VDUP R10, V%d.%s", v, lanes)
	}
	lanes := "D2"
	switch {
	case g.size == 1:
		lanes = "H8"
	case g.float && g.lane() == 4:
		lanes = "S4"
		fill(vNaN, lanes, 0x7FC00000)
	case g.float:
		fill(vNaN, lanes, 0x7FF80000_00000000)
	}
	if g.name == "BFloat16" {
		fill(vOne, lanes, 1)
		fill(vHalf, lanes, 0x7FFF)
	}
	if g.divides() {
		g.line("MOVD task_divisor(R0), R11")
		g.line("VDUP R11, V%d.%s", vDivisor, lanes)
	}
}

// loop reduces block bytes at a time, while as many are left.
func (g *neon) loop(phase string, block int) {
	g.phase, g.block = phase, block
	g.line("MOVD task_to(R0), R2")
	g.line("SUB $%d, R2", block)
	g.label("loop")
	g.line("CMP R2, R1")
	g.jump("BGT", "done")
	g.line("MOVD R3, R7")
	g.point()
	g.either("first", g.narrow(), func(wide bool) {
		for unit := range g.units() {
			g.load(unit, wide, g.accumulators(unit)[0])
		}
	})
	g.otherSources()
	g.finish()
	g.destinations()
	g.line("ADD $%d, R1", block)
	g.jump("B", "loop")
	g.label("done")
}

func (g *neon) point() {
	g.line("MOVD (R7), R8")
	g.line("ADD R1, R8")
}

// either emits code for a source as it is, and if it may be wide, for that too.
func (g *neon) either(name string, mayBeWide bool, emit func(wide bool)) {
	if !mayBeWide {
		emit(false)
		return
	}
	g.line("MOVBU Source_Wide(R7), R10")
	g.line("MOVBU task_widens(R0), R12")
	g.line("TST R10, R12")
	g.jump("BEQ", name+"_narrow")
	g.line("ADD R1, R8")
	emit(true)
	g.jump("B", name+"_end")
	g.label(name + "_narrow")
	emit(false)
	g.label(name + "_end")
}

func (g *neon) otherSources() {
	g.label("source")
	g.line("ADD $Source__size, R7")
	g.line("CMP R4, R7")
	g.jump("BEQ", "finish")
	g.point()
	for _, o := range g.ops() {
		if o == opProd && g.size == 8 && !g.float {
			continue // NEON has no such multiplication
		}
		g.line("CMP $%d, R9", o)
		g.jump("BNE", "not_"+o.String())
		g.either(o.String(), g.takesWide(o), func(wide bool) {
			for unit := range g.units() {
				g.load(unit, wide, vNext)
				for i, acc := range g.accumulators(unit) {
					g.combine(o, acc, vNext+i)
				}
			}
		})
		g.jump("B", "source")
		g.label("not_" + o.String())
	}
	g.line("UNDEF")
	g.label("finish")
}

// finish divides the accumulators if asked to, and makes their NaNs canonical.
func (g *neon) finish() {
	var accs []int
	for unit := range g.units() {
		accs = append(accs, g.accumulators(unit)...)
	}
	if g.divides() {
		g.jump("CBZ R11,", "divided")
		for _, acc := range accs {
			g.divide(acc)
		}
		g.label("divided")
	}
	if g.float {
		for _, acc := range accs {
			g.emit("fcmeq", g.lane(), vScratch, acc, acc)
			g.emit("bif", 1, acc, vNaN, vScratch)
		}
	}
}

func (g *neon) destinations() {
	g.line("MOVD R5, R7")
	if g.narrow() {
		g.line("MOVBU task_wide(R0), R10")
		g.jump("CBZ R10,", "round")
		g.storeAll("wide_destination", true)
		g.jump("B", "stored")
		g.label("round")
		for unit := range g.units() {
			g.round(g.accumulators(unit)[0])
		}
	}
	g.storeAll("destination", false)
	if g.narrow() {
		g.label("stored")
	}
}

func (g *neon) storeAll(name string, wide bool) {
	g.label(name)
	g.point()
	if wide {
		g.line("ADD R1, R8")
	}
	for unit := range g.units() {
		g.move("str", unit, wide, g.accumulators(unit)[0])
	}
	g.line("ADD $24, R7")
	g.line("CMP R6, R7")
	g.jump("BNE", name)
}

// units returns how many registers a block of a source fills. Each has one accumulator, or for a
// narrow float two: the lower and the upper half of its elements.
func (g *neon) units() int { return max(1, g.block/16) }

func (g *neon) accumulators(unit int) []int {
	if g.narrow() {
		return []int{2 * unit, 2*unit + 1}
	}
	return []int{unit}
}
