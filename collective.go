package tutti

import (
	"cmp"
	"context"
	"fmt"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// Op is a reduction.
type Op uint8

// The reductions. Integers wrap around, and their Avg is the wrapped sum, divided toward zero. Min and Max
// pass NaN on, and put -0 below +0. Subnormals are kept, and a NaN in a result is the canonical one of its type.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
)

func (op Op) String() string {
	if op > Avg {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return elem.Op(op).String()
}

// check refuses the numbers past Avg, to which other bindings give a meaning.
func (op Op) check() error {
	if op > Avg {
		return fmt.Errorf("op is %v, which is no reduction; use Sum, Prod, Min, Max or Avg", op)
	}
	return nil
}

// Barrier returns once all ranks have called it.
func (c *Comm) Barrier(ctx context.Context) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.Barrier}})
}

// Broadcast copies root's buf to that of every other rank.
func (c *Comm) Broadcast(ctx context.Context, buf Buffer, root int) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.Broadcast, Root: root}, Dst: buf.view})
}

// AllReduce reduces the src of all ranks, element by element, into the dst of every rank.
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.AllReduce, Op: elem.Op(op)}, Dst: dst.view, Src: src.view})
}

// Reduce is like AllReduce, but only root gets the result.
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.Reduce, Op: elem.Op(op), Root: root},
		Dst:     dst.view, Src: src.view,
	})
}

// ReduceScatter reduces the src of all ranks, and gives rank i block i of the result. src is Size times
// as long as dst.
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.ReduceScatter, Op: elem.Op(op)}, Dst: dst.view, Src: src.view})
}

// AllGather copies the src of rank i to block i of every dst, which is Size times as long.
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.AllGather}, Dst: dst.view, Src: src.view})
}

// AllToAll copies block j of rank i's src to block i of rank j's dst. Both have Size equal blocks.
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.AllToAll}, Dst: dst.view, Src: src.view})
}

// Gather is like AllGather, but only root gets the result.
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.Gather, Root: root}, Dst: dst.view, Src: src.view})
}

// Scatter copies block i of root's src, which is Size times as long as dst, to the dst of rank i.
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int) error {
	return c.collective(ctx, &comm.Call{Request: plan.Request{Operation: plan.Scatter, Root: root}, Dst: dst.view, Src: src.view})
}

// ReduceScatterV is ReduceScatter where block i has counts[i] elements. All ranks give the same counts.
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.ReduceScatter, Op: elem.Op(op), Uneven: true, Counts: counts},
		Dst:     dst.view, Src: src.view,
	})
}

// AllGatherV is AllGather where block i has counts[i] elements. All ranks give the same counts.
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.AllGather, Uneven: true, Counts: counts},
		Dst:     dst.view, Src: src.view,
	})
}

// AllToAllV is AllToAll where this rank sends srcCounts[i] elements to rank i, and receives dstCounts[i]
// from it. In place, the two lists must be equal.
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstCounts, srcCounts []int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.AllToAll, Uneven: true, Counts: srcCounts, RecvCounts: dstCounts},
		Dst:     dst.view, Src: src.view,
	})
}

// GatherV is Gather where block i has counts[i] elements. Only root's counts matter.
func (c *Comm) GatherV(ctx context.Context, dst, src Buffer, counts []int, root int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.Gather, Root: root, Uneven: true, Counts: counts},
		Dst:     dst.view, Src: src.view,
	})
}

// ScatterV is Scatter where block i has counts[i] elements. Only root's counts matter.
func (c *Comm) ScatterV(ctx context.Context, dst, src Buffer, counts []int, root int) error {
	return c.collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.Scatter, Root: root, Uneven: true, Counts: counts},
		Dst:     dst.view, Src: src.view,
	})
}

func (c *Comm) collective(ctx context.Context, call *comm.Call) error {
	if c == nil || ctx == nil || Op(call.Op) > Avg {
		return inCall(call.Name(), cmp.Or(c.checkCall(ctx), Op(call.Op).check()))
	}
	return c.told(c.inner.Collective(ctx, call))
}

// AllReduceMany reduces each src[i] into dst[i], as one call that sends small tensors together. All have
// one type.
func (c *Comm) AllReduceMany(ctx context.Context, dst, src []Buffer, op Op) error {
	if err := cmp.Or(c.checkCall(ctx), op.check()); err != nil {
		return inCall("AllReduceMany", err)
	}
	l := viewLists.get()
	defer viewLists.put(l)
	for _, side := range [2][]Buffer{dst, src} {
		for _, b := range side {
			*l = append(*l, b.view)
		}
	}
	return c.told(c.inner.AllReduceMany(ctx, (*l)[:len(dst)], (*l)[len(dst):], elem.Op(op)))
}

// BroadcastBytes returns root's data on every rank. Only root needs to know its length; the others' data
// is ignored.
func (c *Comm) BroadcastBytes(ctx context.Context, data []byte, root int) ([]byte, error) {
	if err := c.checkCall(ctx); err != nil {
		return nil, inCall("BroadcastBytes", err)
	}
	data, err := c.inner.BroadcastBytes(ctx, data, root)
	return data, c.told(err)
}
