package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// local is a store without servers. Each worker holds all of it, and takes the same steps on the same sums.
// So a push is collective, and a pull needs nobody. All of its calls are exclusive.
type local struct {
	*Store
	shard   *shard.Shard
	all     []*key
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
		if l.unclaim, err = folder.Claim(); err == nil {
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

func (s *Store) logRestored(found checkpoint.Restored, err error) {
	if err != nil || found.Number == 0 {
		return
	}
	path := checkpoint.Folder(s.config.Checkpoints).Path(found.Number)
	for _, damage := range found.Damaged {
		s.log.Warn("tutti: passing over a checkpoint", "cause", damage, "using", path)
	}
	s.log.Info("tutti: restored the store", "from", path)
}

func (s *Store) logForgotten(k *key, optimizer string) {
	if optimizer != "" && s.comm.Rank() == 0 {
		s.log.Warn("tutti: dropping the checkpoint's optimizer state, which the key's new optimizer cannot use", "key", k.Key, "old", optimizer)
	}
}

// anyError returns the error of the lowest worker that has one, on all, as a refusal.
func (l *local) anyError(ctx context.Context, own error) error {
	lowest := []int{math.MaxInt}
	if own != nil {
		lowest[0] = l.comm.Rank()
	}
	if err := bridge.Comm(l.comm).AllReduce(ctx, tutti.Of(lowest), tutti.Of(lowest), tutti.Min); err != nil || lowest[0] == math.MaxInt {
		return err
	}
	return l.share(ctx, lowest[0], own)
}

func (l *local) init(ctx context.Context, k *key, value []byte) (err error) {
	if k.held = l.shard.Keys[k.Key]; k.held != nil {
		if err := k.held.Fits(k.Spec); err != nil {
			return refusal{err}
		}
		err = k.held.Adopt(k.Spec)
		l.logForgotten(k, k.held.Forgotten)
	} else if k.held, err = l.shard.Add(shard.Meta{Spec: k.Spec}); err == nil && !k.Sparse() {
		if l.comm.Rank() > 0 {
			value = make([]byte, len(value))
		}
		err = bridge.Comm(l.comm).Broadcast(ctx, tutti.Of(value), 0)
		k.eachBlock(value, func(b *shard.Block, part []byte) { copy(b.Value, part) })
	}
	if err == nil {
		k.base, k.held.Pushes, l.all = k.held.Base, []uint64{0}, append(l.all, k)
	}
	return err
}

// eachBlock calls fn with each block of k, and its part of a whole value.
func (k *key) eachBlock(whole []byte, fn func(b *shard.Block, part []byte)) {
	size := k.Elem().Size()
	for _, b := range k.held.Blocks {
		fn(b, whole[b.From*size:b.To*size])
	}
}

func (l *local) do(ctx context.Context, ops []*op) (err error) {
	pushes := slices.DeleteFunc(slices.Clone(ops), func(o *op) bool { return !given(o.Push) })
	if len(pushes) > 0 {
		if err = l.push(ctx, pushes); err != nil && !Refused(err) {
			return err
		}
	}
	for _, o := range ops {
		if given(o.Pull) {
			err = worse(err, o.about(ops, l.pull(ctx, o)))
		}
	}
	return err
}

func (l *local) pull(ctx context.Context, o *op) error {
	switch k := o.key; {
	case k.Sparse():
		if err := k.held.Rows.Pull(buffer.As[float32](o.Pull.Bytes()), o.IDs, !o.Peek); err != nil {
			return refusal{err}
		}
	case k.resident.Device() != nil || o.Pull.Device() != nil:
		return l.pullOnDevice(ctx, o)
	default:
		k.eachBlock(o.Pull.Bytes(), func(b *shard.Block, part []byte) { copy(part, b.Value) })
	}
	return nil
}

func (l *local) push(ctx context.Context, ops []*op) (err error) {
	if err := l.agreeOn(ctx, ops); err != nil {
		return err
	}
	var plain [elem.LastType + 1][]*op
	for _, o := range ops {
		switch k := o.key; {
		case k.Sparse():
			err = worse(err, o.about(ops, l.pushRows(ctx, o)))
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

// agreeOn makes sure that all workers push the same keys, and gives ops the rates of rank 0.
func (l *local) agreeOn(ctx context.Context, ops []*op) error {
	texts, rates, digest := make([]string, len(ops)), make([]float64, len(ops)), uint64(0)
	for i, o := range ops {
		texts[i], rates[i] = fmt.Sprintf("push #%d of %q", o.number, o.Key), o.rate
		digest = table.Mix(digest+1) ^ math.Float64bits(o.rate)
	}
	same, err := l.agree(ctx, "the call", digest, texts...)
	if err != nil || same {
		return err
	}
	err = bridge.Comm(l.comm).Broadcast(ctx, tutti.Of(rates), 0)
	for i, o := range ops {
		o.rate = rates[i]
	}
	return err
}

func (l *local) allReduce(ctx context.Context, dst, src []buffer.View) error {
	if len(dst) == 1 {
		return bridge.Comm(l.comm).AllReduce(ctx, bridge.Buffer(dst[0]), bridge.Buffer(src[0]), tutti.Sum)
	}
	return l.comm.AllReduceMany(ctx, dst, src, dst[0].Type(), elem.Sum)
}

func (o *op) step(sum []byte) {
	o.key.eachBlock(sum, func(b *shard.Block, part []byte) { o.key.held.Apply(b, o.rate, part) })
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
		o.step(sums[i].Bytes())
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
		o.step(sum)
	}
	return err
}

func (l *local) pushRows(ctx context.Context, o *op) error {
	counts, width := make([]int, l.comm.Size()), o.key.Table.Width
	if err := l.allGather(ctx, buffer.Raw(counts), buffer.Raw([]int{len(o.IDs)}), nil); err != nil {
		return err
	}
	var gathered [2][]byte
	for i, part := range []struct {
		own  []byte
		each int
	}{{buffer.Raw(o.IDs), 8}, {o.Push.Bytes(), 4 * width}} {
		sizes, total := make([]int, len(counts)), 0
		for rank, n := range counts {
			sizes[rank], total = n*part.each, total+n*part.each
		}
		gathered[i] = protocol.Buffer(total)
		defer protocol.Recycle(gathered[i])
		if err := l.allGather(ctx, gathered[i], part.own, sizes); err != nil {
			return err
		}
	}
	// The workers' pulls have made different rows, so one may be full and another not.
	rows, batch := o.key.held.Rows, table.Batch{IDs: buffer.As[uint64](gathered[0]), Rows: buffer.As[float32](gathered[1])}
	if err := l.anyError(ctx, rows.Reserve(batch)); err != nil {
		return err
	}
	return rows.Push(o.rate, batch)
}

func (l *local) checkpoint(ctx context.Context, _ bool) error {
	for _, k := range l.all {
		if err := k.settle(ctx); err != nil {
			return err
		}
	}
	number, err := checkpoint.Folder(l.config.Checkpoints).Write(l.shard, l.latest)
	if err != nil {
		return refusal{err}
	}
	l.latest = number
	return nil
}

func (l *local) usage(context.Context) (map[string]protocol.Usage, error) {
	return protocol.UsageOf(l.shard), nil
}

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
