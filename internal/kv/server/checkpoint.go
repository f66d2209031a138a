package server

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// checkpointing is a session's part in checkpoints.
//
// One worker leads a checkpoint, and makes no push until the cut. In a synchronous store that stops all rounds
// after its latest. In an asynchronous one, the shards freeze and report how far each worker has come; the
// furthest that any has seen is the cut. Each then applies the pushes up to the cut, which are on their
// way, and no others. So a push is in the checkpoint whole, or not at all. From the cut on, a snapshot is written
// while pushes go on.
type checkpointing struct {
	latest  int   // the newest checkpoint that is known to be good
	periods int   // the periodic checkpoints that have been begun
	writer  *peer // who is taking one
	unclaim func()

	saving     bool // there is a snapshot
	stopSaving context.CancelFunc
	writing    sync.WaitGroup // for all that uses the shard without the lock
	file       checkpoint.File
	unwritten  error
}

// restore fills the shard of a store that is being opened.
func (s *session) restore(_ *peer, choice checkpoint.Choice) (found checkpoint.Restored, err error) {
	if s.underway || s.Checkpoints == "" {
		return found, errNonsense
	}
	if s.Shard == 0 {
		err = s.lockFolder(s.Checkpoints.Claim)
	}
	if err != nil {
		return found, err
	}
	s.shard.Free()
	s.shard, s.keys, s.list = shard.New(s.Shard, s.Servers), map[string]*key{}, nil
	return s.load(choice)
}

func (s *session) load(choice checkpoint.Choice) (found checkpoint.Restored, err error) {
	var restored *shard.Shard
	s.writing.Add(1)
	defer s.writing.Done()
	s.server.unlocked(func() { restored, found, err = s.Checkpoints.Restore(choice, s.Shard, s.Servers) })
	if err != nil {
		return found, err
	}
	s.shard, s.latest = restored, found.Number
	for _, k := range restored.Sorted() {
		s.index(k, keyState{}, true)
	}
	return found, nil
}

// joinFolder keeps other stores out of the folder while this shard has workers.
func (s *session) joinFolder() error {
	if s.Checkpoints == "" || !s.underway {
		return nil
	}
	return s.lockFolder(s.Checkpoints.Join)
}

func (s *session) lockFolder(lock func(session string) (func(), error)) (err error) {
	if s.unclaim != nil {
		return nil
	}
	var release func()
	s.server.unlocked(func() { release, err = lock(s.Session) })
	if err == nil && (s.unclaim != nil || s.users == 0) {
		release()
	} else if err == nil {
		s.unclaim = release
	}
	return err
}

func (s *session) leaveFolder() {
	if s.unclaim != nil {
		s.unclaim()
		s.unclaim = nil
	}
}

func (s *session) freeze(w *peer, f protocol.Freezing) (frozen protocol.Frozen, err error) {
	if m := &s.members[w.rank]; f.Periodic && (m.periods != s.periods || s.writer != nil && s.writer != w) {
		m.periods = s.periods
		return protocol.Frozen{Declined: true, Latest: s.latest}, nil
	} else if f.Periodic {
		s.periods++
		m.periods = s.periods
	}
	if err := s.await(w, func() bool { return (s.writer == nil || s.writer == w) && !s.saving }); err != nil {
		return frozen, err
	}
	if s.writer = w; s.Shard == 0 && s.Checkpoints != "" {
		s.server.unlocked(s.Checkpoints.Clean) // what a crash has left may hold the room that is needed
	}
	if err := s.awaitUnits(w, func(u *unit, rank int) bool { return u.pending(w.rank) && !u.pending(rank) }); err != nil {
		return frozen, err
	}
	for _, stored := range s.shard.Sorted() {
		k, meta := s.keys[stored.Key], stored.Meta
		if k.unset > 0 {
			continue
		}
		meta.Pushes = make([]uint64, s.Workers)
		for rank := range meta.Pushes {
			meta.Pushes[rank] = k.furthest(rank)
		}
		if frozen.Keys = append(frozen.Keys, meta); !s.Sync {
			k.limit = meta.Pushes
		}
	}
	frozen.Metadata, frozen.Gone = s.shard.Metadata, s.causes()
	return frozen, nil
}

// awaitUnits waits until no unit awaits a worker that is alive. A synchronous store needs the others too.
func (s *session) awaitUnits(w *peer, awaits func(u *unit, rank int) bool) (lost error) {
	var units []*unit
	for _, k := range s.list {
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

// cut takes a snapshot of the shard as it is at the cut, has it written, and lets the pushes go on.
func (s *session) cut(w *peer, d protocol.Draft) (any, error) {
	unknown := func(m shard.Meta) bool { return s.keys[m.Key] == nil || len(m.Pushes) != s.Workers }
	if s.writer != w || s.saving || s.Checkpoints == "" || slices.ContainsFunc(d.Manifest.Keys, unknown) {
		return nil, errNonsense
	}
	for _, meta := range d.Manifest.Keys {
		if !s.Sync {
			s.keys[meta.Key].limit = meta.Pushes
		}
	}
	for rank, m := range s.members {
		if cause, gone := d.Gone[rank]; gone && m.expected() {
			s.setCause(rank, errors.New(cause))
		}
	}
	s.retryWaiting()
	if err := s.awaitUnits(w, func(u *unit, rank int) bool { return u.key.limit != nil && u.Seen[rank] < u.key.limit[rank] }); err != nil {
		return nil, err
	}
	defer s.unlimit()
	if slices.ContainsFunc(d.Manifest.Keys, func(m shard.Meta) bool { return !s.keys[m.Key].Optimizer.Continues(m.Optimizer) }) {
		return nil, refusal{errors.New("a key's optimizer is being changed; try again after Init")}
	}
	snapshot := checkpoint.Take(s.shard, d.Manifest.Keys, s.server.Engine)
	ctx, stop := context.WithCancel(s.server.ctx)
	s.saving, s.stopSaving = true, stop
	s.writing.Go(func() {
		defer stop()
		file, err := s.Checkpoints.WriteShard(ctx, d.Name, snapshot)
		s.server.Lock()
		defer s.server.Unlock()
		s.saving, s.file, s.unwritten = false, file, err
		s.changed.Broadcast()
	})
	return nil, nil
}

// write waits until the snapshot is on disk.
func (s *session) write(w *peer, _ any) (checkpoint.File, error) {
	if err := s.await(w, func() bool { return !s.saving }); err != nil {
		return s.file, err
	} else if s.unwritten != nil {
		return s.file, refusal{s.unwritten}
	}
	return s.file, nil
}

// finish ends a checkpoint. Shard 0 commits it, or removes what there is of it.
func (s *session) finish(w *peer, d protocol.Draft) (number int, err error) {
	if s.writer != w {
		return 0, nil
	}
	if s.unlimit(); s.saving {
		s.stopSaving()
	}
	if err := s.await(w, func() bool { return !s.saving }); err != nil {
		return 0, err
	}
	if keep := s.latest; s.Shard == 0 {
		s.server.unlocked(func() {
			if len(d.Manifest.Shards) > 0 {
				number, err = s.Checkpoints.Commit(d.Name, d.Manifest, keep)
			}
			s.Checkpoints.Clean()
		})
	}
	if s.latest = max(s.latest, number); s.writer == w {
		s.thaw()
	}
	if err != nil {
		return 0, refusal{err}
	}
	return number, nil
}

func (s *session) unlimit() {
	for _, k := range s.list {
		k.limit = nil
	}
	s.retryWaiting()
}

func (s *session) thaw() {
	if s.writer = nil; s.saving {
		s.stopSaving()
	}
	s.unlimit()
}
