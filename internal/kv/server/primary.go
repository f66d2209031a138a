package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/kv/table"
)

// replication is a session's part in keeping a shard on two servers.
//
// Invariants:
//   - The primary sends each change to its partner, in order, and no answer before the partner has all changes so far.
//     Without a partner it goes on alone, and looks for one.
//   - Neither goes on without a partner that may be alive and whole, unless it has won an election.
//   - A new backup gets the units one after another, between the changes. It passes over the changes of those that it
//     lacks, and is whole after the last.
//   - A backup takes over only if it is whole, has lost its primary, and has all that the worker who asks has seen.
//   - A primary that is not at home hands the shard back once its backup is whole, so that the load is even again.
type replication struct {
	primary  bool
	position protocol.Position
	partner  *peer
	whole    bool      // the backup is
	election *election // while it is a candidate

	// Of a primary.
	inherited     uint64 // the changes that it had when it took over,
	inheritedTerm int    // from the primary of this term
	acked         uint64
	held          []heldAnswer
	copying       *copying
	noBackup      error // why the latest attempt has found none
	stopSeeking   context.CancelFunc

	// Of a backup.
	probeUntil time.Duration // the age until which it probes its primary
}

// What a primary and its backup say to each other, besides the changes of units.
const (
	verbFollow  = protocol.Replication + iota // following
	verbAck                                   // from the backup
	verbDefine                                // []shard.Spec
	verbMember                                // a cause, or nothing
	verbUnit                                  // a block's value, and a copied
	verbEntries                               // a piece of a table; with Number 1, of its candidates
	verbWhole
	verbFailBack
)

// What they close their Conn with.
const (
	errClosed  protocol.CloseError = "has seen the store closed"
	errDeposed protocol.CloseError = "has taken the shard over"
)

type (
	following struct {
		Opening  protocol.Opening
		Position protocol.Position
		Keys     []described
		Causes   map[int]string
		Metadata map[string]string
	}
	described struct {
		Meta  shard.Meta
		State keyState
	}
	copied struct {
		History history
		Steps   uint64 // of the block's optimizer, or the table's
	}
)

type heldAnswer struct {
	worker *peer
	protocol.Message
	ownership protocol.Ownership
}

// copying is how far a new backup has been filled.
type copying struct {
	units  []*unit
	cursor *table.Cursor // of the first, once it has been begun
	until  uint64        // the change whose acknowledgement lets it go on
	done   bool
}

// copyBytes are on their way to a new backup at a time, ahead of any change.
const copyBytes = 1 << 20

// log counts a change, and sends it to the backup.
func (s *session) log(m *protocol.Message) {
	if !s.primary {
		return
	}
	if s.position.Changes++; s.partner != nil {
		m.Changes = s.position.Changes
		s.partner.conn.Send(m, protocol.Copied)
	}
}

func (s *session) hold(w *peer, m protocol.Message, o protocol.Ownership) {
	if o == protocol.Copied {
		m.Data, o = protocol.Clone(m.Data), protocol.Given
	}
	s.held = append(s.held, heldAnswer{w, m, o})
}

// acknowledge sends the answers that have waited for so many changes.
func (s *session) acknowledge(changes uint64) {
	n := 0
	for s.acked = changes; n < len(s.held) && s.held[n].Changes <= changes; n++ {
		a := &s.held[n]
		a.worker.conn.Send(&a.Message, a.ownership)
	}
	if n == len(s.held) {
		s.held = slices.Delete(s.held, 0, n)
	} else {
		clear(s.held[:n])
		s.held = s.held[n:]
	}
}

// reachable returns a server's address as a worker has it, for use on this host. The worker's loopback is where it is.
func reachable(server string, worker net.Addr) string {
	host, port, _ := net.SplitHostPort(server)
	ip, _ := netip.ParseAddr(host)
	if from := address.Of(worker).Addr(); (ip.IsLoopback() || host == "localhost") && from.IsValid() && !from.IsLoopback() {
		return net.JoinHostPort(from.String(), port)
	}
	return server
}

// seekBackup has a primary that lacks one dial the shard's other server.
func (s *session) seekBackup() {
	if !s.primary || !s.underway || s.freed || s.Partner == "" || s.partner != nil || s.stopSeeking != nil {
		return
	}
	ctx, stop := context.WithTimeout(s.server.ctx, cmp.Or(s.Patience, remindEvery))
	s.stopSeeking = stop
	server, route, pause := s.Partner, s.Route, s.noBackup != nil
	s.server.running.Go(func() {
		defer stop()
		if pause {
			select {
			case <-ctx.Done():
			case <-time.After(time.Second):
			}
		}
		conn, err := s.server.network.Dial(ctx, server, route)
		s.server.Lock()
		defer s.server.Unlock()
		s.stopSeeking = nil
		switch over := s.freed || s.server.ctx.Err() != nil; {
		case err == nil && over:
			s.server.start(conn).drop(errClosed)
		case err == nil:
			s.attachBackup(s.server.start(conn))
		case over:
		case ctx.Err() != nil || errors.Is(err, protocol.ErrRefused):
			s.lackBackup(err)
			fallthrough
		default:
			s.seekBackup()
		}
	})
}

