package server

import (
	"errors"
	"sync"
	"testing"

	"github.com/tutti/tutti/internal/kv/protocol"
)

// Each worker is there or gone for the primary. If that is news, the backup may have heard it or not. Then it votes for
// either server, or for neither.
func TestAnElectionHasAtMostOneWinner(t *testing.T) {
	const workers, ways = 4, 2 * 3 * 3
	causes := [2]error{nil, errors.New("lost its connection")}
	for world := range ways * ways * ways * ways {
		var both [2]*session
		for i := range both {
			both[i] = &session{server: &server{network: new(protocol.Network)}, changed: sync.NewCond(nil), members: make([]member, workers)}
			both[i].primary, both[i].position.Term = i == 0, 1
		}
		var choices [workers]int
		for rank, w := 0, world; rank < workers; rank, w = rank+1, w/ways {
			gone, news := w%2, w/2%3
			both[0].members[rank] = member{cause: causes[gone], change: uint64(news)}
			both[1].members[rank] = member{cause: causes[(gone+news/2)%2]}
			choices[rank] = w / 6 % 3
		}
		var won [2]bool
		for _, s := range both {
			s.stand()
		}
		if len(both[1].election.voters) == 0 { // the primary has closed the store
			continue
		}
		for rank, i := range choices {
			if i < 2 && both[i].elect(protocol.Opening{Rank: rank, Vote: 1}) {
				won[i] = true
			}
		}
		if won[0] && won[1] {
			t.Fatalf("with the votes %v, both have won: the primary with %v, and the backup with %v", choices, both[0].members, both[1].members)
		} else if choices == [workers]int{} && !won[0] || choices == [workers]int{1, 1, 1, 1} && !won[1] {
			t.Fatalf("all have voted for server %d, and it has not won with %v", choices[0], both[choices[0]].members)
		}
	}
}
