package coll

import (
	"math"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
)

// A Pass is the moves of a call, or half of each, as one fused step of a team. Local ranks that have no source or no
// destination in it post none.
type Pass struct {
	plan.Request
	Spec   kernels.Spec
	Ranks  int    // of the communicator
	Window Window // the part of each block that moves
	Last   bool   // nothing follows it in its call

	// Between teams, and in a call that is made in two halves, the window is cut into so many rails. One end of each
	// move is then in the buffers of the first local ranks, which hold their rail of every block: the destination if
	// Inward is set, and else the source.
	Rails  int
	Inward bool
}

// PassOf returns the one pass in which a team of all ranks would make a call.
func PassOf(r *plan.Request, ranks int) Pass {
	p := Pass{Request: *r, Spec: kernels.Spec{In: r.Type, Out: r.Type, Op: r.Op}, Ranks: ranks, Window: Window{To: r.Count}}
	if r.Op == elem.Avg {
		p.Spec.Divide = ranks
	}
	for _, n := range r.Counts {
		p.Window.To = max(p.Window.To, n)
	}
	return p
}

// Outward reports whether the sources are those that hold a rail each.
func (p *Pass) Outward() bool { return p.Rails > 0 && !p.Inward }

// Rail returns one rail's share of the window, or all of that if there are no rails.
func (p *Pass) Rail(i int) Window { return p.Window.share(i, max(p.Rails, 1)) }

// Blocked reports whether the destinations, and the sources, have a block for each rank.
func (p *Pass) Blocked() (dst, src bool) {
	dstExtent, srcExtent := p.Operation.Extents(true)
	some := p.Operation.HasBlocks()
	return dstExtent == plan.AllBlocks || some && p.Inward, srcExtent == plan.AllBlocks || some && p.Outward()
}

// Blocks returns how many the longer buffer has.
func (p *Pass) Blocks() int {
	if p.Operation.HasBlocks() {
		return p.Ranks
	}
	return 1
}

// CountOf returns the elements of a rank's block.
func (p *Pass) CountOf(rank int) int {
	if p.Uneven {
		return p.Counts[rank]
	}
	return p.Count
}

// Before returns the elements that a window has in all blocks before one.
func (p *Pass) Before(block int, w Window) (sum int) {
	if !p.Uneven {
		return w.Clip(p.Count) * block
	}
	for _, n := range p.Counts[:block] {
		sum += w.Clip(n)
	}
	return sum
}

// A Window is a range of elements, the same in every block. A buffer holds one window of its blocks, back to back.
type Window struct{ From, To int }

// Everything is the window of whole blocks.
var Everything = Window{0, math.MaxInt}

// Clip returns how many of a block's elements are in w.
func (w Window) Clip(count int) int { return max(min(count, w.To)-w.From, 0) }

func (w Window) Length() int { return w.To - w.From }

// within returns what w has in common with o.
func (w Window) within(o Window) Window {
	from := max(w.From, o.From)
	return Window{from, max(min(w.To, o.To), from)}
}

// Parts returns how many parts of a length w has; at least one.
func (w Window) Parts(length int) int { return max((w.Length()+length-1)/length, 1) }

// Part returns one of those, which is empty after the last.
func (w Window) Part(i, length int) Window {
	from := min(w.From+i*length, w.To)
	return Window{from, min(from+length, w.To)}
}

// Unit is a number of elements by which each part of a buffer is as well aligned as the whole.
const Unit = 256

// share returns one of n parts of w.
func (w Window) share(i, n int) Window { return w.Part(i, (w.Parts(n)+Unit-1)/Unit*Unit) }

// Elements returns how many a window has in all blocks.
func (p *Pass) Elements(w Window) int { return p.Before(p.Blocks(), w) }

// LengthFor returns the length of the windows whose elements, of a size, take at most so many bytes.
func (p *Pass) LengthFor(bytes, size int) int { return max(bytes/size/p.Blocks()/Unit*Unit, Unit) }
