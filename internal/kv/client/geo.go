package client

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// geo is a store whose workers train copies of their own. Every few steps, each pushes how far its copy has
// moved, over the number of workers, and fetches a new one. To the servers that is asynchronous SGD at rate 1.
type geo struct {
	*remote
	all []*key
}

// A replica is a worker's copy of a key.
type replica struct {
	unsent  uint64 // the number of the latest push, if the servers have yet to hear of it
	fetched bool

	// Of a dense value.
	block *shard.Block
	base  []byte // what was fetched

	// Of a table.
	rows   *table.Table
	bases  table.Batch    // what was fetched
	pushed []bool         // for each of those
	places map[uint64]int // among them
}

func (g *geo) init(ctx context.Context, k *key, value []byte) error {
	spec := k.Spec
	spec.Optimizer = optimizer.New(optimizer.SGD, 1)
	if err := g.place(ctx, k, spec, value); err != nil {
		return err
	}
	if k.replica = new(replica); k.Sparse() {
		config := table.Config{Width: k.Table.Width}
		if k.Table.Evict > 0 {
			config.Evict = max(k.Table.Evict, g.config.GeoSteps+1) // no row that is fetched must expire
		}
		k.replica.rows, k.replica.places = table.New(config, k.Optimizer), map[uint64]int{}
	} else {
		size := len(value)
		k.replica.block, k.replica.base = &shard.Block{Value: make([]byte, size), State: make([]byte, size*k.Optimizer.Slots())}, make([]byte, size)
	}
	g.all = append(g.all, k)
	return nil
}

func (g *geo) do(ctx context.Context, ops []*op) error {
	pushes := slices.DeleteFunc(slices.Clone(ops), func(o *op) bool { return !given(o.Push) })
	if err := g.fetch(ctx, pushes); err != nil {
		return err
	}
	var due []*key
	for _, o := range pushes {
		if err := o.stepReplica(); err != nil {
			return o.about(ops, refusal{err})
		}
		if o.number%uint64(g.config.GeoSteps) == 0 {
			due = append(due, o.key)
		}
	}
	if err := g.send(ctx, due); err != nil {
		return err
	}
	// A copy that has not moved is fetched afresh, so that a worker that only pulls sees the others' work.
	pulls := slices.DeleteFunc(slices.Clone(ops), func(o *op) bool { return !given(o.Pull) })
	for _, o := range pulls {
		if o.key.replica.unsent == 0 {
			o.key.forgetReplica()
		}
	}
	err := g.fetch(ctx, pulls)
	for _, o := range pulls {
		if r := o.key.replica; err == nil && r.rows != nil {
			err = r.rows.Pull(buffer.As[float32](o.Pull.Bytes()), o.IDs, false)
		} else if err == nil {
			copy(o.Pull.Bytes(), r.block.Value)
		}
	}
	return err
}

func (k *key) forgetReplica() {
	r := k.replica
	r.fetched, r.unsent = false, 0
	r.bases.IDs, r.bases.Rows, r.pushed = r.bases.IDs[:0], r.bases.Rows[:0], r.pushed[:0]
	if clear(r.places); r.rows != nil && k.Optimizer.StateLen(1) == 0 {
		r.rows.Clear()
	}
}

// fetch pulls what the replicas lack for ops.
func (g *geo) fetch(ctx context.Context, ops []*op) error {
	var fetches []*op
	for _, o := range ops {
		r, fetch := o.key.replica, &op{Op: Op{Key: o.Key, Peek: o.Peek, Priority: o.Priority}, key: o.key}
		if r.rows == nil && !r.fetched {
			fetch.Pull = buffer.FromBytes(r.base, o.key.Elem())
		}
		for _, id := range o.IDs {
			if _, ok := r.places[id]; !ok {
				r.places[id], fetch.IDs = len(r.bases.IDs)+len(fetch.IDs), append(fetch.IDs, id)
			}
		}
		if len(fetch.IDs) > 0 {
			fetch.Pull = buffer.Of(make([]float32, len(fetch.IDs)*o.key.Table.Width), elem.Float32)
		}
		if given(fetch.Pull) {
			fetches = append(fetches, fetch)
		}
	}
	err := g.remote.do(ctx, fetches)
	for _, fetch := range fetches {
		err = fetch.key.replica.take(fetch, err)
	}
	return err
}

