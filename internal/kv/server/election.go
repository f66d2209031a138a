package server

import "github.com/tutti/tutti/internal/kv/protocol"

// An election decides which of a shard's two servers goes on when they have lost touch, and both may be alive.
//
// Invariants:
//   - A candidate serves nobody. A worker votes for one candidate of a term.
//   - It takes more than half of the voters to win, or half with the lowest among them. The winner begins the next term.
//   - A primary leaves out only the workers that its backup also knows to be gone, and those that will never vote.
type election struct {
	voters  []int // their ranks, in order
	votes   map[int]bool
	alerted bool
}

// stand makes s a candidate.
func (s *session) stand() {
	s.election = &election{votes: map[int]bool{}}
	for rank, m := range s.members {
		if m.cause == nil || s.primary && m.change > s.acked && m.cause != protocol.Left && m.cause != protocol.ErrExited {
			s.election.voters = append(s.election.voters, rank)
		}
	}
	s.dismiss()
	s.expect()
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
		e.votes[o.Rank] = true
	}
	if !s.primary && !e.alerted { // a worker that makes no call would not notice a silent primary
		e.alerted = true
		s.server.network.Alert(s.Shard)
	}
	return e.won()
}
