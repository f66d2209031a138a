package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// local is a store without servers. Each worker holds all of it, and takes the same steps on the same sums.
// So a push is collective, and a pull needs nobody. All of its calls are exclusive.
type local struct {
	*Store
	shard   *shard.Shard
	shardMu sync.Mutex // for changing the shard, of which a snapshot may be being written
	unclaim func()
	latest  int // the newest checkpoint that is known to be good
}

// open has rank 0 choose the checkpoint, which the others then read too.
func (l *local) open(ctx context.Context) (err error) {
	folder := checkpoint.Folder(l.config.Checkpoints)
	if l.shard = shard.New(0, 1); folder == "" {
		return nil
	}
	var found checkpoint.Restored
	restore := func(upTo int) {
		var restored *shard.Shard
		if restored, found, err = folder.Restore(checkpoint.Choice{UpTo: upTo}, 0, 1); err == nil {
			l.shard = restored
		}
	}
	if l.comm.Rank() == 0 {
		if l.unclaim, err = folder.Claim(rand.Text()); err == nil {
			restore(math.MaxInt)
		}
		l.logRestored(found, err)
	}
	number := []int{found.Number}
	if err := l.anyError(ctx, err); err != nil {
		return err
	} else if err := bridge.Comm(l.comm).Broadcast(ctx, tutti.Of(number), 0); err != nil {
		return err
	}
	if l.latest = number[0]; l.comm.Rank() > 0 && l.latest > 0 {
		if restore(l.latest); found.Number != l.latest && (err == nil || found.Damaged != nil) {
			err = fmt.Errorf("rank %d cannot read %s, as rank 0 has; all workers need one shared folder", l.comm.Rank(), folder.Path(l.latest))
		}
	}
	return l.anyError(ctx, err)
}

func (l *local) init(ctx context.Context, keys []*key, values [][]byte) (err error) {
	for _, k := range keys {
		if k.held = l.shard.Keys[k.Key]; k.held == nil {
			continue
		} else if err := k.held.Fits(k.Spec); err != nil {
			return refusal{fmt.Errorf("the key %.200q: %w", k.Key, err)}
		} else if err := l.awaitWriting(ctx); err != nil { // adopting a key may rebuild what is being written
			return err
		}
	}
	for i, k := range keys {
		if k.held != nil {
			err = l.adoptHeld(k)
		} else if k.held, err = l.shard.Add(shard.Meta{Spec: k.Spec}); err == nil && !k.Sparse() {
			value := values[i]
			if l.comm.Rank() > 0 {
				value = make([]byte, len(value))
			}
			err = bridge.Comm(l.comm).Broadcast(ctx, tutti.Of(value), 0)
			k.eachBlock(value, func(b *shard.Block, part []byte) { copy(b.Value, part) })
		}
		if err != nil {
			return err
		}
		k.held.Pushes = []uint64{0}
	}
	return nil
}

func (l *local) adoptHeld(k *key) error {
	if err := k.held.Adopt(k.Spec); err != nil {
		return err
	}
	l.adopt(k, k.held.Base, k.held.Rate, k.held.Forgotten)
	if k.held.DealResiduals(l.comm.Size(), k.codec); k.codec.Kind != codec.None {
		k.eachBlock(buffer.Raw(k.residuals()), func(b *shard.Block, part []byte) {
			copy(part, b.Residual(l.comm.Rank()))
			b.Residuals = nil
		})
	}
	return nil
}

// withShardLock runs fn, which may change a table.
func (l *local) withShardLock(fn func() error) error {
	l.shardMu.Lock()
	defer l.shardMu.Unlock()
	return fn()
}

// eachBlock calls fn with each block of k, and its part of a whole value.
func (k *key) eachBlock(whole []byte, fn func(b *shard.Block, part []byte)) {
	size := k.Elem().Size()
	for _, b := range k.held.Blocks {
		fn(b, whole[b.From*size:b.To*size])
	}
}

