package server

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// One worker leads a checkpoint, and makes no push meanwhile. In a synchronous store that stops all rounds
// after its latest. In an asynchronous one, the servers freeze and report how far each worker has come; the
// furthest that any has seen is the cut. Each then applies the pushes up to the cut, which are on their
// way, and no others. So a push is in the checkpoint whole, or not at all.

// restore fills the shard of a store that is being opened.
func (s *session) restore(_ *worker, choice checkpoint.Choice) (checkpoint.Restored, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.keys) > 0 || s.Checkpoints == "" {
		return checkpoint.Restored{}, errNonsense
	}
	if err := s.claim(); err != nil {
		return checkpoint.Restored{}, err
	}
	s.shard.Free()
	s.shard = shard.New(s.Server, s.Servers)
	restored, found, err := s.Checkpoints.Restore(choice, s.Server, s.Servers)
	if err == nil {
		s.shard, s.latest = restored, found.Number
	}
	return found, err
}

// claim has server 0 keep other stores out of the folder.
func (s *session) claim() (err error) {
	if s.Server == 0 && s.unclaim == nil {
		s.unclaim, err = s.Checkpoints.Claim()
	}
	return err
}

// letGo gives up the folder when the last worker has gone.
func (s *session) letGo() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unclaim != nil {
		s.unclaim()
	}
}

func (s *session) freeze(w *worker, f protocol.Freezing) (frozen protocol.Frozen, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m := &s.members[w.rank]; f.Periodic && m.periods != s.periods {
		m.periods = s.periods
		return protocol.Frozen{Declined: true, Latest: s.latest}, nil
	} else if f.Periodic {
		s.periods++
		m.periods = s.periods
	}
	if err := s.await(w, func() bool { return s.writer == nil || s.writer == w }); err != nil {
		return frozen, err
	}
	if s.writer = w; s.Server == 0 && s.Checkpoints != "" {
		s.Checkpoints.Clean() // what a crash has left may hold the room that is needed
	}
	if err := s.awaitUnits(w, func(u *unit, rank int) bool { return u.pending(w.rank) && !u.pending(rank) }); err != nil {
		return frozen, err
	}
	for _, stored := range s.shard.Sorted() {
		meta := stored.Meta
		if k := s.keys[meta.Key]; k != nil && k.unset > 0 {
			continue
		} else if k != nil {
			meta.Pushes = k.furthest()
			if !s.Sync {
				k.limit = meta.Pushes
			}
		}
		frozen.Keys = append(frozen.Keys, meta)
	}
	return frozen, nil
}

// furthest returns the latest push of each worker that any unit has applied.
func (k *key) furthest() []uint64 {
	pushes := slices.Clone(k.Pushes)
	for _, u := range k.units {
		for rank, seen := range u.seen {
			if u.session.Sync {
				seen = u.round
			}
			pushes[rank] = max(pushes[rank], seen)
		}
	}
	return pushes
}

// awaitUnits waits until no unit awaits a worker that is alive. A synchronous store needs the others too.
func (s *session) awaitUnits(w *worker, awaits func(u *unit, rank int) bool) (lost error) {
	var units []*unit
	for _, k := range s.keys {
		units = append(units, k.units...)
	}
	err := s.await(w, func() bool {
		for ; len(units) > 0; units = units[1:] {
			for rank, m := range s.members {
				if !awaits(units[0], rank) {
					continue
				} else if m.cause == nil {
					return false
				} else if s.Sync {
					lost = s.lost(rank)
				}
			}
		}
		return true
	})
	if err != nil {
		return err
	}
	return lost
}

// write writes the shard as it is at the cut, and lets the pushes go on.
func (s *session) write(w *worker, d protocol.Draft) (checkpoint.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	unknown := func(m shard.Meta) bool { return s.shard.Keys[m.Key] == nil }
	if s.writer != w || s.Checkpoints == "" || slices.ContainsFunc(d.Manifest.Keys, unknown) {
		return checkpoint.File{}, errNonsense
	}
	defer s.unlimit()
	for _, meta := range d.Manifest.Keys {
		k := s.keys[meta.Key]
		if !s.shard.Keys[meta.Key].Optimizer.Continues(meta.Optimizer) {
			return checkpoint.File{}, refusal{errors.New("a key's optimizer is being changed; try again after Init")}
		} else if k != nil && !s.Sync && len(meta.Pushes) == s.Workers {
			k.limit = meta.Pushes
		}
	}
	s.stir()
	if err := s.awaitUnits(w, func(u *unit, rank int) bool { return u.key.limit != nil && u.seen[rank] < u.key.limit[rank] }); err != nil {
		return checkpoint.File{}, err
	}
	file, err := s.Checkpoints.WriteShard(d.Name, s.shard, d.Manifest.Keys)
	if err != nil {
		return file, refusal{err}
	}
	return file, nil
}

// finish ends a checkpoint. Server 0 commits it, or removes what there is of it.
func (s *session) finish(w *worker, d protocol.Draft) (number int, err error) {
	s.mu.Lock()
	leading, keep := s.writer == w, s.latest
	s.mu.Unlock()
	if !leading {
		return 0, nil
	}
	if s.Server == 0 {
		if len(d.Manifest.Shards) > 0 {
			number, err = s.Checkpoints.Commit(d.Name, d.Manifest, keep)
		}
		s.Checkpoints.Clean()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest = max(s.latest, number)
	s.thaw()
	if err != nil {
		return 0, refusal{err}
	}
	return number, nil
}

func (s *session) unlimit() {
	for _, k := range s.keys {
		k.limit = nil
	}
	s.stir()
}

func (s *session) thaw() {
	s.writer = nil
	s.unlimit()
}
