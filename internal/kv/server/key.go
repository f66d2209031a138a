package server

import (
	"fmt"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A key is one that a worker has declared.
type key struct {
	*shard.Key
	units []*unit
	fresh bool     // no checkpoint has filled it
	unset int      // blocks that await their first value
	acked []uint64 // by worker: the latest push that a dead server has answered
	limit []uint64 // by worker, during a checkpoint: the latest push that may be applied
}

// declare ties one of w's numbers to a key. A key that no checkpoint has filled is made by a worker that
// has its first value, at first only rank 0, and the others wait until that is set.
func (s *session) declare(w *worker, d protocol.Declaration) (protocol.Declared, error) {
	if err := d.Spec.Check(); err != nil {
		return protocol.Declared{}, refusal{err}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	name := d.Spec.Key
	defer time.AfterFunc(remindEvery, func() {
		s.log.Warn(fmt.Sprintf("tutti: rank %d has waited %v for rank 0 to Init %q", w.rank, remindEvery, name))
	}).Stop()
	ready := func() bool {
		k := s.keys[name]
		return w.rank == 0 || d.Again && (d.Seeded || d.Spec.Sparse()) || s.shard.Keys[name] != nil && (k == nil || k.unset == 0)
	}
	if err := s.await(w, func() bool { return ready() || s.members[0].cause != nil }); err != nil {
		return protocol.Declared{}, err
	} else if !ready() && d.Again {
		return protocol.Declared{}, fmt.Errorf("it has come back, but no checkpoint holds %q, and this worker has yet to get its first value", name)
	} else if !ready() {
		return protocol.Declared{}, s.lost(0)
	}
	k, err := s.keyFor(d.Spec)
	if err != nil {
		return protocol.Declared{}, err
	}
	if w.keys[d.Number] = k; !s.members[w.rank].settled {
		k.acked[w.rank] = max(k.acked[w.rank], d.Acked)
	}
	return protocol.Declared{Base: k.Base, Empty: k.unset > 0, Fresh: k.fresh, Forgotten: k.Forgotten}, nil
}

func (s *session) keyFor(spec shard.Spec) (_ *key, err error) {
	if k := s.keys[spec.Key]; k != nil {
		if own, others := spec.Contrast(k.Spec); k.Spec != spec {
			return nil, refusal{fmt.Errorf("another worker has given it %s, and this one %s", others, own)}
		}
		return k, nil
	}
	k := &key{Key: s.shard.Keys[spec.Key], acked: make([]uint64, s.Workers)}
	restored := k.Key != nil
	k.fresh = !restored
	if !restored {
		k.Key, err = s.shard.Add(shard.Meta{Spec: spec})
	} else if err = k.Fits(spec); err != nil {
		return nil, refusal{err}
	} else {
		err = k.Adopt(spec)
	}
	if err != nil {
		return nil, err
	}
	k.Pushes = append(k.Pushes, make([]uint64, s.Workers)...)[:s.Workers]
	if s.writer != nil && !s.Sync {
		k.limit = slices.Clone(k.Pushes)
	}
	for _, b := range k.Blocks {
		k.units = append(k.units, newUnit(s, k, b, restored))
	}
	if k.Sparse() {
		k.units = append(k.units, newUnit(s, k, nil, true))
	} else if !restored {
		k.unset = len(k.Blocks)
	}
	s.keys[spec.Key] = k
	s.changed.Broadcast()
	return k, nil
}