// take puts what has been fetched in r or, after an error, undoes what fetch has noted.
func (r *replica) take(fetch *op, err error) error {
	if r.rows == nil {
		copy(r.block.Value, r.base)
		r.fetched = err == nil
		return err
	}
	rows := table.Batch{IDs: fetch.IDs, Rows: buffer.As[float32](fetch.Pull.Bytes())}
	if err == nil {
		if err = r.rows.Set(rows); err != nil {
			err = refusal{err}
		}
	}
	if err != nil {
		for _, id := range fetch.IDs {
			delete(r.places, id)
		}
		return err
	}
	r.bases.IDs, r.bases.Rows = append(r.bases.IDs, rows.IDs...), append(r.bases.Rows, rows.Rows...)
	r.pushed = append(r.pushed, make([]bool, len(rows.IDs))...)
	return nil
}

func (o *op) stepReplica() error {
	k, r := o.key, o.key.replica
	r.unsent = o.number
	if k.Sparse() {
		for _, id := range o.IDs {
			r.pushed[r.places[id]] = true
		}
		return r.rows.Push(o.rate, table.Batch{IDs: o.IDs, Rows: buffer.As[float32](o.Push.Bytes())})
	}
	gradient := protocol.Buffer(o.Push.Size())
	defer protocol.Recycle(gradient)
	copy(gradient, o.Push.Bytes())
	(&shard.Key{Meta: shard.Meta{Spec: k.Spec}}).Apply(r.block, o.rate, gradient)
	return nil
}

// send pushes how far the replicas of keys have moved, and forgets them.
func (g *geo) send(ctx context.Context, keys []*key) error {
	var ops []*op
	for _, k := range keys {
		r := k.replica
		if r.unsent == 0 {
			continue
		}
		o := &op{Op: Op{Key: k.Key}, key: k, number: r.unsent, rate: 1}
		base, now := r.base, []byte(nil)
		if k.Sparse() {
			o.IDs, base, now = r.moved(k.Table.Width)
		} else {
			now = r.block.Value
		}
		if k.Elem() == elem.Float32 {
			subtract[float32](base, now, g.comm.Size())
		} else {
			subtract[float64](base, now, g.comm.Size())
		}
		o.Push = buffer.FromBytes(base, k.Elem())
		ops = append(ops, o)
		k.forgetReplica()
	}
	return g.remote.do(ctx, ops)
}

// moved returns the rows that were pushed: their ids, what was fetched of them, and what they are now.
func (r *replica) moved(width int) (ids []uint64, base, now []byte) {
	var fetched []float32
	for i, id := range r.bases.IDs {
		if r.pushed[i] {
			ids, fetched = append(ids, id), append(fetched, r.bases.Rows[i*width:][:width]...)
		}
	}
	current := make([]float32, len(fetched))
	_ = r.rows.Pull(current, ids, false) // only making rows can fail
	return ids, buffer.Raw(fetched), buffer.Raw(current)
}

// subtract replaces base with its difference from now, over the number of workers.
func subtract[T optimizer.Float](base, now []byte, workers int) {
	delta := buffer.As[T](base)
	for i, x := range buffer.As[T](now) {
		delta[i] = (delta[i] - x) / T(workers)
	}
}

func (g *geo) checkpoint(ctx context.Context, periodic bool) error {
	if err := g.send(ctx, g.all); err != nil {
		return err
	}
	return g.remote.checkpoint(ctx, periodic)
}

func (g *geo) close() (err error) {
	if g.life.Err() == nil {
		err = g.send(g.life, g.all)
	}
	for _, k := range g.all {
		if k.Sparse() {
			k.replica.rows.Free()
		}
	}
	return errors.Join(err, g.remote.close())
}
