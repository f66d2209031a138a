package client

import (
	"context"
	"slices"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// checkpoint leads the servers through a checkpoint, and begins again if one of them is restarted.
func (r *remote) checkpoint(ctx context.Context, periodic bool) error {
	for {
		restarts := r.restarts.Load()
		err := r.attempt(ctx, periodic, restarts)
		if err == nil || r.life.Err() != nil || r.restarts.Load() == restarts {
			return err
		}
	}
}

func (r *remote) attempt(ctx context.Context, periodic bool, restarts int64) error {
	// Server 0 admits one leader at a time, so the others are free.
	frozen, err := askAll[protocol.Frozen](ctx, r, r.links[:1], protocol.Freeze, protocol.Freezing{Periodic: periodic})
	if err != nil || frozen[0].Declined {
		return err
	}
	others, err := askAll[protocol.Frozen](ctx, r, r.links[1:], protocol.Freeze, protocol.Freezing{})
	draft := protocol.Draft{Name: checkpoint.NewDraft()}
	var files []checkpoint.File
	if err == nil {
		draft.Manifest = checkpoint.Manifest{Session: r.beginning.Session, Keys: cut(frozen[0].Keys, others)}
		r.limitToOwn(draft.Manifest.Keys)
		files, err = askAll[checkpoint.File](ctx, r, r.links, protocol.Write, draft)
	}
	_, thawing := askAll[int](ctx, r, r.links[1:], protocol.Finish, protocol.Draft{})
	if err = worse(err, thawing); err == nil && r.restarts.Load() == restarts {
		draft.Manifest.Shards = files
	}
	numbers, committing := askAll[int](ctx, r, r.links[:1], protocol.Finish, draft)
	if err = worse(err, committing); err == nil && numbers[0] == 0 {
		return errRestarted
	} else if err == nil {
		r.forgetSeeds()
	}
	return err
}

// cut returns the keys that all servers have, each with the furthest push of each worker that any has seen.
func cut(keys []shard.Meta, others []protocol.Frozen) []shard.Meta {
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

// limitToOwn holds a synchronous store's cut to this worker's pushes. A server that was restarted may have
// passed over one more round, which the other servers have yet to take.
func (r *remote) limitToOwn(keys []shard.Meta) {
	for _, k := range keys {
		if own := r.lookUp(k.Key); own != nil && r.config.Mode == Sync {
			for rank := range k.Pushes {
				k.Pushes[rank] = min(k.Pushes[rank], own.placed.pushed)
			}
		}
	}
}

func (r *remote) forgetSeeds() {
	for _, p := range r.placed {
		if p.saves++; p.saves >= 2 {
			p.seed.Store(nil)
		}
	}
}
