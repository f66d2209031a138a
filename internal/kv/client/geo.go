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
// moved, over the number of workers, and fetches a new one. The servers subtract that.
//
// The servers also keep the optimizer's state, for checkpoints and for the next to use a row: that of whichever worker
// has handed it in last. A row's state travels with it, and a dense value's is handed in at each checkpoint.
type geo struct{ *remote }

// An ownCopy is a worker's copy of a key.
type ownCopy struct {
	unsent  uint64 // the number of the latest push, if the servers have yet to hear of it
	fetched bool

	// Of a dense value.
	block *shard.Block
	base  []byte // what was fetched

	// Of a table.
	rows   *table.Table
	bases  table.Batch    // what was fetched, state included
	pushed []bool         // for each of those
	places map[uint64]int // among them
}

func (g *geo) init(ctx context.Context, keys []*key, values [][]byte) error {
	err := g.remote.init(ctx, keys, values)
	for i := 0; i < len(keys) && err == nil; i++ {
		err = g.makeCopy(ctx, keys[i], values[i])
	}
	return err
}

func (g *geo) makeCopy(ctx context.Context, k *key, value []byte) error {
	k.own = new(ownCopy)
	r := k.own
	if k.Sparse() {
		r.rows, r.places = table.New(table.Config{Width: k.Table.Width}, k.Optimizer), map[uint64]int{}
		r.rows.Resume(k.base)
		return nil
	}
	r.block, r.base = &shard.Block{Value: make([]byte, len(value)), State: make([]byte, len(value)*k.Optimizer.Slots())}, make([]byte, len(value))
	return g.moveState(ctx, k, protocol.Pull)
}

// moveState sets or pulls the servers' state of a dense value's optimizer.
func (g *geo) moveState(ctx context.Context, k *key, verb protocol.Verb) error {
	p, block, slots := k.placed, k.own.block, k.Optimizer.Slots()
	if slots == 0 {
		return nil
	}
	slot := func(span shard.Span, i int) []byte { return p.part(span, block.State[i*len(block.Value):]) }
	b := g.newBatch()
	for _, span := range p.spans {
		request := p.request(verb|protocol.State, span)
		if verb == protocol.Pull {
			request.answer = make([]byte, slots*len(slot(span, 0)))
		}
		for i := 0; i < slots && verb == protocol.Set; i++ {
			request.Number, request.Data = block.Steps, append(request.Data, slot(span, i)...)
		}
		b.add(span.Server, request)
	}
	err := b.finish(ctx)
	for n, span := range p.spans {
		for i := 0; i < slots && verb == protocol.Pull; i++ {
			block.Steps = max(block.Steps, b.requests[n].number)
			copy(slot(span, i), b.requests[n].answer[i*len(slot(span, i)):])
		}
	}
	return err
}

func (g *geo) do(ctx context.Context, ops []*op) error {
	pushes := pushing(ops)
	if err := g.reserve(ctx, ops); err != nil {
		return err
	}
	if err := g.fetch(ctx, pushes); err != nil {
		return err
	}
	var due []*key
	for _, o := range pushes {
		if err := o.stepCopy(); err != nil {
			return o.about(ops, err)
		}
		// What a table's copy holds must fit one message, also after the next step.
		if o.number%uint64(g.config.GeoSteps) == 0 || 4*len(o.key.own.bases.Rows) > protocol.MaxBody/4 {
			due = append(due, o.key)
		}
	}
	if err := g.send(ctx, due); err != nil {
		return err
	}
	// A copy that has not moved is fetched afresh, so that a worker that only pulls sees the others' work.
	pulls := slices.DeleteFunc(slices.Clone(ops), func(o *op) bool { return !given(o.Pull) })
	for _, o := range pulls {
		if o.key.own.unsent == 0 {
			o.key.forgetCopy()
		}
	}
	err := g.fetch(ctx, pulls)
	for _, o := range pulls {
		if r := o.key.own; err == nil && r.rows != nil {
			err = r.rows.Pull(buffer.As[float32](o.Pull.Bytes()), o.IDs, false)
		} else if err == nil {
			copy(o.Pull.Bytes(), r.block.Value)
		}
	}
	return err
}

func (k *key) forgetCopy() {
	r := k.own
	r.fetched, r.unsent = false, 0
	r.bases.IDs, r.bases.Rows, r.pushed = r.bases.IDs[:0], r.bases.Rows[:0], r.pushed[:0]
	if clear(r.places); r.rows != nil {
		r.rows.Clear()
	}
}