func (l *local) do(ctx context.Context, ops []*op) (err error) {
	// All tables are asked for room before any key changes.
	pushes, batches, full := pushing(ops), map[*op]table.Batch{}, error(nil)
	var releases []func()
	defer func() {
		for _, release := range releases {
			release()
		}
	}()
	promise := func(o *op, ids []uint64) {
		l.shardMu.Lock()
		defer l.shardMu.Unlock()
		room, err := o.key.held.Rows.Promise(ids)
		releases, full = append(releases, func() { o.key.held.Rows.Release(room) }), cmp.Or(full, o.about(ops, err))
	}
	for _, o := range ops {
		if o.grows() && !given(o.Push) {
			promise(o, o.IDs)
		}
	}
	same := true
	if len(pushes) > 0 {
		if same, err = l.agreeOn(ctx, pushes, full != nil); err != nil {
			return err
		}
	}
	for _, o := range pushes {
		if !o.key.Sparse() {
			continue
		}
		ids, rows, err := l.gatherRows(ctx, o)
		if err != nil {
			return err
		}
		defer protocol.Recycle(ids)
		defer protocol.Recycle(rows)
		batches[o] = table.Batch{IDs: buffer.As[uint64](ids), Rows: buffer.As[float32](rows)}
		promise(o, batches[o].IDs)
	}
	// The workers' pulls have made different rows, so one may be full and another not.
	if !same || len(batches) > 0 {
		err = l.anyError(ctx, full)
	} else if full != nil {
		err = refusal{full}
	}
	if err == nil {
		err = l.push(ctx, pushes, batches)
	}
	for _, o := range ops {
		if err == nil && given(o.Pull) {
			err = o.about(ops, l.pull(ctx, o))
		}
	}
	return err
}

func (l *local) pull(ctx context.Context, o *op) error {
	switch k := o.key; {
	case k.Sparse():
		return l.withShardLock(func() error { return k.held.Rows.Pull(buffer.As[float32](o.Pull.Bytes()), o.IDs, !o.Peek) })
	case k.resident.Device() != nil || o.Pull.Device() != nil:
		return l.pullOnDevice(ctx, o)
	default:
		k.eachBlock(o.Pull.Bytes(), func(b *shard.Block, part []byte) { copy(part, b.Value) })
	}
	return nil
}

func (l *local) push(ctx context.Context, ops []*op, batches map[*op]table.Batch) (err error) {
	var plain [elem.LastType + 1][]*op
	for _, o := range ops {
		switch k := o.key; {
		case k.Sparse():
			err = worse(err, o.about(ops, l.withShardLock(func() error { return k.held.Rows.Push(o.rate, batches[o]) })))
		case o.Push.Device() != nil:
			err = worse(err, l.pushOnDevice(ctx, o))
		case k.codec.Kind != codec.None:
			err = worse(err, l.pushEncoded(ctx, o))
		default:
			err = worse(err, k.vacate())
			plain[k.Elem()] = append(plain[k.Elem()], o)
		}
		o.key.held.Pushes[0] = o.number
	}
	for _, alike := range plain {
		if alike != nil {
			err = worse(err, l.pushPlain(ctx, alike))
		}
	}
	return err
}

// agreeOn makes sure that all workers push the same keys, and gives ops the rates of rank 0. It reports whether
// all had those already, and none has found a table full.
func (l *local) agreeOn(ctx context.Context, ops []*op, full bool) (same bool, err error) {
	texts, rates, digest := make([]string, len(ops)), make([]float64, len(ops)), uint64(0)
	for i, o := range ops {
		texts[i], rates[i] = fmt.Sprintf("push #%d of %q", o.number, o.Key), o.rate
		digest = table.Mix(digest+1) ^ math.Float64bits(o.rate)
	}
	if full {
		digest += uint64(1 + l.comm.Rank())
	}
	if same, err = l.agree(ctx, "the call", digest, texts...); err != nil || same {
		return same, err
	}
	err = bridge.Comm(l.comm).Broadcast(ctx, tutti.Of(rates), 0)
	for i, o := range ops {
		o.rate = rates[i]
	}
	return false, err
}

func (l *local) allReduce(ctx context.Context, dst, src []buffer.View) error {
	if len(dst) == 1 {
		return bridge.Comm(l.comm).AllReduce(ctx, bridge.Buffer(dst[0]), bridge.Buffer(src[0]), tutti.Sum)
	}
	return l.comm.AllReduceMany(ctx, dst, src, elem.Sum)
}

func (l *local) step(o *op, sum []byte) {
	delay := optimizer.Delay{Rounds: o.key.codec.Delay()}
	o.key.eachBlock(sum, func(b *shard.Block, part []byte) {
		l.shardMu.Lock()
		defer l.shardMu.Unlock()
		o.key.held.Apply(b, o.rate, delay, part)
	})
}

