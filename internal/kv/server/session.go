package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// remindEvery is the time between warnings of a round that is waiting.
const remindEvery = 30 * time.Second

// A session is this server's part of one store.
//
// Requests for data hold mu for reading, and the lock of their unit. All else holds mu for writing, and so
// may touch any unit. Nothing waits for a worker while it holds a lock.
type session struct {
	protocol.Opening // of the first worker to come
	log              *slog.Logger
	users            int // under the server's lock

	mu      sync.RWMutex
	changed *sync.Cond // on mu
	members []member
	gone    int          // members that have a cause
	shard   *shard.Shard // nil until the first worker has arrived
	failure error        // why the shard could not be restored
	keys    map[string]*key
	latest  int     // the newest checkpoint that is known to be good
	writer  *worker // who is taking a checkpoint
	periods int     // the periodic checkpoints that have been begun
	unclaim func()
	timers  [2]*time.Timer
}

// A member is a rank of the workers. With neither worker nor cause, it is still expected.
type member struct {
	worker   *worker
	cause    error // of its being gone
	known    bool  // it has been here
	periods  int   // the session's, when it last asked for one
	meetings int
	settled  bool // it has been through them, so what it has had answered since is not lost
}

func newSession(o protocol.Opening, log *slog.Logger) *session {
	s := &session{Opening: o, log: log, members: make([]member, o.Workers), keys: map[string]*key{}}
	s.changed = sync.NewCond(&s.mu)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timers[0] = time.AfterFunc(remindEvery, s.remind)
	return s
}

func (s *session) free() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.timers {
		if t != nil {
			t.Stop()
		}
	}
	if s.shard != nil {
		s.shard.Free()
	}
	s.keys = nil
}

// await waits, with mu held, until done is true or w's pair has ended.
func (s *session) await(w *worker, done func() bool) error {
	defer context.AfterFunc(w.ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})()
	for !done() {
		if err := w.ctx.Err(); err != nil {
			return err
		}
		s.changed.Wait()
	}
	return nil
}

// stir has all that waits look again.
func (s *session) stir() {
	for _, k := range s.keys {
		for _, u := range k.units {
			u.resume()
		}
	}
	s.changed.Broadcast()
}

func (s *session) lost(rank int) error { return lostError{rank, s.members[rank].cause} }

func (s *session) arrive(w *worker) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shard == nil && s.failure == nil {
		s.failure = s.begin()
	}
	m := &s.members[w.rank]
	switch {
	case s.failure != nil:
		return s.failure
	case s.Sync && (m.known || m.cause != nil):
		return errors.New("it had lost this worker, and a synchronous store cannot go on from that")
	case m.cause != nil:
		s.gone--
	}
	m.worker, m.cause, m.known = w, nil, true
	if s.timers[1] == nil && s.Patience > 0 && (s.Again || w.rank != 0) { // rank 0 comes early, to restore
		s.timers[1] = time.AfterFunc(s.Patience, s.stopExpecting)
	}
	return nil
}

// begin makes the shard. A server that has taken a dead one's place restores it at once.
func (s *session) begin() (err error) {
	if !s.Again {
		s.shard = shard.New(s.Server, s.Servers)
		return nil
	}
	if s.Checkpoints == "" {
		return errors.New("it has come back without its shard, since the store keeps no checkpoints; name a folder for them")
	}
	if err := s.claim(); err != nil {
		return err
	}
	var found checkpoint.Restored
	s.shard, found, err = s.Checkpoints.Restore(checkpoint.Choice{UpTo: s.Resumed, Session: s.Session}, s.Server, s.Servers)
	for _, damage := range found.Damaged {
		s.log.Warn("tutti: passing over a checkpoint", "cause", damage)
	}
	if s.latest = found.Number; err == nil && found.Number == 0 && s.Resumed > 0 {
		return fmt.Errorf("it has come back, and finds no checkpoint in %s", s.Checkpoints)
	}
	return err
}

// expecting reports whether a worker has yet to come back after a restart.
func (s *session) expecting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Again && slices.ContainsFunc(s.members, func(m member) bool { return !m.known && m.cause == nil })
}

func (s *session) stopExpecting() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for rank := range s.members {
		if m := &s.members[rank]; !m.known {
			m.cause = fmt.Errorf("has not come to server %d in %v", s.Server, s.Patience)
			s.gone++
		}
	}
	s.stir()
}

func (s *session) depart(w *worker, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writer == w {
		s.thaw()
	}
	if w.rank >= len(s.members) || s.members[w.rank].worker != w {
		return
	}
	s.members[w.rank].worker, s.members[w.rank].cause = nil, cause
	s.gone++
	for _, k := range s.keys {
		if k.Sparse() {
			k.units[0].release(w.rank)
		}
	}
	if !s.Sync && cause != errLeft && s.gone < s.Workers && !errors.Is(cause, errStopped) {
		s.log.Warn(fmt.Sprintf("tutti: worker %d %v; the others go on", w.rank, cause))
	}
	s.stir()
}

// meet ends a worker's coming, and waits for the others unless the store is asynchronous and under way.
//
// After a restart a worker meets twice. First it is told of the pushes that the dead server had answered and
// the checkpoint lacks. Then, when no checkpoint can hide them from it any more, they count as seen, so that
// no part of one is applied again.
func (s *session) meet(w *worker, meeting int) ([]protocol.Loss, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members[w.rank].meetings = max(s.members[w.rank].meetings, meeting)
	s.changed.Broadcast()
	absent := func(m member) bool { return m.meetings < meeting }
	if s.Sync || meeting == 1 && !s.Again {
		awaited := func(m member) bool { return absent(m) && m.cause == nil }
		if err := s.await(w, func() bool { return !slices.ContainsFunc(s.members, awaited) }); err != nil {
			return nil, err
		}
	}
	if rank := slices.IndexFunc(s.members, absent); rank >= 0 && !s.Again && s.Sync {
		return nil, s.lost(rank)
	}
	var losses []protocol.Loss
	for _, stored := range s.shard.Sorted() {
		k := s.keys[stored.Key]
		if k == nil || s.members[w.rank].settled {
			continue
		}
		acked := k.acked[w.rank]
		if s.Sync {
			acked = slices.Max(k.acked)
		}
		if kept := k.Pushes[w.rank]; acked > kept {
			losses = append(losses, protocol.Loss{Server: s.Server, Key: stored.Key, First: int(k.Base + kept + 1), Last: int(k.Base + acked)})
		}
		for _, u := range k.units {
			if meeting > 1 {
				u.skip(w.rank, acked)
			}
		}
	}
	if meeting > 1 || !s.Again {
		s.members[w.rank].settled = true
	}
	s.stir()
	return losses, nil
}

func (s *session) count() map[string]protocol.Usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	return protocol.UsageOf(s.shard)
}

// remind names the workers that keep a round waiting.
func (s *session) remind() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, k := range s.keys {
		for _, u := range k.units {
			if len(u.parked) == 0 || !s.Sync {
				continue
			}
			// The first reminder may come at once, so it is the second, third, fifth, ninth and so on that speak.
			if n := u.reminders; n > 0 && n&(n-1) == 0 {
				s.log.Warn(fmt.Sprintf("tutti: push #%d of %q has waited over %v for %s",
					u.round+1, name, time.Duration(n)*remindEvery, fault.NameRanks(u.missing())))
			}
			u.reminders++
			break
		}
	}
	if s.keys != nil {
		s.timers[0].Reset(remindEvery)
	}
}
