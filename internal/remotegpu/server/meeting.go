package server

import (
	"bytes"
	"errors"
	"math/bits"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A group is clients whose streams meet. The last to come to a meeting launches the pass on its own stream, after the
// others' work so far, and their later work waits for it.
//
// Invariants:
//   - Each participant of a meeting is one hold on its stream.
//   - A stream goes on without its meeting only once its own member has cancelled the group, so that no program
//     takes for a result what is none.
//   - A pass is launched under the lock, so none starts on the buffers of a client that has been lost.
type group struct {
	name [16]byte

	mu        sync.Mutex
	members   map[*membership]bool
	meetings  map[occasion]*meeting
	lost      bool // a member was lost, so the next meeting cancels the group
	cancelled bool
}

type membership struct {
	client *client
	id     protocol.ID
	group  *group

	// Under the group's lock.
	late     uint32        // as last told
	released bool          // its streams may skip their meetings
	held     []participant // those that wait for that
}

type occasion struct{ channel, number uint64 }

type meeting struct {
	participants []participant // by member
	present      uint32
}

type participant struct {
	*protocol.Part
	stream     *stream
	membership *membership
	ready      *point // the end of the stream's earlier work; nil after a fault
	only       bool   // the stream is in no other meeting
}

func (c *client) join(m *protocol.Join) error {
	return c.add(m.ID, func() (object, error) {
		w := c.worker
		w.grouping.Lock()
		defer w.grouping.Unlock()
		if w.groups[m.Name] == nil {
			w.groups[m.Name] = &group{name: m.Name, members: map[*membership]bool{}, meetings: map[occasion]*meeting{}}
		}
		own := &membership{client: c, id: m.ID, group: w.groups[m.Name]}
		own.group.with(func() []participant {
			if own.group.members[own] = true; own.group.cancelled {
				own.tell(protocol.Cancelled{})
			}
			return nil
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		c.memberships[own] = true
		return own, nil
	})
}

// with runs fn under the lock, and then lets the streams of the participants that it returns go on.
func (p *group) with(fn func() []participant) {
	p.mu.Lock()
	free := fn()
	p.mu.Unlock()
	for _, s := range free {
		if s.stream != nil {
			s.ready.drop()
			s.stream.resume()
		}
	}
}

func (m *membership) destroy() {
	p, w := m.group, m.client.worker
	p.with(func() []participant {
		if delete(p.members, m); m.awaited() != 0 {
			return p.cancel(protocol.Cancelled{})
		}
		return nil
	})
	m.release()
	m.client.mu.Lock()
	delete(m.client.memberships, m)
	m.client.mu.Unlock()
	w.grouping.Lock()
	defer w.grouping.Unlock()
	p.with(func() []participant {
		if len(p.members) == 0 && w.groups[p.name] == p {
			delete(w.groups, p.name)
		}
		return nil
	})
}

// awaited returns the members that are missing from the meetings in which m waits.
func (m *membership) awaited() (members uint32) {
	for _, meeting := range m.group.meetings {
		for _, s := range meeting.participants {
			if s.membership == m {
				members |= ^meeting.present & (1<<len(meeting.participants) - 1)
			}
		}
	}
	return members
}

// tellLate does not wait for a launch, which may take as long as the GPU's queue is full.
func (m *membership) tellLate() {
	if m.group.mu.TryLock() {
		defer m.group.mu.Unlock()
		m.setLate(m.awaited())
	}
}

func (m *membership) setLate(members uint32) {
	if members != m.late {
		m.late = members
		m.client.conn.Add(0, &protocol.Late{Group: m.id, Members: members}, nil)
		m.client.conn.Nudge()
	}
}

func (m *membership) tell(why protocol.Cancelled) {
	why.Group = m.id
	m.client.conn.Add(0, &why, nil)
	m.client.conn.Nudge()
}

// cancel needs the lock. It returns the participants that can go on.
func (p *group) cancel(why protocol.Cancelled) (free []participant) {
	if p.cancelled {
		return nil
	}
	p.cancelled = true
	for m := range p.members {
		m.tell(why)
	}
	for _, meeting := range p.meetings {
		free = append(free, skip(meeting.participants...)...)
	}
	clear(p.meetings)
	return free
}

// skip needs the lock. Of the participants of a meeting that does not take place, it returns those that can go on.
func skip(all ...participant) (free []participant) {
	for _, s := range all {
		if m := s.membership; m != nil && m.released {
			free = append(free, s)
		} else if m != nil {
			m.held = append(m.held, s)
		}
	}
	return free
}

// release lets m's streams skip the meetings that do not take place.
func (m *membership) release() {
	m.group.with(func() (free []participant) {
		free, m.held, m.released = m.held, nil, true
		return free
	})
}

func (p *group) giveUp() { p.with(func() []participant { return p.cancel(protocol.Cancelled{}) }) }

// noteLoss follows the loss of a member. It may have had no more calls to make, so the others learn of it only if they
// need it.
func (p *group) noteLoss() {
	p.with(func() []participant {
		if p.lost = true; len(p.meetings) > 0 {
			return p.cancel(protocol.Cancelled{})
		}
		return nil
	})
}

func (c *client) cancel(m *protocol.Cancel) error {
	own, err := lookUp[*membership](c, m.Group)
	if err == nil {
		own.group.giveUp()
		own.release()
	}
	return err
}

func (c *client) meet(m *protocol.Meet) error {
	s, err := lookUp[*stream](c, m.Stream)
	participants := make([]participant, 0, len(m.Parts))
	var uses []driver.Ptr
	for i := range m.Parts {
		part := &m.Parts[i]
		for _, r := range []protocol.Range{part.Dst, part.Src} {
			if r.Bytes > 0 {
				uses = append(uses, r.Addr)
			}
		}
		own, unknown := lookUp[*membership](c, part.Group)
		if unknown == nil {
			participants = append(participants, participant{Part: part, stream: s, membership: own, only: len(m.Parts) == 1})
		}
		if err == nil {
			err = errors.Join(unknown, c.checkPart(part))
		}
	}
	if err != nil { // the others would wait for ever
		for _, participant := range participants {
			participant.membership.group.giveUp()
		}
		return err
	}
	s.submit(protocol.Weight(m)-protocol.CallBytes, func() {
		ready, err := s.end()
		defer ready.drop()
		if s.check(err); len(participants) > 1 {
			s.catchUp()
		}
		for _, own := range participants {
			if ready != nil {
				own.ready = ready.use()
			}
			p := own.membership.group
			s.hold()
			p.with(func() []participant { return p.arrive(own) })
		}
	}, uses...)
	return nil
}

// arrive adds a participant, and returns those whose streams can go on.
func (p *group) arrive(s participant) []participant {
	at := occasion{s.Channel, s.Number}
	m := p.meetings[at]
	if m == nil {
		m = &meeting{participants: make([]participant, s.Members)}
	}
	if s.ready == nil || p.cancelled || p.lost || !p.members[s.membership] || len(m.participants) != s.Members || m.present>>s.Member&1 != 0 {
		return append(p.cancel(protocol.Cancelled{}), skip(s)...)
	}
	if m.present != 0 {
		if first := m.participants[bits.TrailingZeros32(m.present)]; !bytes.Equal(first.Signature, s.Signature) {
			why := protocol.Cancelled{Members: [2]int{first.Member, s.Member}, Signatures: [2][]byte{first.Signature, s.Signature}}
			return append(p.cancel(why), skip(s)...)
		}
	}
	m.participants[s.Member], m.present, p.meetings[at] = s, m.present|1<<s.Member, m
	if bits.OnesCount32(m.present) < len(m.participants) {
		return nil
	}
	if !s.stream.check(s.stream.pass(m.participants)) {
		return p.cancel(protocol.Cancelled{})
	}
	delete(p.meetings, at)
	for _, other := range m.participants {
		other.membership.setLate(0)
	}
	return m.participants
}