// pushPlain pushes gradients of one type, in one call.
func (l *local) pushPlain(ctx context.Context, ops []*op) error {
	var sums, gradients []buffer.View
	for _, o := range ops {
		sum := protocol.Buffer(o.Push.Size())
		defer protocol.Recycle(sum)
		sums, gradients = append(sums, buffer.FromBytes(sum, o.Push.Type())), append(gradients, o.Push)
	}
	if err := l.allReduce(ctx, sums, gradients); err != nil {
		return err
	}
	for i, o := range ops {
		l.step(o, sums[i].Bytes())
	}
	return nil
}

// pushEncoded gives all workers all gradients, since an encoding has no room for their sum.
func (l *local) pushEncoded(ctx context.Context, o *op) error {
	k := o.key
	size := k.codec.Size(k.Len)
	all, sum := protocol.Buffer(size*l.comm.Size()), protocol.Buffer(o.Push.Size())
	defer protocol.Recycle(all)
	defer protocol.Recycle(sum)
	own := all[size*l.comm.Rank():][:size]
	k.encode(own, o.Push.Bytes(), 0)
	err := l.allGather(ctx, all, own, nil)
	if err == nil && size > 0 {
		shard.Sum(sum, elem.Float32, k.codec, slices.Collect(slices.Chunk(all, size))...)
		l.step(o, sum)
	}
	return err
}

// gatherRows returns the ids and gradients of all workers, in memory that is to be recycled.
func (l *local) gatherRows(ctx context.Context, o *op) (ids, rows []byte, err error) {
	counts := make([]int, l.comm.Size())
	err = l.allGather(ctx, buffer.Raw(counts), buffer.Raw([]int{len(o.IDs)}), nil)
	gather := func(own []byte, each int) (all []byte) {
		sizes, total := make([]int, len(counts)), 0
		for rank, n := range counts {
			sizes[rank], total = n*each, total+n*each
		}
		if err == nil {
			all = protocol.Buffer(total)
			err = l.allGather(ctx, all, own, sizes)
		}
		return all
	}
	ids, rows = gather(buffer.Raw(o.IDs), 8), gather(o.Push.Bytes(), 4*o.key.Table.Width)
	return ids, rows, err
}

// handIn gathers the residuals at rank 0.
func (l *local) handIn(ctx context.Context) error {
	for _, k := range l.all {
		if k.codec.Kind == codec.None || k.Len == 0 {
			continue
		}
		var all []float32
		if l.comm.Rank() == 0 {
			all = make([]float32, k.Len*l.comm.Size())
		}
		if err := bridge.Comm(l.comm).Gather(ctx, tutti.Of(all), tutti.Of(k.residuals()), 0); err != nil {
			return err
		}
		for rank := range len(all) / k.Len {
			k.eachBlock(buffer.Raw(all[rank*k.Len:]), func(b *shard.Block, part []byte) { b.SetResidual(rank, part) })
		}
	}
	return nil
}

func (l *local) cut(ctx context.Context, _ bool) (write func() error, err error) {
	for _, k := range l.all {
		if err := l.settle(ctx, k); err != nil {
			return nil, err
		}
	}
	m, folder := checkpoint.ManifestOf(l.shard), checkpoint.Folder(l.config.Checkpoints)
	l.describe(m.Keys)
	snapshot := checkpoint.Take(l.shard, m.Keys, &l.shardMu)
	return func() error {
		number, err := folder.Write(m, l.latest, func(draft string) (checkpoint.File, error) { return folder.WriteShard(l.life, draft, snapshot) })
		if err != nil {
			return refusal{err}
		}
		l.latest = number
		return nil
	}, nil
}

func (l *local) usage(context.Context) (map[string]protocol.Usage, error) {
	l.shardMu.Lock()
	defer l.shardMu.Unlock()
	return protocol.UsageOf(l.shard), nil
}

func (l *local) replicated(context.Context) (bool, error) { return false, nil }

func (l *local) transport() string { return l.comm.Transport() }

func (l *local) close() (err error) {
	for _, k := range l.all {
		err = errors.Join(err, k.vacate())
	}
	if l.shard.Free(); l.unclaim != nil {
		l.unclaim()
	}
	return err
}
