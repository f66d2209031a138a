package coll

import (
	"math"

	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
)

// A Pass is one fused step of a team. Local ranks that have no source or no destination in it post none.
type Pass struct {
	Shape  shape
	Spec   kernels.Spec
	Blocks blocks
	Ranks  int    // of the communicator, and so how many blocks there are
	Window Window // the part of each block that moves
	Rooted bool   // only the root has a source
	Root   int
	Last   bool // nothing follows it in its call

	// Between teams, and in a pass that is made in two halves, the window is cut into so many rails. One side of the pass is then
	// the buffers of the first local ranks, each of which holds just its rail: the destinations if inward is set, and
	// else the sources.
	Rails  int
	Inward bool
}

// Outward reports whether the sources are those that hold a rail each.
func (p *Pass) Outward() bool { return p.Rails > 0 && !p.Inward }

// Rail returns one rail's share of the window, or all of that if there are no rails.
func (p *Pass) Rail(i int) Window { return p.Window.share(i, max(p.Rails, 1)) }

// A shape says which sources go to which destinations.
type shape uint8

const (
	Whole      shape = iota // all sources, folded, to all destinations
	collect                 // each local rank's source to its rank's block of all destinations
	distribute              // each local rank's block of all sources, folded, to its destination
	Transpose               // block j of local rank i's source to block i of local rank j's destination
	Blockwise               // as whole, for each block
)

// Blocked reports whether the destinations, and the sources, have a block for each rank.
func (s shape) Blocked() (dst, src bool) {
	return s != Whole && s != distribute, s != Whole && s != collect
}

// blocks gives the elements of each rank's block: count, unless there is a list.
type blocks struct {
	Count  int
	counts []int
}

func (b blocks) Of(rank int) int {
	if b.counts == nil {
		return b.Count
	}
	return b.counts[rank]
}

func (b blocks) Longest() int {
	longest := b.Count
	for _, n := range b.counts {
		longest = max(longest, n)
	}
	return longest
}

// Before returns the elements that a window has in the blocks of all lower ranks.
func (b blocks) Before(rank int, w Window) (sum int) {
	if b.counts == nil {
		return w.Clip(b.Count) * rank
	}
	for _, n := range b.counts[:rank] {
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
func (p *Pass) Elements(w Window) int {
	if p.Shape == Whole {
		return p.Blocks.Before(1, w)
	}
	return p.Blocks.Before(p.Ranks, w)
}

// LengthFor returns the length of the windows whose elements, of a size, take at most so many bytes.
func (p *Pass) LengthFor(bytes, size int) int {
	if p.Shape != Whole {
		size *= p.Ranks
	}
	return max(bytes/size/Unit*Unit, Unit)
}

// ShapeOf returns how an operation's blocks move.
func ShapeOf(o plan.Operation) shape {
	switch dst, src := o.Extents(true); {
	case dst == plan.AllBlocks && src == plan.AllBlocks:
		return Transpose
	case dst == plan.AllBlocks:
		return collect
	case src == plan.AllBlocks:
		return distribute
	}
	return Whole
}

// BlocksOf returns those of a call.
func BlocksOf(r *plan.Request) blocks {
	if r.Uneven {
		return blocks{counts: r.Counts}
	}
	return blocks{Count: r.Count}
}
