package server

import (
	"bytes"
	"errors"
	"math/bits"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A group is guests whose streams meet. The last to come to a meeting launches the pass on its own stream, after the
// others' work so far, and their later work waits for it.
//
// Invariants:
//   - Each seat of a meeting is one hold on its stream.
//   - A member is told of a cancellation before any of its streams goes on without its meeting.
//   - A pass is launched under the lock, so none starts on the buffers of a guest that has deserted.
type group struct {
	name [16]byte

	mu        sync.Mutex
	members   map[*membership]bool
	meetings  map[occasion]*meeting
	deserted  bool // a member was lost, so the next meeting cancels the group
	cancelled bool
}

type membership struct {
	guest *guest
	id    protocol.ID
	group *group
	late  uint32 // as last told; under the group's lock
}

type occasion struct{ channel, number uint64 }

type meeting struct {
	seats   []seat // by member
	present uint32
}

type seat struct {
	*protocol.Part
	stream     *stream
	membership *membership
	ready      *point // the end of the stream's earlier work; nil after a fault
	only       bool   // the stream is in no other meeting
}

func (g *guest) join(m *protocol.Join) error {
	return g.add(m.ID, func() (object, error) {
		w := g.worker
		w.grouping.Lock()
		defer w.grouping.Unlock()
		if w.groups[m.Name] == nil {
			w.groups[m.Name] = &group{name: m.Name, members: map[*membership]bool{}, meetings: map[occasion]*meeting{}}
		}
		own := &membership{guest: g, id: m.ID, group: w.groups[m.Name]}
		own.group.with(func() []seat {
			if own.group.members[own] = true; own.group.cancelled {
				own.tell(protocol.Cancelled{})
			}
			return nil
		})
		g.mu.Lock()
		defer g.mu.Unlock()
		g.memberships[own] = true
		return own, nil
	})
}

// with runs fn under the lock, and then lets the streams of the seats that it returns go on.
func (p *group) with(fn func() []seat) {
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
	p, w := m.group, m.guest.worker
	p.with(func() []seat {
		if delete(p.members, m); m.awaited() != 0 {
			return p.cancel(protocol.Cancelled{})
		}
		return nil
	})
	m.guest.mu.Lock()
	delete(m.guest.memberships, m)
	m.guest.mu.Unlock()
	w.grouping.Lock()
	defer w.grouping.Unlock()
	p.with(func() []seat {
		if len(p.members) == 0 && w.groups[p.name] == p {
			delete(w.groups, p.name)
		}
		return nil
	})
}

// awaited returns the members that are missing from the meetings in which m waits.
func (m *membership) awaited() (members uint32) {
	for _, meeting := range m.group.meetings {
		for _, s := range meeting.seats {
			if s.membership == m {
				members |= ^meeting.present & (1<<len(meeting.seats) - 1)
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
		m.guest.conn.Add(0, &protocol.Late{Group: m.id, Members: members}, nil)
		m.guest.conn.Nudge()
	}
}

func (m *membership) tell(why protocol.Cancelled) {
	why.Group = m.id
	m.guest.conn.Add(0, &why, nil)
	m.guest.conn.Nudge()
}

// cancel needs the lock. It returns the seats of all meetings.
func (p *group) cancel(why protocol.Cancelled) (free []seat) {
	if p.cancelled {
		return nil
	}
	p.cancelled = true
	for m := range p.members {
		m.tell(why)
	}
	for _, meeting := range p.meetings {
		free = append(free, meeting.seats...)
	}
	clear(p.meetings)
	return free
}

func (p *group) giveUp() { p.with(func() []seat { return p.cancel(protocol.Cancelled{}) }) }

// desert follows the loss of a member. It may have had no more calls to make, so the others learn of it only if they
// need it.
func (p *group) desert() {
	p.with(func() []seat {
		if p.deserted = true; len(p.meetings) > 0 {
			return p.cancel(protocol.Cancelled{})
		}
		return nil
	})
}

func (g *guest) cancel(m *protocol.Cancel) error {
	own, err := lookUp[*membership](g, m.Group)
	if err == nil {
		own.group.giveUp()
	}
	return err
}

func (g *guest) meet(m *protocol.Meet) error {
	s, err := lookUp[*stream](g, m.Stream)
	seats := make([]seat, 0, len(m.Parts))
	var uses []driver.Ptr
	for i := range m.Parts {
		part := &m.Parts[i]
		for _, r := range []protocol.Range{part.Dst, part.Src} {
			if r.Bytes > 0 {
				uses = append(uses, r.Addr)
			}
		}
		own, unknown := lookUp[*membership](g, part.Group)
		if unknown == nil {
			seats = append(seats, seat{Part: part, stream: s, membership: own, only: len(m.Parts) == 1})
		}
		if err == nil {
			err = errors.Join(unknown, g.checkPart(part))
		}
	}
	if err != nil { // the others would wait for ever
		for _, seat := range seats {
			seat.membership.group.giveUp()
		}
		return err
	}
	s.submit(protocol.Weight(m)-protocol.CallBytes, func() {
		ready, err := s.end()
		defer ready.drop()
		if s.check(err); len(seats) > 1 {
			s.catchUp()
		}
		for _, own := range seats {
			if ready != nil {
				own.ready = ready.use()
			}
			p := own.membership.group
			s.hold()
			p.with(func() []seat { return p.arrive(own) })
		}
	}, uses...)
	return nil
}

// arrive takes a seat, and returns those whose streams can go on.
func (p *group) arrive(s seat) []seat {
	at := occasion{s.Channel, s.Number}
	m := p.meetings[at]
	if m == nil {
		m = &meeting{seats: make([]seat, s.Members)}
	}
	if s.ready == nil || p.cancelled || p.deserted || !p.members[s.membership] || len(m.seats) != s.Members || m.present>>s.Member&1 != 0 {
		return append(p.cancel(protocol.Cancelled{}), s)
	}
	if m.present != 0 {
		if first := m.seats[bits.TrailingZeros32(m.present)]; !bytes.Equal(first.Signature, s.Signature) {
			why := protocol.Cancelled{Members: [2]int{first.Member, s.Member}, Signatures: [2][]byte{first.Signature, s.Signature}}
			return append(p.cancel(why), s)
		}
	}
	m.seats[s.Member], m.present, p.meetings[at] = s, m.present|1<<s.Member, m
	if bits.OnesCount32(m.present) < len(m.seats) {
		return nil
	}
	if !s.stream.check(s.stream.pass(m.seats)) {
		return p.cancel(protocol.Cancelled{})
	}
	delete(p.meetings, at)
	for _, other := range m.seats {
		other.membership.setLate(0)
	}
	return m.seats
}
