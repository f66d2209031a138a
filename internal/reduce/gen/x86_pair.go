package main

import (
	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// streamPair writes the kernel of that name for a float. Its loop loads nothing but the two sources.
func (g *x86) streamPair() {
	g.Function("streamPair" + g.element.name)
	g.Attributes(attr.NOSPLIT)
	g.SignatureExpr("func(dst, dst2, a, b *byte, size int)")
	dst, dst2, a, b := dsts, dstsEnd, srcs, srcsEnd
	g.Load(g.Param("dst"), dst)
	g.Load(g.Param("dst2"), dst2)
	g.Load(g.Param("a"), a)
	g.Load(g.Param("b"), b)
	g.Load(g.Param("size"), last)
	g.LEAQ(operand.Mem{Base: last, Disp: -ahead}, near)
	g.XORL(reg.ECX, reg.ECX)
	g.loadMasks()
	point := func(base reg.Register) { g.LEAQ(operand.Mem{Base: base, Index: offset, Scale: 1}, data) }

	g.phase, g.block = "pair", 4*g.width
	g.label("loop")
	point(a)
	g.prefetchSource("first")
	for unit := range g.units() {
		g.load(unit, false, g.accumulators(unit))
	}
	point(b)
	g.prefetchSource("other")
	g.combineBlock(opSum, false)
	g.canonicalise()
	results := g.encodeAll(false)
	for _, to := range []reg.Register{dst, dst2} {
		point(to)
		g.stream(results)
	}
	g.ADDQ(operand.U32(g.block), offset)
	g.CMPQ(offset, last)
	g.JLT(g.to("loop"))
	g.end()
}
