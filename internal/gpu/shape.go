package gpu

import (
	"math"

	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/plan"
)

// A pass is one fused step of a team. Mates that have no source or no destination in it post none.
type pass struct {
	shape  shape
	spec   kernels.Spec
	blocks blocks
	ranks  int    // of the communicator, and so how many blocks there are
	window window // the part of each block that moves
	rooted bool   // only the root has a source
	root   int
	last   bool // nothing follows it in its call

	// Between teams, and in the halves of pullInTwo, the window is cut into so many rails. One side of the pass is
	// then the buffers of the first mates, each of which holds just its rail: the destinations if inward is set, and
	// else the sources.
	rails  int
	inward bool
}

func (p *pass) outward() bool { return p.rails > 0 && !p.inward }

// rail returns one rail's share of the window, or all of that if there are no rails.
func (p *pass) rail(i int) window { return p.window.share(i, max(p.rails, 1)) }

// A shape says which sources go to which destinations.
type shape uint8

const (
	whole      shape = iota // all sources, folded, to all destinations
	collect                 // each mate's source to its rank's block of all destinations
	distribute              // each mate's block of all sources, folded, to its destination
	transpose               // block j of mate i's source to block i of mate j's destination
	blockwise               // as whole, for each block
)

// blocked reports whether the destinations, and the sources, have a block for each rank.
func (s shape) blocked() (dst, src bool) {
	return s != whole && s != distribute, s != whole && s != collect
}

// blocks gives the elements of each rank's block: count, unless there is a list.
type blocks struct {
	count  int
	counts []int
}

func (b blocks) of(rank int) int {
	if b.counts == nil {
		return b.count
	}
	return b.counts[rank]
}

func (b blocks) longest() int {
	longest := b.count
	for _, n := range b.counts {
		longest = max(longest, n)
	}
	return longest
}

// before returns the elements that a window has in the blocks of all lower ranks.
func (b blocks) before(rank int, w window) (sum int) {
	if b.counts == nil {
		return w.clip(b.count) * rank
	}
	for _, n := range b.counts[:rank] {
		sum += w.clip(n)
	}
	return sum
}

// A window is a range of elements, the same in every block. A buffer holds one window of its blocks, back to back.
type window struct{ from, to int }

var everything = window{0, math.MaxInt}

// clip returns how many of a block's elements are in w.
func (w window) clip(count int) int { return max(min(count, w.to)-w.from, 0) }

func (w window) length() int { return w.to - w.from }

// parts returns how many parts of a length w has; at least one.
func (w window) parts(length int) int { return max((w.length()+length-1)/length, 1) }

func (w window) part(i, length int) window {
	from := min(w.from+i*length, w.to)
	return window{from, min(from+length, w.to)}
}

// unit is a number of elements by which each part of a buffer is as well aligned as the whole.
const unit = 256

// share returns one of n parts of w.
func (w window) share(i, n int) window { return w.part(i, (w.parts(n)+unit-1)/unit*unit) }

// elements returns how many a window has in all blocks.
func (p *pass) elements(w window) int {
	if p.shape == whole {
		return p.blocks.before(1, w)
	}
	return p.blocks.before(p.ranks, w)
}

// lengthFor returns the length of the windows whose elements, of a size, take at most so many bytes.
func (p *pass) lengthFor(bytes, size int) int {
	if p.shape != whole {
		size *= p.ranks
	}
	return max(bytes/size/unit*unit, unit)
}

// shapeOf returns how an operation's blocks move.
func shapeOf(o plan.Operation) shape {
	switch dst, src := o.Extents(true); {
	case dst == plan.AllBlocks && src == plan.AllBlocks:
		return transpose
	case dst == plan.AllBlocks:
		return collect
	case src == plan.AllBlocks:
		return distribute
	}
	return whole
}

// blocksOf returns those of a call.
func blocksOf(r *plan.Request) blocks {
	if r.Uneven {
		return blocks{counts: r.Counts}
	}
	return blocks{count: r.Count}
}