// fetch pulls what the copies lack for ops.
func (g *geo) fetch(ctx context.Context, ops []*op) error {
	var fetches []*op
	for _, o := range ops {
		r, fetch := o.key.own, &op{Op: Op{Key: o.Key, Peek: o.Peek, Priority: o.Priority}, key: o.key}
		if r.rows == nil && !r.fetched {
			fetch.Pull = buffer.FromBytes(r.base, o.key.Elem())
		}
		for _, id := range o.IDs {
			if _, ok := r.places[id]; !ok {
				r.places[id], fetch.IDs = len(r.bases.IDs)+len(fetch.IDs), append(fetch.IDs, id)
			}
		}
		if len(fetch.IDs) > 0 {
			fetch.Pull = buffer.Of(make([]float32, len(fetch.IDs)*o.key.RowLen(true)), elem.Float32)
		}
		if given(fetch.Pull) {
			fetches = append(fetches, fetch)
		}
	}
	err := g.transfer(ctx, fetches)
	for _, fetch := range fetches {
		if err == nil {
			err = fetch.key.own.take(fetch)
		}
	}
	return err
}

// take puts what has been fetched in r.
func (r *ownCopy) take(fetch *op) error {
	if r.rows == nil {
		copy(r.block.Value, r.base)
		r.fetched = true
		return nil
	}
	rows := table.Batch{IDs: fetch.IDs, Rows: buffer.As[float32](fetch.Pull.Bytes())}
	r.bases.IDs, r.bases.Rows = append(r.bases.IDs, rows.IDs...), append(r.bases.Rows, rows.Rows...)
	r.pushed = append(r.pushed, make([]bool, len(rows.IDs))...)
	return r.rows.Set(rows)
}

func (o *op) stepCopy() error {
	k, r := o.key, o.key.own
	r.unsent = o.number
	gradient := protocol.Clone(o.Push.Bytes())
	defer protocol.Recycle(gradient)
	if k.Sparse() {
		for _, id := range o.IDs {
			r.pushed[r.places[id]] = true
		}
		return r.rows.Push(o.rate, table.Batch{IDs: o.IDs, Rows: buffer.As[float32](gradient)})
	}
	(&shard.Key{Meta: shard.Meta{Spec: k.Spec}}).Apply(r.block, o.rate, optimizer.Delay{}, gradient)
	return nil
}

// send pushes how far the copies of keys have moved, and forgets them.
func (g *geo) send(ctx context.Context, keys []*key) error {
	var ops []*op
	for _, k := range keys {
		r := k.own
		if r.unsent == 0 {
			continue
		}
		o := &op{Op: Op{Key: k.Key}, key: k, number: r.unsent, rate: 1}
		switch workers := g.comm.Size(); {
		case k.Sparse():
			o.IDs, o.Push = r.moves(k.Table.Width, k.RowLen(true), workers)
		case k.Elem() == elem.Float32:
			o.Push = buffer.Of(move(buffer.As[float32](r.base), buffer.As[float32](r.block.Value), workers), k.Elem())
		default:
			o.Push = buffer.Of(move(buffer.As[float64](r.base), buffer.As[float64](r.block.Value), workers), k.Elem())
		}
		ops = append(ops, o)
		k.forgetCopy()
	}
	return g.transfer(ctx, ops)
}

// moves returns the ids of the rows that were pushed, and for each its move and its state: length floats together.
func (r *ownCopy) moves(width, length, workers int) (ids []uint64, moves buffer.View) {
	for i, id := range r.bases.IDs {
		if r.pushed[i] {
			ids = append(ids, id)
		}
	}
	rows := make([]float32, len(ids)*length)
	_ = r.rows.Pull(rows, ids, false) // only making rows can fail
	for n, id := range ids {
		now := rows[n*length:][:width]
		copy(now, move(r.bases.Rows[r.places[id]*length:][:width], now, workers))
	}
	return ids, buffer.Of(rows, elem.Float32)
}

// move replaces base with its difference from now, over the number of workers, and returns it.
func move[T optimizer.Float](base, now []T, workers int) []T {
	for i, x := range now {
		base[i] = (base[i] - x) / T(workers)
	}
	return base
}

// handIn gives the servers all that only this worker has.
func (g *geo) handIn(ctx context.Context) error {
	err := g.send(ctx, g.all)
	for _, k := range g.all {
		if err == nil && !k.Sparse() && k.taken > 0 && g.config.Checkpoints != "" {
			err = g.moveState(ctx, k, protocol.Set)
		}
	}
	if err != nil || g.config.Checkpoints == "" {
		return err
	}
	return g.remote.handIn(ctx)
}

func (g *geo) close() (err error) {
	if g.life.Err() == nil && g.opened.Load() {
		err = g.handIn(g.life)
	}
	for _, k := range g.all {
		if k.Sparse() {
			k.own.rows.Free()
		}
	}
	return errors.Join(err, g.remote.close())
}
