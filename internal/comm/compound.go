package comm

import (
	"context"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/shared"
)

// Tensors below maxPacked bytes are copied into batches of at most maxBatch. Larger ones take longer
// to copy twice than a call of their own does to start.
const (
	maxPacked = 128 << 10
	maxBatch  = 1 << 20
)

// AllReduceMany checks its arguments, and reduces each of src into the same entry of dst, as one call.
func (c *Comm) AllReduceMany(ctx context.Context, dst, src []buffer.View, op elem.Op) error {
	t, err := checkMany(dst, src, op)
	if err != nil {
		return callError("AllReduceMany", 0, err)
	}
	if slices.ContainsFunc(src, func(v buffer.View) bool { return v.Device() != nil }) {
		for i := range src {
			if err := c.Collective(ctx, &Call{Request: allReduce(dst[i], src[i], t, op), Dst: dst[i], Src: src[i]}); err != nil {
				return err
			}
		}
		return nil
	}
	var held []*shared.Segment
	defer func() {
		for _, s := range held {
			s.Release()
		}
	}()
	total, digest := 0, uint64(len(src))
	for i := range src {
		total, digest = total+src[i].Len(), mix(digest, uint64(src[i].Len()))
		for _, v := range [2]buffer.View{dst[i], src[i]} {
			if s := shared.Hold(v.Bytes()); s != nil {
				held = append(held, s)
			}
		}
	}
	c.engine.Lock()
	defer c.engine.Unlock()
	if err := c.begin(ctx, named(callMany).reducing(op).with(flagListed).rooted(int(digest)).sized(total, t)); err != nil {
		return err
	}
	if total == 0 {
		return c.end(c.run(ctx, &plan.Request{Operation: plan.Barrier, Type: elem.Uint8}, nil, nil))
	}
	return c.end(c.reduceMany(ctx, dst, src, t, op))
}

func allReduce(dst, src buffer.View, t elem.Type, op elem.Op) plan.Request {
	return plan.Request{Operation: plan.AllReduce, Type: t, Op: op, Count: src.Len(), InPlace: dst.Addr() == src.Addr()}
}

func (c *Comm) reduceMany(ctx context.Context, dst, src []buffer.View, t elem.Type, op elem.Op) error {
	for from, to := 0, 0; from < len(src); from = to {
		// A batch is the small tensors up to the one that would overfill it. Large ones go by themselves.
		c.packed = c.packed[:0]
		for ; to < len(src); to++ {
			if size := src[to].Size(); size >= maxPacked {
				r := allReduce(dst[to], src[to], t, op)
				if err := c.run(ctx, &r, dst[to].Bytes(), src[to].Bytes()); err != nil {
					return err
				}
			} else if len(c.packed)+size <= maxBatch {
				c.packed = append(c.packed, src[to].Bytes()...)
			} else {
				break
			}
		}
		if len(c.packed) == 0 {
			continue
		}
		batch := buffer.FromBytes(c.packed, t)
		r := allReduce(batch, batch, t, op)
		if err := c.run(ctx, &r, c.packed, c.packed); err != nil {
			return err
		}
		rest := c.packed
		for _, v := range dst[from:to] {
			if v.Size() < maxPacked {
				rest = rest[copy(v.Bytes(), rest):]
			}
		}
	}
	return nil
}

// BroadcastBytes returns root's data on every rank.
func (c *Comm) BroadcastBytes(ctx context.Context, data []byte, root int) ([]byte, error) {
	if err := checkRank("root", root, c.Size()); err != nil {
		return nil, callError("BroadcastBytes", 0, err)
	}
	defer shared.Hold(data).Release()
	c.engine.Lock()
	defer c.engine.Unlock()
	if err := c.begin(ctx, named(callBytes).rooted(root)); err != nil {
		return nil, err
	}
	length := []int64{int64(len(data))}
	r := plan.Request{Operation: plan.Broadcast, Type: elem.Int64, Root: root, Count: 1}
	err := c.run(ctx, &r, buffer.Of(length, elem.Int64).Bytes(), nil)
	if err == nil && c.Rank() != root {
		data, err = c.makeRoom(length[0])
	}
	if err == nil {
		r.Type, r.Count = elem.Uint8, len(data)
		err = c.run(ctx, &r, data, nil)
	}
	if err != nil {
		data = nil
	}
	return data, c.end(err)
}

// makeRoom allocates bytes whose length a peer gave.
func (c *Comm) makeRoom(length int64) ([]byte, error) {
	if total := machine.Describe().Memory; length < 0 || total > 0 && length > int64(total) {
		c.group.abort(fmt.Errorf("the root's %d bytes are more than this host's memory", length))
		return nil, c.group.err()
	}
	return make([]byte, length), nil
}
