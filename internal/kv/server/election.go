package server

import (
	"slices"

	"github.com/tutti/tutti/internal/kv/protocol"
)

// An election decides which of a shard's two servers goes on when they have lost touch, and both may be alive.
//
// Invariants:
//   - A candidate serves nobody. A worker votes for one candidate of a term.
//   - It takes more than half of the voters to win, or half with the lowest among them. The winner begins the next term.
//   - A primary leaves out only the workers that its backup also knows to be gone, and those that will never vote for
//     that. It counts the votes only of those that the backup knows to be there.
type election struct {
	voters  []int        // their ranks, in order
	unsure  map[int]bool // they have come or gone, and the backup may not have heard
	votes   map[int]bool
	alerted bool
}

// stand makes s a candidate.
func (s *session) stand() {
	e := &election{unsure: map[int]bool{}, votes: map[int]bool{}}
	for rank, m := range s.members {
		e.unsure[rank] = s.primary && m.change > s.acked
		if !m.abstains && (m.cause == nil || e.unsure[rank] && !left(m.cause) && m.cause != protocol.ErrExited) {
			e.voters = append(e.voters, rank)
		}
	}
	s.election = e
	s.dismiss()
	s.expect()
}

// abstain tells all of a store's shards here that a worker has left it and cast no vote. A silent primary would not.
func (s *session) abstain(rank int) {
	for _, other := range s.server.sessions {
		if other.Settings != s.Settings {
			continue
		}
		if other.members[rank].abstains = true; other.election != nil {
			other.election.leaveOut(rank)
		}
	}
}

func (e *election) leaveOut(rank int) {
	e.voters = slices.DeleteFunc(e.voters, func(voter int) bool { return voter == rank })
}

// won reports whether the votes are enough.
func (e *election) won() bool {
	n := 0
	for _, rank := range e.voters {
		if e.votes[rank] {
			n++
		}
	}
	return 2*n > len(e.voters) || 2*n == len(e.voters) && (n == 0 || e.votes[e.voters[0]])
}

// elect takes a worker's vote, if it has brought one, and reports whether s may go on alone.
func (s *session) elect(o protocol.Opening) bool {
	e := s.election
	if e == nil {
		return true
	}
	if o.Vote == s.position.Term {
		if e.votes[o.Rank] = true; e.unsure[o.Rank] {
			e.leaveOut(o.Rank)
		}
	}
	if !s.primary && !e.alerted { // a worker that makes no call would not notice a silent primary
		e.alerted = true
		s.server.network.Alert(s.Shard)
	}
	return e.won()
}
