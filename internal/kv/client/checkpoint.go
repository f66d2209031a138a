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
	if err != nil {
		return err
	} else if frozen[0].Declined {
		r.forgetSeeds(frozen[0].Latest)
		return nil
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
		r.forgetSeeds(numbers[0])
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

// Checkpoint is collective in a synchronous store.
func (s *Store) Checkpoint(ctx context.Context) error {
	if s.config.Checkpoints == "" {
		return inCall("Checkpoint", errNoFolder)
	}
	err := s.alone(ctx, "Checkpoint", func() error {
		if s.config.Mode != Sync {
			return s.backend.checkpoint(ctx, false)
		}
		_, err := s.agree(ctx, "the call", 0, "Checkpoint")
		if err == nil && s.comm.Rank() == 0 {
			err = s.backend.checkpoint(ctx, false)
		}
		if err != nil && !Refused(err) {
			return err
		}
		return s.share(ctx, 0, err)
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.beginPeriod()
	}
	return err
}