func (s *session) lackBackup(cause error) {
	known := s.noBackup != nil
	s.noBackup = fmt.Errorf("shard %d has no replica, since the server at %s %w", s.Shard, s.Partner, cause)
	if s.changed.Broadcast(); !known {
		s.server.Job.Log.Warn("tutti: " + s.noBackup.Error())
	}
}

// attachBackup makes p the backup.
func (s *session) attachBackup(p *peer) {
	f := following{Opening: s.Opening, Position: s.position, Causes: s.causes(), Metadata: s.shard.Metadata}
	f.Opening.Home, f.Opening.Partner = !s.Home, ""
	p.session, s.partner, s.copying = s, p, new(copying)
	for _, k := range s.list {
		f.Keys, s.copying.units = append(f.Keys, described{k.Meta, k.keyState}), append(s.copying.units, k.units...)
	}
	s.acked = s.position.Changes
	p.conn.Send(&protocol.Message{Head: protocol.Head{Verb: verbFollow}, Data: encode(f)}, protocol.Lent)
	s.copyMore()
}

// copyMore sends the backup its next pieces, once it has the last.
func (s *session) copyMore() {
	c := s.copying
	if c == nil || s.acked < c.until {
		return
	} else if c.done {
		s.whole, s.copying, s.noBackup = true, nil, nil
		s.server.Job.Log.Info("tutti: a shard has its replica", "shard", s.Shard, "on", s.Partner)
		s.changed.Broadcast()
		return
	}
	for room := copyBytes; room > 0 && len(c.units) > 0; {
		room -= 1<<10 + c.next()
	}
	if c.done = len(c.units) == 0; c.done {
		s.log(&protocol.Message{Head: protocol.Head{Verb: verbWhole}})
	}
	c.until = s.position.Changes
}

// next sends a unit or a piece of a table, and returns its bytes.
func (c *copying) next() int {
	u := c.units[0]
	if c.cursor == nil {
		if bytes := u.copy(); u.block != nil {
			c.units = c.units[1:]
			return bytes
		}
	}
	if c.cursor == nil || c.cursor.Table != u.key.Rows { // which another optimizer has rebuilt
		c.cursor = &table.Cursor{Table: u.key.Rows}
	}
	piece, candidates := c.cursor.Next(shard.BlockBytes)
	m := protocol.Message{Head: protocol.Head{Verb: verbEntries}, Data: piece}
	if candidates {
		m.Number = 1
	}
	if u.log(&m); piece == nil {
		c.units, c.cursor = c.units[1:], nil
	}
	return len(piece)
}

// copy sends all of u but a table's entries.
func (u *unit) copy() (bytes int) {
	send := func(m protocol.Message) {
		u.log(&m)
		bytes += len(m.Data)
	}
	if b := u.block; b == nil {
		send(protocol.Message{Head: protocol.Head{Verb: verbUnit}, IDs: encode(copied{u.history, u.key.Rows.Pushes()})})
	} else {
		send(protocol.Message{Head: protocol.Head{Verb: verbUnit}, Data: b.Value, IDs: encode(copied{u.history, b.Steps})})
		if len(b.State) > 0 {
			send(protocol.Message{Head: protocol.Head{Verb: protocol.Set | protocol.State, Number: b.Steps}, Data: b.State})
		}
		for rank := range b.Residuals {
			send(protocol.Message{Head: protocol.Head{Verb: protocol.Set | protocol.Residual, Rank: uint32(rank)}, Data: b.Residual(rank)})
		}
	}
	for rank, part := range u.parts {
		if u.pending(rank) {
			send(part)
		}
	}
	return bytes
}

// failBack makes the backup the primary, if it is whole and at home, and no checkpoint would be lost.
func (s *session) failBack() {
	if !s.primary || !s.whole || s.Home || s.writer != nil || s.saving || s.freed {
		return
	}
	s.dismiss()
	s.log(&protocol.Message{Head: protocol.Head{Verb: verbFailBack}})
	s.primary, s.deadline = false, 0
	s.position.Term++
}

func (s *session) probePartner() {
	if s.partner == nil || s.primary && s.acked == s.position.Changes || !s.primary && s.age > s.probeUntil {
		return
	}
	if err := s.partner.conn.Probe(); err != nil && s.primary {
		s.partner.drop(err)
	} else if err != nil {
		s.partner.drop(errDeposed) // so that it answers nobody, should it wake up
	}
}

func (s *session) losePartner(cause error) {
	s.partner = nil
	switch _, given := cause.(protocol.CloseError); {
	case cause == errClosed && !s.primary || cause == errDeposed && s.primary:
		s.free(cause)
	case !s.primary && (cause == protocol.ErrExited || cause == errStopped):
		s.expect()
	case !s.primary:
		s.stand()
	default:
		rival := !given && cause != protocol.ErrExited && (s.whole || s.copying != nil && s.copying.done)
		if s.whole, s.copying = false, nil; given && cause != errStopped {
			s.lackBackup(cause)
		} else if rival && s.election == nil {
			s.stand()
		}
		for _, m := range s.members {
			if m.worker != nil {
				m.worker.conn.Expect() // it is Full no more
			}
		}
		s.acknowledge(s.position.Changes)
		s.seekBackup()
	}
}
