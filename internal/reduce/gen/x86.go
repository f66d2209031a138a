package main

import (
	"bytes"
	"fmt"
	"go/token"
	"go/types"
	"log"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// A set is an x86 instruction set.
type set struct {
	name  string
	width int // the bytes of a register
	spec  reg.Spec
}

var (
	avx2   = set{"AVX2", 32, reg.S256}
	avx512 = set{"AVX512", 64, reg.S512}
)

// The general registers of every kernel. Vector registers 0 to 7 accumulate, 8 to 11 are scratch, and 12 and 13 hold masks.
var (
	task    = reg.RDI
	offset  = reg.RCX // in bytes, into an operand that is not wide
	last    = reg.R8  // the highest offset at which a block fits
	near    = reg.R13 // the highest offset from which to prefetch
	srcs    = reg.R9
	srcsEnd = reg.R10
	dsts    = reg.R11
	dstsEnd = reg.R12
	item    = reg.RSI // the current source or destination
	data    = reg.RDX // its memory
	opcode  = reg.BL
)

// An x86 writes the kernels of amd64.
type x86 struct {
	*build.Context
	constants map[string]operand.Mem

	set
	element
	phase string // prefixes labels
	block int    // the bytes of a source that one round of the loop reads
	cold  []func()
}

func x86Assembly() []byte {
	g := &x86{Context: build.NewContext(), constants: map[string]operand.Mem{}}
	for _, g.set = range []set{avx2, avx512} {
		for _, g.element = range elements {
			if g.kernel(); g.set == avx2 && g.float && g.size <= 4 {
				g.streamPair()
			}
		}
	}
	file, err := g.Result()
	if err != nil {
		log.Fatal(err)
	}
	file.Includes = append(file.Includes, "go_asm.h", "prefetch_amd64.h")
	if err := pass.Compile.Execute(file); err != nil {
		log.Fatal(err)
	}
	text, err := printer.NewGoAsm(printer.Config{}).Print(file)
	if err != nil {
		log.Fatal(err)
	}
	return text[bytes.Index(text, []byte("#include")):]
}

// field addresses a field of a Go struct, by the name that go_asm.h gives its offset.
func field(base reg.Register, name string) operand.Mem {
	return operand.Mem{Base: base, Symbol: operand.Symbol{Name: name}}
}

func (g *x86) kernel() {
	pkg := types.NewPackage("reduce", "reduce")
	taskType := types.NewNamed(types.NewTypeName(token.NoPos, pkg, "task", nil), types.NewStruct(nil, nil), nil)
	params := types.NewTuple(types.NewParam(token.NoPos, pkg, "t", types.NewPointer(taskType)))
	g.Function("fold" + g.element.name + g.set.name)
	g.Attributes(attr.NOSPLIT)
	g.Signature(gotypes.NewSignature(pkg, types.NewSignatureType(nil, nil, nil, params, nil, false)))

	g.Load(g.Param("t"), task)
	g.MOVQ(field(task, "task_from"), offset)
	g.MOVQ(field(task, "task_srcs"), srcs)
	g.MOVQ(field(task, "task_srcs").Offset(8), srcsEnd)
	g.SHLQ(operand.U8(5), srcsEnd) // a Source has 32 bytes
	g.ADDQ(srcs, srcsEnd)
	g.MOVQ(field(task, "task_dsts"), dsts)
	g.IMUL3Q(operand.U8(24), field(task, "task_dsts").Offset(8), dstsEnd)
	g.ADDQ(dsts, dstsEnd)
	g.MOVB(field(task, "task_op"), opcode)
	g.loadMasks()

	// Eight accumulators hide the cost of walking the lists; AVX-512 and integers need only four.
	unroll := 4
	if g.set == avx2 && g.float && !g.narrow() {
		unroll = 8
	}
	g.loop("block", unroll*g.width)
	if g.set == avx2 { // AVX-512 leaves the rest to AVX2
		g.loop("vector", g.width)
		g.loop("single", g.size)
	}
	g.MOVQ(offset, field(task, "task_from"))
	g.end()
}

// end returns from a kernel, and emits what has been put aside.
func (g *x86) end() {
	g.VZEROUPPER()
	g.RET()
	for i := 0; i < len(g.cold); i++ { // the list grows meanwhile
		g.cold[i]()
	}
	g.cold = nil
}

func (g *x86) label(name string)               { g.Label(g.phase + "_" + name) }
func (g *x86) to(name string) operand.LabelRef { return operand.LabelRef(g.phase + "_" + name) }

// aside puts code after the kernel's end, so that the common path takes no jump around it.
func (g *x86) aside(name, back string, emit func()) {
	phase, block := g.phase, g.block
	g.cold = append(g.cold, func() {
		g.phase, g.block = phase, block
		g.label(name)
		emit()
		g.JMP(g.to(back))
	})
}

// loop reduces block bytes at a time, while as many are left.
func (g *x86) loop(phase string, block int) {
	g.phase, g.block = phase, block
	g.MOVQ(field(task, "task_to"), last)
	g.SUBQ(operand.U32(block), last)
	g.CMPQ(offset, last)
	g.JGT(g.to("done"))
	if g.unrolled() {
		g.LEAQ(operand.Mem{Base: last, Disp: -ahead}, near)
	}
	g.label("loop")
	g.firstSource()
	g.otherSources()
	g.finish()
	g.destinations()
	g.ADDQ(operand.U32(block), offset)
	g.CMPQ(offset, last)
	g.JLE(g.to("loop"))
	g.label("done")
}

// point sets data to the current block of the slice at list.
func (g *x86) point(list reg.Register) {
	g.MOVQ(operand.Mem{Base: list}, data)
	g.ADDQ(offset, data)
}

// either emits narrow code in line, and wide code aside for the source at list.
func (g *x86) either(name, back string, list reg.Register, emit func(wide bool)) {
	g.MOVB(field(list, "Source_Wide"), reg.AL)
	g.TESTB(reg.AL, field(task, "task_widens"))
	g.JNE(g.to(name))
	emit(false)
	g.aside(name, back, func() {
		g.ADDQ(offset, data)
		emit(true)
	})
}

func (g *x86) firstSource() {
	emit := func(wide bool) {
		for unit := range g.units() {
			g.load(unit, wide, g.accumulators(unit))
		}
	}
	g.point(srcs)
	g.prefetchSource("first")
	if g.narrow() {
		g.either("first_wide", "loaded", srcs, emit)
		g.label("loaded")
	} else {
		emit(false)
	}
}

func (g *x86) otherSources() {
	g.LEAQ(field(srcs, "Source__size"), item)
	g.CMPQ(item, srcsEnd)
	g.JEQ(g.to("finish"))
	g.label("source")
	g.point(item)
	g.prefetchSource("other")
	ops := g.ops()
	for i, o := range ops {
		emit := func() {
			if i+1 < len(ops) {
				g.CMPB(opcode, operand.U8(o))
				g.JNE(g.to(ops[i+1].String()))
			}
			if g.takesWide(o) {
				g.either(fmt.Sprint(o, "_wide"), "next_source", item, func(wide bool) { g.combineBlock(o, wide) })
			} else {
				g.combineBlock(o, false)
			}
		}
		if o == opSum {
			emit()
		} else {
			g.aside(o.String(), "next_source", emit)
		}
	}
	g.label("next_source")
	g.LEAQ(field(item, "Source__size"), item)
	g.CMPQ(item, srcsEnd)
	g.JNE(g.to("source"))
	g.label("finish")
}

func (g *x86) combineBlock(o op, wide bool) {
	for unit := range g.units() {
		accs := g.accumulators(unit)
		if !g.narrow() && g.block >= g.width && g.native(o) != nil {
			g.native(o)(g.memory(unit), accs[0], accs[0])
			continue
		}
		next := []reg.Register{g.vec(8), g.vec(9)}[:len(accs)]
		g.load(unit, wide, next)
		for i, acc := range accs {
			g.combine(o, next[i], acc)
		}
	}
}

// finish divides the accumulators if asked to, and makes their NaNs canonical.
func (g *x86) finish() {
	if g.float || g.divides() && g.set == avx2 {
		g.CMPQ(field(task, "task_divisor"), operand.U8(0))
		g.JNE(g.to("divide"))
		g.aside("divide", "divided", g.divide)
		g.label("divided")
	}
	if g.float {
		g.canonicalise()
	}
}

func (g *x86) canonicalise() {
	g.findNaN()
	g.JNE(g.to("nan"))
	g.aside("nan", "canonical", g.replaceNaN)
	g.label("canonical")
}

func (g *x86) destinations() {
	g.MOVQ(dsts, item)
	if g.narrow() {
		g.CMPB(field(task, "task_wide"), operand.U8(0))
		g.JNE(g.to("store_wide"))
		g.aside("store_wide", "stored", func() { g.storeAll("wide_", true) })
	}
	g.storeAll("", false)
	if g.narrow() {
		g.label("stored")
	}
}

// storeAll writes the accumulators to every destination. Whole blocks are streamed, if that is
// asked for, to each destination that is aligned for it.
func (g *x86) storeAll(prefix string, wide bool) {
	results := g.encodeAll(wide)
	g.label(prefix + "destination")
	g.point(item)
	if wide {
		g.ADDQ(offset, data)
	}
	if g.unrolled() {
		g.CMPB(field(task, "task_stream"), operand.U8(0))
		g.JNE(g.to(prefix + "stream"))
		g.label(prefix + "cached")
		g.prefetchDestination(prefix, len(results)*g.width)
	}
	g.store(wide, results)
	if g.unrolled() {
		g.label(prefix + "next_destination")
		g.streamAside(prefix, results)
	}
	g.ADDQ(operand.U8(24), item)
	g.CMPQ(item, dstsEnd)
	g.JNE(g.to(prefix + "destination"))
}

func (g *x86) streamAside(prefix string, results []reg.Register) {
	g.aside(prefix+"stream", prefix+"next_destination", func() {
		g.TESTQ(operand.U32(g.width-1), data)
		g.JNE(g.to(prefix + "cached"))
		g.CMPQ(item, dsts)
		g.SETNE(reg.AL)
		g.TESTB(reg.AL, field(task, "task_reread"))
		g.JNE(g.to(prefix + "cached"))
		g.stream(results)
	})
}
