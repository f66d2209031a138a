package client

import (
	"context"
	"maps"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// handIn gives the servers this worker's residuals.
func (r *remote) handIn(ctx context.Context) error {
	b := r.newBatch()
	for _, k := range r.all {
		for _, span := range k.placed.spans {
			if k.residual != nil {
				b.add(span.Server, k.placed.setting(protocol.Set|protocol.Residual, span, buffer.Raw(k.residual)))
			}
		}
	}
	return b.finish(ctx)
}

// cut leads the shards to a cut, and begins again if one of them moves to another server.
func (r *remote) cut(ctx context.Context, periodic bool) (write func() error, err error) {
	for {
		a := attempt{remote: r, restarts: r.restarts.Load(), draft: protocol.Draft{Name: checkpoint.NewDraft()}}
		declined, err := a.begin(ctx, periodic)
		if err == nil && declined {
			return nil, nil
		} else if err == nil {
			return a.write, nil
		} else if err = a.finish(ctx, err); err != errRestarted {
			return nil, err
		}
	}
}

// An attempt is one at a checkpoint.
type attempt struct {
	*remote
	restarts int64 // when it began
	draft    protocol.Draft
}

func (a *attempt) begin(ctx context.Context, periodic bool) (declined bool, err error) {
	// Shard 0 admits one leader at a time, so the others are free.
	frozen, err := askAll[protocol.Frozen](ctx, a.remote, a.links[:1], protocol.Freeze, protocol.Freezing{Periodic: periodic})
	if err != nil {
		return false, err
	} else if frozen[0].Declined {
		a.forgetSeeds(frozen[0].Latest)
		return true, nil
	}
	others, err := askAll[protocol.Frozen](ctx, a.remote, a.links[1:], protocol.Freeze, protocol.Freezing{})
	if err != nil {
		return false, err
	}
	a.draft.Manifest = checkpoint.Manifest{Session: a.beginning.Session, Keys: common(frozen[0].Keys, others), Metadata: frozen[0].Metadata}
	a.draft.Gone = map[int]string{}
	for _, shard := range append(others, frozen[0]) {
		maps.Copy(a.draft.Gone, shard.Gone)
	}
	a.describe(a.draft.Manifest.Keys)
	_, err = askAll[any](ctx, a.remote, a.links, protocol.Cut, a.draft)
	return false, err
}

func (a *attempt) write() (err error) {
	a.draft.Manifest.Shards, err = askAll[checkpoint.File](a.life, a.remote, a.links, protocol.Write, nil)
	return a.finish(a.life, err)
}

// finish commits the checkpoint or, after an error, gives it up.
func (a *attempt) finish(ctx context.Context, err error) error {
	spoiled := func() bool { return a.remote.restarts.Load() != a.restarts }
	_, thawing := askAll[int](ctx, a.remote, a.links[1:], protocol.Finish, protocol.Draft{})
	if err = worse(err, thawing); err != nil || spoiled() {
		a.draft = protocol.Draft{}
	}
	numbers, committing := askAll[int](ctx, a.remote, a.links[:1], protocol.Finish, a.draft)
	switch err = worse(err, committing); {
	case err == nil && numbers[0] > 0:
		a.forgetSeeds(numbers[0])
		return nil
	case a.life.Err() != nil:
		return context.Cause(a.life)
	case spoiled():
		return errRestarted
	}
	return err
}

// common returns the keys that all servers have, each with the furthest push of each worker that any has seen.
func common(keys []shard.Meta, others []protocol.Frozen) []shard.Meta {
	for _, other := range others {
		theirs := map[string][]uint64{}
		for _, k := range other.Keys {
			theirs[k.Key] = k.Pushes
		}
		keys = slices.DeleteFunc(keys, func(k shard.Meta) bool { _, ok := theirs[k.Key]; return !ok })
		for i := range keys {
			k := &keys[i]
			for rank, pushes := range theirs[k.Key] {
				if rank == len(k.Pushes) {
					k.Pushes = append(k.Pushes, 0)
				}
				k.Pushes[rank] = max(k.Pushes[rank], pushes)
			}
		}
	}
	return keys
}
