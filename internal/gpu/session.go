package gpu

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A Session is the GPU's side of one rank of one communicator. It is made by the first call, and ends with Close.
type Session struct {
	stream.Session
	Control  *comm.Comm // another context, in which ranks tell each other of their memory
	relay    *net.Relay
	captures uint64 // of collectives

	mu               sync.Mutex
	team             *team
	pairings         map[int]*pairing
	pairs            []*pair
	serverGroups     []*serverGroup // of the team and the pairs, on a server
	users            []io.Closer    // see Attach
	capturedMessages map[coll.Route]uint64
}

// A state is that of a stream while it is in a call.
type state struct {
	*stream.State
	session *Session
}

// prepare returns c's session, and the capture that s is in.
func (s *Stream) prepare(c *comm.Comm) (*Session, driver.Capture, error) {
	ss, err := s.SessionOf(c)
	if err != nil {
		return nil, driver.Capture{}, err
	}
	capture, err := s.Capture()
	if err != nil {
		return nil, capture, s.Refuse(c, err)
	}
	return ss, capture, nil
}

// SessionOf returns c's session, which must be on s's GPU.
func (s *Stream) SessionOf(c *comm.Comm) (*Session, error) {
	if s.Closed() {
		return nil, stream.ErrClosed
	}
	attached, err := c.Attachment(func() (io.Closer, error) { return newSession(c, s.device) })
	if err != nil {
		return nil, s.Refuse(c, err)
	}
	ss := attached.(*Session)
	if ss.Device != s.device.Device {
		return nil, fmt.Errorf("the buffer is on %v, but this rank has used %v; a rank keeps to one GPU", s.device, ss.Device)
	}
	return ss, nil
}

func newSession(c *comm.Comm, d *Device) (*Session, error) {
	s := &Session{Control: c.NextContext(), pairings: map[int]*pairing{}, capturedMessages: map[coll.Route]uint64{}}
	s.relay = net.New(&s.Session, s.Control.NextContext())
	if err := s.Start(c, d.Device, s); err != nil {
		return nil, err
	}
	s.Go(s.servePairRequests)
	return s, nil
}

// Limit fails c once its queued calls have all stood still for that long. Zero is no limit. A thread of the program
// could not see to this, since the driver may be locked while a stream waits.
func (s *Stream) Limit(c *comm.Comm, limit time.Duration) {
	if ss, err := s.SessionOf(c); err == nil { // otherwise the next call says why
		ss.SetLimit(limit)
	}
}

// Attach has Close close a user of the session first, unless that is detached.
func (s *Session) Attach(user io.Closer) (detach func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users = append(s.users, user)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.users = slices.DeleteFunc(slices.Clone(s.users), func(u io.Closer) bool { return u == user })
	}
}

func (s *Session) peerInfo(controlBlock *mem.Pages) peerInfo {
	return peerInfo{s.Address(), controlBlock.Name}
}

// Near reports whether a rank may share GPU memory with this one: both are on one host, or both use servers.
func (s *Session) Near(rank int) bool {
	me, other := s.Comm.Member(s.Comm.Rank()), s.Comm.Member(rank)
	return me.RemoteGPU == other.RemoteGPU && (me.RemoteGPU || me.Node == other.Node)
}

// Close waits for the calls that are queued, and frees all that the session holds.
func (s *Session) Close() (err error) {
	known := s.Known()
	s.mu.Lock()
	users := s.users
	s.mu.Unlock()
	for _, u := range users {
		if closeErr := u.Close(); s.Cause() == nil { // the engine reports a failure
			err = errors.Join(err, closeErr)
		}
	}
	err = errors.Join(err, s.Stop(known))
	s.mu.Lock()
	pairs, team, serverGroups := s.pairs, s.team, s.serverGroups
	s.pairs, s.team, s.serverGroups = nil, nil, nil
	s.mu.Unlock()
	for _, p := range serverGroups {
		p.Close()
	}
	if team != nil {
		team.closeRail()
	}
	return errors.Join(err, s.Free(func() (err error) {
		for _, p := range pairs {
			err = errors.Join(err, p.pages.Close(), s.Device.Imports.Drop(p.process))
		}
		if team != nil {
			err = errors.Join(err, team.close())
		}
		return err
	}))
}

// Late is part of stream.Peers.
func (s *Session) Late() (ranks []int, all bool) { return s.awaited((*pair).unmatched) }

// Stalling is part of stream.Peers.
func (s *Session) Stalling() []int {
	ranks, _ := s.awaited((*pair).stalled)
	return ranks
}

func (s *Session) awaited(awaits func(*pair) bool) (ranks []int, all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.team != nil {
		ranks = s.team.late()
	}
	for _, p := range s.pairs {
		if awaits(p) && !slices.Contains(ranks, p.peer) {
			ranks = append(ranks, p.peer)
		}
	}
	for _, p := range s.serverGroups {
		ranks = p.late(ranks)
	}
	return ranks, len(s.pairs) == s.Comm.Size()-1
}

// Spread is part of stream.Peers.
func (s *Session) Spread(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.team; t != nil && t.rail != nil {
		t.rail.Fail(cause)
	}
}

// Cancelled is part of stream.Peers.
func (s *Session) Cancelled() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.serverGroups, func(p *serverGroup) bool { return p.failed.Load() })
}

// Release is part of stream.Peers.
func (s *Session) Release(all bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.serverGroups {
		p.Cancel()
	}
	if s.team != nil {
		s.team.release(all)
	}
	for _, p := range s.pairs {
		p.release(all)
	}
}
