package server

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/progress"
)

// remindEvery is the time between warnings of a round that is waiting.
const remindEvery = 30 * time.Second

// A session is one shard of one store, as its primary or as its backup.
type session struct {
	protocol.Opening // of the first worker to come
	server           *server
	changed          *sync.Cond
	waiting          int // goroutines, on that
	age              time.Duration
	freed            bool

	members  []member
	users    int           // members that have a worker
	gone     int           // and that have a cause
	deadline time.Duration // the age at which those that are expected count as gone; 0 is never
	underway bool          // the store is open

	shard   *shard.Shard // nil while it is being restored
	failure error        // why it could not be
	keys    map[string]*key
	list    []*key // in the order that a primary and its backup share

	replication
	checkpointing
}

// A member is a rank of the workers. With neither worker nor cause, it is expected.
type member struct {
	worker   *peer
	cause    error  // of its being gone
	change   uint64 // the one that has set that
	abstains bool   // in all elections
	met      bool
	periods  int // the session's, when it last asked for a periodic checkpoint
}

func (m member) expected() bool { return m.worker == nil && m.cause == nil }

func left(cause error) bool { return cause == protocol.Left || cause == protocol.VoterLeft }

func (s *server) newSession(o protocol.Opening) (*session, error) {
	if o.Workers < 1 || o.Workers > job.MaxSize || o.Shard < 0 || o.Shard >= o.Servers || o.Servers > shard.MaxServers {
		return nil, errNonsense
	}
	store := &session{Opening: o, server: s, changed: sync.NewCond(s.Engine), members: make([]member, o.Workers), keys: map[string]*key{}}
	s.sessions[sessionID{o.Session, o.Shard}] = store
	return store, nil
}

// free ends the session. Its partner is told the cause, and its workers to look elsewhere.
func (s *session) free(cause error) {
	if s.freed {
		return
	}
	s.freed = true
	delete(s.server.sessions, sessionID{s.Session, s.Shard})
	s.dismiss()
	if p := s.partner; p != nil {
		p.session, s.partner = nil, nil
		p.drop(cause)
	}
	if s.stopSeeking != nil {
		s.stopSeeking()
	}
	s.server.running.Go(func() {
		s.writing.Wait()
		if s.shard != nil {
			s.shard.Free()
		}
	})
}

// dismiss sends the workers away, with what they were waiting for.
func (s *session) dismiss() {
	s.held = nil
	for _, m := range s.members {
		if m.worker != nil {
			m.worker.session = nil
			m.worker.drop(protocol.Rerouted)
			s.remove(m.worker)
		}
	}
	for _, k := range s.list {
		for _, u := range k.units {
			u.parked = nil
		}
	}
	s.changed.Broadcast()
}

// await waits until done is true or w is dropped.
func (s *session) await(w *peer, done func() bool) error {
	s.waiting++
	defer func() { s.waiting-- }()
	for !w.dropped && !s.freed {
		if done() {
			return nil
		}
		s.changed.Wait()
	}
	return errDropped
}

// retryWaiting has all that waits look again.
func (s *session) retryWaiting() {
	for _, k := range s.list {
		for _, u := range k.units {
			u.resume()
		}
	}
	s.changed.Broadcast()
}

func (s *session) serving() bool { return s.primary && s.election == nil }

func (s *session) lost(rank int) error { return lostError{rank, s.members[rank].cause} }

// open admits a worker, if this server is the shard's primary or can become that.
func (s *server) open(w *peer, o protocol.Opening) (opened protocol.Opened, err error) {
	store, again := s.sessions[sessionID{o.Session, o.Shard}], o.Seen.Origin != ""
	if o.Rank < 0 || o.Rank >= o.Workers || store != nil && store.Settings != o.Settings {
		return opened, errNonsense
	}
	if store != nil && !store.serving() {
		if opened = (protocol.Opened{Role: store.takeOver(o), Position: store.position}); opened.Role == protocol.Empty && o.Afresh {
			store.free(errEnded)
			store = nil
		} else if opened.Role != protocol.Primary {
			return opened, nil
		}
	}
	if store == nil && again && !o.Afresh {
		return opened, nil
	} else if store == nil {
		if store, err = s.newSession(o); err != nil {
			return opened, err
		}
		store.begin(again)
	}
	if err := store.await(w, func() bool { return store.shard != nil || store.failure != nil }); err != nil {
		return protocol.Opened{}, nil // it has been freed, or nobody listens
	} else if !store.serving() {
		return protocol.Opened{Role: protocol.Backup}, nil
	} else if err := store.arrive(w, o); err != nil {
		return opened, err
	}
	return protocol.Opened{Role: protocol.Primary, Position: store.position, Cores: machine.Describe().Cores()}, store.joinFolder()
}

// begin makes the shard: empty or, if it has been lost, from a checkpoint.
func (s *session) begin(again bool) {
	s.primary, s.underway, s.position = true, again, protocol.Position{Origin: rand.Text(), Term: s.Seen.Term + 1}
	if !again {
		s.shard = shard.New(s.Shard, s.Servers)
		return
	}
	defer s.changed.Broadcast()
	defer s.expect()
	if s.Checkpoints == "" {
		s.failure = errors.New("it has come back without its shard, since the store keeps no checkpoints; name a folder for them")
		return
	}
	var found checkpoint.Restored
	found, s.failure = s.load(checkpoint.Choice{UpTo: s.Resumed, Session: s.Session})
	for _, damage := range found.Damaged {
		s.server.Job.Log.Warn("tutti: passing over a checkpoint", "cause", damage)
	}
	if s.failure == nil && found.Number == 0 && s.Resumed > 0 {
		s.failure = fmt.Errorf("it has come back, and finds no checkpoint in %s", s.Checkpoints)
	}
}

