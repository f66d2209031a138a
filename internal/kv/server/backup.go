package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// follow makes this server the backup of p's shard, unless it is a later primary than p.
func (s *server) follow(p *peer, text []byte) error {
	var f following
	if err := json.Unmarshal(text, &f); err != nil {
		return errNonsense
	}
	if old := s.sessions[sessionID{f.Opening.Session, f.Opening.Shard}]; old != nil {
		if term := old.position.Term; old.primary && (term > f.Position.Term || term == f.Position.Term && old.Home) {
			return errDeposed
		}
		old.free(errEnded)
	}
	store, err := s.newSession(f.Opening)
	if err != nil {
		return err
	}
	store.shard, store.position, store.underway = shard.New(store.Shard, store.Servers), f.Position, true
	store.shard.Metadata = f.Metadata
	for _, d := range f.Keys {
		k, err := store.addKey(d.Meta, d.State)
		if err != nil {
			store.free(err)
			return fmt.Errorf("cannot hold it: %w", err)
		}
		for _, u := range k.units {
			u.absent = true
		}
	}
	for rank := range store.members {
		if cause, gone := f.Causes[rank]; gone {
			store.setCause(rank, errors.New(cause))
		}
	}
	p.session, store.partner = store, p
	return nil
}

// fromPartner takes a message from the partner.
func (s *session) fromPartner(m *protocol.Message) error {
	switch {
	case m.Verb == verbAck && s.primary:
		s.election = nil // the rival has become the backup
		s.acknowledge(m.Changes)
		s.copyMore()
		s.failBack()
		return nil
	case m.Verb == verbAck: // from before it was handed the shard
		return nil
	case s.primary:
		return errNonsense
	}
	// No worker is served before the change is made, so the primary need not wait for that.
	s.position.Changes = m.Changes
	s.partner.conn.Send(&protocol.Message{Head: protocol.Head{Verb: verbAck, Changes: m.Changes}}, protocol.Lent)
	defer protocol.Recycle(m.IDs)
	if err := s.replay(m); err != nil {
		s.free(fmt.Errorf("cannot hold it: %w", err))
	}
	return nil
}

func (s *session) replay(m *protocol.Message) (err error) {
	switch m.Verb {
	case verbWhole:
		s.whole = true
	case verbFailBack:
		s.promote()
	case verbDefine:
		var specs []shard.Spec
		if err = json.Unmarshal(m.Data, &specs); err == nil {
			err = s.define(specs)
		}
	case verbMember:
		var cause string
		if int(m.Rank) >= s.Workers {
			return errNonsense
		} else if json.Unmarshal(m.Data, &cause) == nil {
			s.setCause(int(m.Rank), errors.New(cause))
		} else {
			s.setCause(int(m.Rank), nil)
		}
	default:
		if int(m.Key) >= len(s.list) || int(m.Block) >= len(s.list[m.Key].units) {
			return errNonsense
		}
		return s.list[m.Key].units[m.Block].replay(m)
	}
	return err
}

func (u *unit) replay(m *protocol.Message) error {
	if m.Verb.ForData() && !u.absent {
		failure := u.Failure
		if err := u.change(m); err != nil || u.Failure == failure || u.Failure == "" || u.Veto != "" {
			return err
		}
		return errors.New(u.Failure) // which the primary may have been spared
	}
	defer protocol.Recycle(m.Data)
	switch m.Verb {
	case verbUnit:
		var c copied
		if err := json.Unmarshal(m.IDs, &c); err != nil {
			return err
		}
		if u.history, u.absent = c.History, false; u.block == nil {
			u.key.Rows.Resume(c.Steps)
		} else if u.block.Steps = c.Steps; u.IsSet {
			copy(u.block.Value, m.Data)
			u.key.unset--
		}
	case verbEntries:
		return u.key.Rows.Overwrite(m.Data, m.Number == 1)
	}
	return nil
}

// takeOver makes a backup or a candidate the primary, if it may be, for a worker that has lost that. It returns the role.
func (s *session) takeOver(o protocol.Opening) protocol.Role {
	switch {
	case s.partner != nil:
		s.probeUntil = s.age + time.Second
		return protocol.Backup
	case !s.whole && !s.primary || o.Seen.After(s.position):
		return protocol.Empty
	case !s.elect(o):
		return protocol.Candidate
	}
	s.whole, s.election = false, nil
	s.promote()
	s.server.Job.Log.Info("tutti: taking over a shard", "shard", s.Shard)
	return protocol.Primary
}

func (s *session) promote() {
	s.primary, s.inherited, s.inheritedTerm, s.acked = true, s.position.Changes, s.position.Term, s.position.Changes
	s.position.Term++
	s.expect()
}
