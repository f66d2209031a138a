package engine

import (
	"context"
	"math"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/shared"
)

// Args are those of a collective with even blocks, as the user gave them.
type Args struct {
	Dst, Src  buffer.View
	Root      int
	Operation plan.Operation
	Op        elem.Op
}

// A shape is arguments that have passed the checks, apart from where the buffers are, and all that
// follows from them. Training repeats a few shapes without end, so each is worked out once.
type shape struct {
	key              shapeKey
	sig              signature
	words            [2]uint64 // of sig
	hash             uint64
	plan             *cachedPlan
	dstSize, srcSize int // bytes; none of a buffer that this rank ignores
	overlap          int
	large            bool
}

type shapeKey struct {
	form               uint64 // the operation, the reduction, both types, and whether the buffers start together
	dstCount, srcCount int
	root               int
}

const (
	shapeBits  = 6
	shapeSlots = 1 << shapeBits
)

// shape returns the key for a, and its slot in the table.
func (a *Args) shape() (key shapeKey, slot uint64) {
	form := uint64(a.Operation) | uint64(a.Op)<<8 | uint64(a.Dst.Type())<<16 | uint64(a.Src.Type())<<24
	if a.Src.Addr() == a.Dst.Addr() {
		form |= 1 << 32
	}
	key = shapeKey{form, a.Dst.Len(), a.Src.Len(), a.Root}
	return key, (form + uint64(key.dstCount)<<36 + uint64(key.srcCount)<<12 + uint64(key.root)<<5) * 0x9e3779b97f4a7c15 >> (64 - shapeBits)
}

// apart is the overlap of buffers that have none.
const apart = math.MaxInt

// overlapOf returns how far into Dst Src starts, if the two share a byte.
func (s *shape) overlapOf(a *Args) int {
	if distance := int(a.Src.Addr() - a.Dst.Addr()); distance < s.dstSize && -distance < s.srcSize {
		return distance
	}
	return apart
}

// remember notes that args have made call, which is one plan on host memory.
func (c *Comm) remember(args *Args, call *Call, sig signature) {
	if c.shapes == nil {
		c.shapes = new([shapeSlots]shape)
	}
	key, slot := args.shape()
	s, dst, src := &c.shapes[slot], call.Dst.Size(), call.Src.Size()
	*s = shape{key: key, sig: sig, words: sig.words(), hash: sig.hash(), plan: c.plans.get(c, &call.Request), dstSize: dst, srcSize: src}
	s.overlap, s.large = s.overlapOf(args), c.engine.outgrowsCache(dst+src, c.engine.thresholds.largeCall)
}

// Repeat runs a call if it has the shape of an earlier one, and reports whether it has.
func (c *Comm) Repeat(ctx context.Context, args *Args) (known bool, err error) {
	if !args.Dst.OnHost() || !args.Src.OnHost() {
		return false, nil
	}
	defer shared.Hold(args.Dst.Bytes()).Release()
	defer shared.Hold(args.Src.Bytes()).Release()
	e := c.engine
	e.lock()
	key, slot := args.shape()
	if c.shapes == nil || c.shapes[slot].key != key || c.shapes[slot].overlap != c.shapes[slot].overlapOf(args) {
		e.unlock()
		return false, nil
	}
	s := &c.shapes[slot]
	if err = c.beginHashed(ctx, &s.sig, s.hash); err == nil {
		c.bytes = max(s.dstSize, s.srcSize)
		if s.plan == c.fusion.encore.plan && c.fusion.holdAgain(s, args) {
			err = c.runEncore(ctx, s, args)
		} else if done := c.express(ctx, s, args); done < len(s.plan.Steps) || c.group.err() != nil {
			err = c.runPlan(ctx, s.plan, done, args.Dst.Prefix(s.dstSize), args.Src.Prefix(s.srcSize), s.large)
		} else {
			c.rounds++
		}
		err = c.end(err)
	}
	e.unlock()
	return true, err
}