// expect gives the workers that are not here so long to come.
func (s *session) expect() {
	if s.Patience > 0 {
		s.deadline = s.age + s.Patience
	}
}

func (s *session) arrive(w *peer, o protocol.Opening) error {
	m := &s.members[o.Rank]
	switch seen := o.Seen; {
	case s.failure != nil:
		return s.failure
	case seen.Origin == s.position.Origin && seen.Changes > s.inherited && seen.Term != s.position.Term && seen.Term >= s.inheritedTerm:
		return errors.New("it has taken over a shard whose other server went on without it; the two could not reach each other")
	case s.Sync && m.cause != nil:
		return errors.New("it had lost this worker, and a synchronous store cannot go on from that")
	case m.worker != nil:
		m.worker.drop(protocol.Rerouted)
	}
	s.setCause(o.Rank, nil)
	w.session, w.rank, w.keys, m.worker = s, o.Rank, map[uint32]*key{}, w
	if s.users++; s.deadline == 0 && o.Rank != 0 && !s.underway { // rank 0 comes early, to restore
		s.expect()
	}
	s.Partner = reachable(o.Partner, w.conn.From)
	s.seekBackup()
	return nil
}

// setCause says why a member is gone or, with nil, that it is not.
func (s *session) setCause(rank int, cause error) {
	m := &s.members[rank]
	if (m.cause == nil) == (cause == nil) {
		return
	}
	change := protocol.Message{Head: protocol.Head{Verb: verbMember, Rank: uint32(rank)}}
	if m.cause = cause; cause == nil {
		s.gone--
	} else {
		s.gone++
		change.Data = encode(cause.Error())
	}
	s.log(&change)
	m.change = s.position.Changes
}

// causes returns those of the members that are gone, by rank.
func (s *session) causes() map[int]string {
	causes := map[int]string{}
	for rank, m := range s.members {
		if m.cause != nil {
			causes[rank] = m.cause.Error()
		}
	}
	return causes
}

// remove frees what a worker holds.
func (s *session) remove(w *peer) {
	if s.writer == w {
		s.thaw()
	}
	for _, k := range s.list {
		if k.Sparse() {
			k.units[0].release(w.rank)
		}
	}
	s.members[w.rank].worker = nil
	if s.users--; s.users == 0 {
		s.leaveFolder()
	}
}

func (s *session) depart(w *peer, cause error) {
	if s.remove(w); cause == protocol.Rerouted || errors.Is(cause, protocol.ErrBroken) && s.Patience > 0 {
		s.expect()
		s.changed.Broadcast()
		return
	}
	if s.setCause(w.rank, cause); cause == protocol.Left {
		s.abstain(w.rank)
	}
	if !s.Sync && !left(cause) && s.gone < s.Workers {
		s.server.Job.Log.Warn(fmt.Sprintf("tutti: worker %d %v; the others go on", w.rank, cause))
	}
	if s.retryWaiting(); s.users == 0 && !(s.underway && slices.ContainsFunc(s.members, member.expected)) {
		s.free(errClosed)
	}
}

// tick probes the peers that are being waited for, and gives up on those that have not come.
func (s *session) tick() {
	s.age += progress.Tick
	for _, m := range s.members {
		if m.worker != nil && (s.waiting > 0 || s.writer == m.worker) {
			m.worker.probe()
		}
	}
	s.probePartner()
	s.failBack()
	if s.age%remindEvery == 0 {
		s.remind()
	}
	if s.deadline == 0 || s.age < s.deadline || s.freed {
		return
	}
	if s.deadline = 0; s.users == 0 {
		s.free(errClosed)
		return
	}
	for rank, m := range s.members {
		if m.expected() {
			s.setCause(rank, fmt.Errorf("has not come to the server of shard %d in %v", s.Shard, s.Patience))
		}
	}
	s.retryWaiting()
}

// meet waits for the other workers, and for the backup.
func (s *session) meet(w *peer, _ any) (any, error) {
	s.members[w.rank].met, s.underway = true, true
	s.seekBackup()
	s.changed.Broadcast()
	err := s.await(w, func() bool {
		awaited := func(m member) bool { return !m.met && m.cause == nil }
		return !slices.ContainsFunc(s.members, awaited) && (s.Partner == "" || s.whole || s.noBackup != nil)
	})
	switch rank := slices.IndexFunc(s.members, func(m member) bool { return !m.met }); {
	case err != nil:
		return nil, err
	case rank >= 0 && s.Sync:
		return nil, s.lost(rank)
	case s.Partner != "" && !s.whole:
		return nil, s.noBackup
	}
	return nil, s.joinFolder()
}

func (s *session) count(*peer, any) (protocol.Counted, error) {
	return protocol.Counted{Keys: protocol.UsageOf(s.shard), Replicated: s.whole && s.Home}, nil
}

// remind names the workers that keep a round waiting.
func (s *session) remind() {
	for _, k := range s.list {
		for _, u := range k.units {
			if len(u.parked) == 0 || !s.Sync {
				continue
			}
			// The first reminder may come at once, so it is the second, third, fifth, ninth and so on that speak.
			if n := u.reminders; n > 0 && n&(n-1) == 0 {
				s.server.Job.Log.Warn(fmt.Sprintf("tutti: push #%d of %q has waited over %v for %s",
					u.Round+1, k.Key.Key, time.Duration(n)*remindEvery, fault.NameRanks(u.missing())))
			}
			u.reminders++
			break
		}
	}
}
