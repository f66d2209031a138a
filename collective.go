package tutti

import (
	"cmp"
	"context"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/engine"
	"github.com/tutti/tutti/internal/plan"
)

// Op is a reduction.
type Op uint8

// The reductions. Integers wrap around, and their Avg is the wrapped sum, divided toward zero. Min and Max
// pass NaN on, and put -0 below +0.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
)

func (op Op) String() string { return elem.Op(op).String() }

// Barrier returns once all ranks have called it.
func (c *Comm) Barrier(ctx context.Context) error {
	return c.even(ctx, &engine.Args{Operation: plan.Barrier})
}

// Broadcast copies root's buf to that of every other rank.
func (c *Comm) Broadcast(ctx context.Context, buf Buffer, root int) error {
	return c.even(ctx, &engine.Args{Operation: plan.Broadcast, Dst: buf.view, Root: root})
}

// AllReduce reduces the src of all ranks, element by element, into the dst of every rank.
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	return c.even(ctx, &engine.Args{Operation: plan.AllReduce, Dst: dst.view, Src: src.view, Op: elem.Op(op)})
}

// Reduce is like AllReduce, but only root gets the result.
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int) error {
	return c.even(ctx, &engine.Args{Operation: plan.Reduce, Dst: dst.view, Src: src.view, Op: elem.Op(op), Root: root})
}

// ReduceScatter reduces the src of all ranks, and gives rank i block i of the result. src is Size times
// as long as dst.
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op) error {
	return c.even(ctx, &engine.Args{Operation: plan.ReduceScatter, Dst: dst.view, Src: src.view, Op: elem.Op(op)})
}

// AllGather copies the src of rank i to block i of every dst, which is Size times as long.
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer) error {
	return c.even(ctx, &engine.Args{Operation: plan.AllGather, Dst: dst.view, Src: src.view})
}

// AllToAll copies block j of rank i's src to block i of rank j's dst. Both have Size equal blocks.
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer) error {
	return c.even(ctx, &engine.Args{Operation: plan.AllToAll, Dst: dst.view, Src: src.view})
}

// Gather is like AllGather, but only root gets the result.
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int) error {
	return c.even(ctx, &engine.Args{Operation: plan.Gather, Dst: dst.view, Src: src.view, Root: root})
}

// Scatter copies block i of root's src, which is Size times as long as dst, to the dst of rank i.
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int) error {
	return c.even(ctx, &engine.Args{Operation: plan.Scatter, Dst: dst.view, Src: src.view, Root: root})
}

// ReduceScatterV is ReduceScatter where block i has counts[i] elements. All ranks give the same counts.
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int) error {
	return c.uneven(ctx, &engine.Args{Operation: plan.ReduceScatter, Dst: dst.view, Src: src.view, Op: elem.Op(op)}, counts, nil)
}

// AllGatherV is AllGather where block i has counts[i] elements. All ranks give the same counts.
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int) error {
	return c.uneven(ctx, &engine.Args{Operation: plan.AllGather, Dst: dst.view, Src: src.view}, counts, nil)
}

// AllToAllV is AllToAll where this rank sends srcCounts[i] elements to rank i, and receives dstCounts[i]
// from it. In place, the two lists must be equal.
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstCounts, srcCounts []int) error {
	return c.uneven(ctx, &engine.Args{Operation: plan.AllToAll, Dst: dst.view, Src: src.view}, srcCounts, dstCounts)
}

// GatherV is Gather where block i has counts[i] elements. Only root's counts matter.
func (c *Comm) GatherV(ctx context.Context, dst, src Buffer, counts []int, root int) error {
	return c.uneven(ctx, &engine.Args{Operation: plan.Gather, Dst: dst.view, Src: src.view, Root: root}, counts, nil)
}

// ScatterV is Scatter where block i has counts[i] elements. Only root's counts matter.
func (c *Comm) ScatterV(ctx context.Context, dst, src Buffer, counts []int, root int) error {
	return c.uneven(ctx, &engine.Args{Operation: plan.Scatter, Dst: dst.view, Src: src.view, Root: root}, counts, nil)
}

func (c *Comm) even(ctx context.Context, args *engine.Args) error {
	if c != nil && ctx != nil {
		if known, err := c.inner().Repeat(ctx, args); known {
			return err
		}
	}
	return c.collective(ctx, argumentsOf(args), args)
}

func (c *Comm) uneven(ctx context.Context, args *engine.Args, counts, recvCounts []int) error {
	a := argumentsOf(args)
	a.Uneven, a.Counts, a.RecvCounts = true, counts, recvCounts
	return c.collective(ctx, a, nil)
}

func (c *Comm) collective(ctx context.Context, a *arguments, repeatable *engine.Args) error {
	err := c.checkCall(ctx)
	if err == nil {
		err = a.check(c.Rank(), c.Size())
	}
	if err != nil {
		return inCall(a.name(), err)
	}
	return c.inner().Run(ctx, &a.Call, repeatable)
}

// AllReduceMany reduces each src[i] into dst[i], as one call that sends small tensors together. All have
// one type.
func (c *Comm) AllReduceMany(ctx context.Context, dst, src []Buffer, op Op) error {
	l := getLists()
	defer l.put()
	for _, b := range dst {
		l.dst = append(l.dst, b.view)
	}
	for _, b := range src {
		l.src = append(l.src, b.view)
	}
	t, err := l.checkMany(elem.Op(op))
	if err = cmp.Or(c.checkCall(ctx), err); err != nil {
		return inCall("AllReduceMany", err)
	}
	return c.inner().AllReduceMany(ctx, l.dst, l.src, t, elem.Op(op))
}

// BroadcastBytes returns root's data on every rank. Only root needs to know its length; the others' data
// is ignored.
func (c *Comm) BroadcastBytes(ctx context.Context, data []byte, root int) ([]byte, error) {
	err := c.checkCall(ctx)
	if err == nil {
		err = checkRank("root", root, c.Size())
	}
	if err != nil {
		return nil, inCall("BroadcastBytes", err)
	}
	return c.inner().BroadcastBytes(ctx, data, root)
}
