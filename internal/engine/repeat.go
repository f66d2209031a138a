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
	large            bool
}

type shapeKey struct {
	form               uint64 // the operation, the reduction, and both types
	dstCount, srcCount int
	root               int
}

const (
	shapeBits  = 6
	shapeSlots = 1 << shapeBits
)

// shape returns the key for a and its slot in the table. Buffers that overlap have their distance in it.
func (a *Args) shape() (key shapeKey, slot uint64, ok bool) {
	form := uint64(a.Operation) | uint64(a.Op)<<8 | uint64(a.Dst.Type())<<16 | uint64(a.Src.Type())<<24
	distance := int(a.Src.Addr() - a.Dst.Addr())
	if distance < a.Dst.Size() && -distance < a.Src.Size() {
		if distance <= math.MinInt32 || distance > math.MaxInt32 {
			return key, 0, false
		}
		form |= uint64(distance-math.MinInt32) << 32
	}
	key = shapeKey{form, a.Dst.Len(), a.Src.Len(), a.Root}
	slot = (form + uint64(key.dstCount)<<36 + uint64(key.srcCount)<<12 + uint64(key.root)<<5) * 0x9e3779b97f4a7c15 >> (64 - shapeBits)
	return key, slot, a.Dst.OnHost() && a.Src.OnHost()
}

// remember notes that args have made call, which is one plan on host memory.
func (c *Comm) remember(args *Args, call *Call, sig signature) {
	key, slot, ok := args.shape()
	if !ok {
		return
	}
	if c.shapes == nil {
		c.shapes = new([shapeSlots]shape)
	}
	dst, src := call.Dst.Size(), call.Src.Size()
	c.shapes[slot] = shape{key, sig, sig.words(), sig.hash(), c.plans.get(c, &call.Request), dst, src, c.engine.outgrowsCache(dst + src)}
}

// Repeat runs a call if it has the shape of an earlier one, and reports whether it has.
func (c *Comm) Repeat(ctx context.Context, args *Args) (known bool, err error) {
	key, slot, ok := args.shape()
	e := c.engine
	e.lock()
	if !ok || c.shapes == nil || c.shapes[slot].key != key {
		e.unlock()
		return false, nil
	}
	s := &c.shapes[slot]
	if err = c.beginHashed(ctx, &s.sig, s.hash); err == nil {
		dst, src := args.Dst.Bytes()[:s.dstSize], args.Src.Bytes()[:s.srcSize]
		c.bytes = max(len(dst), len(src))
		if done := c.express(ctx, s, dst, src); done < len(s.plan.Steps) || c.group.err() != nil {
			err = c.finish(ctx, s, done, dst, src)
		} else {
			c.rounds++
		}
		err = c.end(err)
	}
	e.unlock()
	return true, err
}

// finish runs the steps that are left. They may release the lock, so the buffers have to be held.
func (c *Comm) finish(ctx context.Context, s *shape, done int, dst, src []byte) error {
	defer shared.Hold(dst).Release()
	defer shared.Hold(src).Release()
	return c.runPlan(ctx, s.plan, done, dst, src, s.large)
}

// Free releases memory from shared.Alloc. An express call holds the lock in place of its memory, so Free
// waits for that first.
func (c *Comm) Free(p []byte) error {
	if c != nil {
		c.engine.lock()
		c.engine.unlock()
	}
	return shared.Free(p)
}
