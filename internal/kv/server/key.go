package server

import (
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A key is one that a checkpoint has filled, or a worker has declared.
type key struct {
	*shard.Key
	keyState
	place uint32 // in the session's list
	units []*unit
	unset int      // blocks that await their first value
	limit []uint64 // by worker, during a checkpoint's cut: the latest push that may be applied
}

// keyState is what a backup is told of a key, besides its Meta.
type keyState struct {
	Fresh    bool // no checkpoint has filled it
	Declared bool
}

// declare ties w's numbers to keys: all or, if one is refused, none. A key that no checkpoint has filled is made by a
// worker that has its first value, at first only rank 0, and the others wait until that is set.
func (s *session) declare(w *peer, list []protocol.Declaration) ([]protocol.Declared, error) {
	for _, d := range list {
		if err := d.Spec.Check(); err != nil {
			return nil, refusal{err}
		} else if err := s.awaitKey(w, d); err != nil {
			return nil, err
		}
	}
	var specs []shard.Spec
	for _, d := range list {
		// Adopting a key may rebuild what a checkpoint is writing.
		if k := s.keys[d.Spec.Key]; k != nil && !k.Declared {
			if err := s.await(w, func() bool { return !s.saving }); err != nil {
				return nil, err
			}
			break
		}
	}
	for _, d := range list {
		k := s.keys[d.Spec.Key]
		if err := k.conflict(d.Spec); err != nil && len(list) > 1 {
			return nil, refusal{fmt.Errorf("the key %q: %w", d.Spec.Key, err)}
		} else if err != nil {
			return nil, refusal{err}
		} else if k == nil || !k.Declared {
			specs = append(specs, d.Spec)
		}
	}
	if err := s.define(specs); err != nil {
		return nil, err
	}
	declared := make([]protocol.Declared, len(list))
	for i, d := range list {
		k := s.keys[d.Spec.Key]
		w.keys[d.Number] = k
		declared[i] = protocol.Declared{Base: k.Base, Kept: k.furthest(w.rank), Vetoed: k.Vetoed, Rate: k.Rate, Empty: k.unset > 0, Fresh: k.Fresh, Forgotten: k.Forgotten}
	}
	return declared, nil
}

func (s *session) awaitKey(w *peer, d protocol.Declaration) error {
	name := d.Spec.Key
	ready := func() bool {
		return w.rank == 0 || d.Again && (d.Seeded || d.Spec.Sparse()) || s.keys[name] != nil && s.keys[name].unset == 0
	}
	if ready() {
		return nil
	}
	defer time.AfterFunc(remindEvery, func() {
		s.server.Job.Log.Warn(fmt.Sprintf("tutti: rank %d has waited %v for rank 0 to Init %q", w.rank, remindEvery, name))
	}).Stop()
	if err := s.await(w, func() bool { return ready() || s.members[0].cause != nil }); err != nil || ready() {
		return err
	} else if d.Again {
		return fmt.Errorf("it has come back, but no checkpoint holds %q, and this worker has yet to get its first value", name)
	}
	return s.lost(0)
}

func (k *key) conflict(spec shard.Spec) error {
	switch {
	case k == nil || k.Spec == spec:
		return nil
	case !k.Declared:
		return k.Fits(spec)
	}
	own, others := spec.Contrast(k.Spec)
	return fmt.Errorf("another worker has given it %s, and this one %s", others, own)
}

// define makes keys, or adopts those that a checkpoint has filled. It is a change.
func (s *session) define(specs []shard.Spec) (err error) {
	if len(specs) == 0 {
		return nil
	}
	defer s.changed.Broadcast()
	for i, spec := range specs {
		k := s.keys[spec.Key]
		if k == nil {
			k, err = s.addKey(shard.Meta{Spec: spec}, keyState{Fresh: true})
		} else if err = k.Adopt(spec); err == nil {
			k.DealResiduals(s.Workers, s.Codec)
		}
		if err != nil {
			specs = specs[:i]
			break
		}
		k.Declared = true
	}
	change := protocol.Message{Head: protocol.Head{Verb: verbDefine}}
	if s.primary && s.partner != nil {
		change.Data = encode(specs)
	}
	s.log(&change)
	return err
}

// addKey adds a key whose blocks await their values.
func (s *session) addKey(m shard.Meta, st keyState) (*key, error) {
	stored, err := s.shard.Add(m)
	if err != nil {
		return nil, err
	}
	return s.index(stored, st, false), nil
}

// index makes the units of a key of the shard.
func (s *session) index(stored *shard.Key, st keyState, isSet bool) *key {
	k := &key{Key: stored, keyState: st, place: uint32(len(s.list))}
	k.Pushes = append(k.Pushes, make([]uint64, s.Workers)...)[:s.Workers]
	for _, b := range k.Blocks {
		k.units = append(k.units, newUnit(s, k, b, isSet))
	}
	if k.Sparse() {
		k.units = append(k.units, newUnit(s, k, nil, true))
	} else if !isSet {
		k.unset = len(k.Blocks)
	}
	s.keys[stored.Key], s.list = k, append(s.list, k)
	return k
}

// furthest returns a worker's latest push that any unit has applied.
func (k *key) furthest(rank int) uint64 {
	push := k.Pushes[rank]
	for _, u := range k.units {
		if u.session.Sync {
			push = max(push, u.Round)
		} else {
			push = max(push, u.Seen[rank])
		}
	}
	return push
}
