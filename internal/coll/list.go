package coll

import (
	"cmp"
	"slices"
	"sort"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A List stands for a buffer that has a block for each rank, where the blocks lie anywhere.
type List struct {
	Blocks [][]byte
	ends   []int // of each block, if they lay back to back
}

// NewList returns the list of some blocks.
func NewList(blocks [][]byte) *List {
	l, end := &List{blocks, make([]int, len(blocks))}, 0
	for i, b := range blocks {
		end += len(b)
		l.ends[i] = end
	}
	return l
}

// Size returns the bytes of all blocks. A nil list has none.
func (l *List) Size() int {
	if l == nil {
		return 0
	}
	return l.ends[len(l.ends)-1]
}

// locate returns the block in which a place begins, and how far that block begins from the first.
func (l *List) locate(p *place) (block, start int) {
	block = sort.SearchInts(l.ends, p.from+1)
	return block, l.ends[block] - len(l.Blocks[block])
}

// places yields those of a step that are in a space, and not empty.
func (s *step) places(space plan.Space, yield func(*place)) {
	visit := func(p *place) {
		if p.space == int(space) && p.to > p.from {
			yield(p)
		}
	}
	visit(&s.dst)
	visit(&s.src)
	for i := range s.operands {
		if o := &s.operands[i]; o.channel == nil {
			visit(&o.place)
		}
	}
}

// serves reports whether each step of a plan stays within one block, of a list that is that space.
func (l *List) serves(p *Plan, space plan.Space) bool {
	within := true
	for i := range p.steps {
		p.steps[i].places(space, func(at *place) {
			block, _ := l.locate(at)
			within = within && at.to <= l.ends[block]
		})
	}
	return within
}

// A listedCall is what a call with lists needs besides its plan.
type listedCall struct {
	current  bool
	steps    []step // the plan's, with their places in the blocks
	operands []operand
	unpack   *List // where a packed result belongs
}

// ownSteps gives the executor a copy of its steps.
func (c *listedCall) ownSteps(x *executor) {
	c.steps, c.operands = append(c.steps[:0], x.steps...), c.operands[:0]
	for i := range c.steps {
		s, first := &c.steps[i], len(c.operands)
		c.operands = append(c.operands, s.operands...)
		s.operands = c.operands[first:]
	}
	x.steps = c.steps
}

// standIn makes each block a space of the executor's, and moves there the places that were in the space given.
func (l *List) standIn(x *executor, space plan.Space) {
	if l == nil {
		return
	}
	for i := range x.steps {
		x.steps[i].places(space, func(at *place) {
			block, start := l.locate(at)
			at.space, at.from, at.to = len(x.spaces)+block, at.from-start, at.to-start
		})
	}
	x.spaces = append(x.spaces, l.Blocks...)
}

// overlap reports whether any two pieces of memory share a byte. It sorts them.
func overlap(pieces [][]byte) bool {
	slices.SortFunc(pieces, func(a, b []byte) int { return cmp.Compare(buffer.Address(a), buffer.Address(b)) })
	var end uintptr
	for _, p := range pieces {
		if len(p) > 0 {
			if buffer.Address(p) < end {
				return true
			}
			end = buffer.Address(p) + uintptr(len(p))
		}
	}
	return false
}

// StartListed is Start for a call that has a list in the place of dst, of src, or of both. Steps work on the blocks
// where they are. Only if they overlap, or the plan moves several at once, are they packed into one piece.
func (r *Runner) StartListed(call *plan.Request, dst, src []byte, dstList, srcList *List, request *progress.Request) {
	r.request, r.large = request, r.Worker.Outgrows(len(dst)+len(src)+dstList.Size()+srcList.Size())
	pieces := make([][]byte, 0, 16)
	for _, l := range [2]*List{dstList, srcList} {
		if l != nil {
			pieces = append(pieces, l.Blocks...)
		}
	}
	if !call.InPlace {
		pieces = append(pieces, dst, src)
	}
	p, shared := r.planFor(call, false), overlap(pieces)
	packSrc, packDst := srcList != nil && (shared || !srcList.serves(p, plan.Src)), dstList != nil && (shared || !dstList.serves(p, plan.Dst))
	if call.InPlace && (packSrc || packDst) {
		apart := *call
		apart.InPlace = false
		p = r.planFor(&apart, false)
	}
	if packSrc {
		src, srcList = slices.Concat(srcList.Blocks...), nil
	}
	if packDst {
		dst, r.listed.unpack, dstList = make([]byte, dstList.Size()), dstList, nil
	}
	r.executor.bind(dst, src)
	r.startPart(p, 0)
	r.listed.current = true
	r.listed.ownSteps(&r.executor)
	dstList.standIn(&r.executor, plan.Dst)
	srcList.standIn(&r.executor, plan.Src)
}

// endListed deals out a result that was packed.
func (r *Runner) endListed(failed bool) {
	x := &r.executor
	if r.listed.unpack != nil && !failed {
		rest := x.spaces[plan.Dst]
		for _, b := range r.listed.unpack.Blocks {
			rest = rest[copy(b, rest):]
		}
	}
	clear(x.spaces[ownSpaces:])
	r.listed.current, r.listed.unpack, x.spaces = false, nil, x.spaces[:ownSpaces]
}
