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

// from returns the rest of the block that an offset lies in.
func (l *List) from(offset int) []byte {
	i := sort.SearchInts(l.ends, offset+1)
	return l.Blocks[i][len(l.Blocks[i])-(l.ends[i]-offset):]
}

// serves reports whether each step of a plan stays within one block, of a list that is that space.
func (l *List) serves(p *cachedPlan, space plan.Space) bool {
	for i := range p.Steps {
		s := &p.Steps[i]
		within := func(at *plan.Place) bool {
			return at.Space != space || s.Count == 0 || len(l.from(at.Offset)) >= s.Count*p.sizes[bit(at.Wide)]
		}
		if (s.Kind == plan.Send || s.Kind == plan.Copy) && !within(&s.Src) || s.Kind != plan.Send && !within(&s.Dst) {
			return false
		}
		for j := range s.Operands {
			if o := &s.Operands[j]; o.Peer == plan.Local && !within(&o.Place) {
				return false
			}
		}
	}
	return true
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
	p, shared := r.cache.get(r, call, false), overlap(pieces)
	packSrc, packDst := srcList != nil && (shared || !srcList.serves(p, plan.Src)), dstList != nil && (shared || !dstList.serves(p, plan.Dst))
	if call.InPlace && (packSrc || packDst) {
		apart := *call
		apart.InPlace = false
		p = r.cache.get(r, &apart, false)
	}
	if packSrc {
		src, srcList = slices.Concat(srcList.Blocks...), nil
	}
	if packDst {
		dst, r.unpack, dstList = make([]byte, dstList.Size()), dstList, nil
	}
	r.algorithm, r.fusing = p.Algorithm, false
	r.executor.start(p, dst, src)
	r.executor.lists[plan.Dst], r.executor.lists[plan.Src] = dstList, srcList
}

// endListed deals out a result that was packed.
func (r *Runner) endListed(failed bool) {
	if r.unpack != nil && !failed {
		rest := r.executor.spaces[plan.Dst]
		for _, b := range r.unpack.Blocks {
			rest = rest[copy(b, rest):]
		}
	}
	r.unpack, r.executor.lists = nil, [3]*List{}
}
