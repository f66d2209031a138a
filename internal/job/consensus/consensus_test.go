package consensus

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
)

// A world runs members that start at random moments, over queues that deliver at random moments. Members
// crash, and the network splits or sheds a member. Each live member learns of each loss in its own time.
type world struct {
	*rand.Rand
	members []*member
	queues  [][][]Message // by sender and receiver
	split   bool
	staged  bool
}

type member struct {
	*Agreement  // nil until it starts
	known       []Status
	electorates []Set
	crashed     bool
	side        int // members on different sides do not hear each other
	diedOn      int // the side on which it crashed, or -1 if that was before any split
}

func newWorld(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0))}
	n := 1 + w.IntN(7)
	// In every other world some members count, and members are at two neighbouring stages of letting all count.
	some, first := Set{1<<(1+w.IntN(n)) - 1}, w.IntN(2)
	stages := [][]Set{{some}, {some, nil}, {nil}}
	w.staged = seed%2 == 1
	for range n {
		m := &member{known: make([]Status, n), electorates: stages[2]}
		if w.staged {
			m.electorates = stages[first+w.IntN(2)]
		}
		w.members = append(w.members, m)
		w.queues = append(w.queues, make([][]Message, n))
	}
	return w
}

// truth is what self will come to know of other.
func (w *world) truth(self, other int) Status {
	switch me, m := w.members[self], w.members[other]; {
	case m.crashed && (m.diedOn == -1 || m.diedOn == me.side):
		return Exited
	case m.side != me.side:
		return Lost
	}
	return Live
}

// steps returns all that could happen next.
func (w *world) steps() (steps []func()) {
	for self, m := range w.members {
		if m.crashed {
			continue
		}
		if m.Agreement == nil {
			steps = append(steps, func() {
				m.Agreement = Start(self, w.vote(self), slices.Clone(m.known), m.electorates, func(to int, msg Message) {
					if w.members[to].side == m.side {
						w.queues[self][to] = append(w.queues[self][to], msg)
					}
				})
			})
		}
		for other := range w.members {
			if queue := w.queues[other][self]; len(queue) > 0 && m.Agreement != nil {
				steps = append(steps, func() { w.queues[other][self] = queue[1:]; w.receive(self, other, queue[0]) })
			}
			if status := w.truth(self, other); status != Live && m.known[other] == Live {
				steps = append(steps, func() {
					if m.known[other] = status; m.Agreement != nil {
						m.Gone(other, status)
					}
				})
			}
		}
	}
	return steps
}

// vote is a member's. They are in no order.
func (w *world) vote(member int) uint64 { return uint64((member + 2) * 7 % 11) }

// receive delivers a message. A member whose agreement has settled acts as if it had dropped it.
func (w *world) receive(self, from int, msg Message) {
	if m := w.members[self]; !m.Settled() {
		m.Receive(from, msg)
	} else if reply, _ := Answer(msg); reply != nil {
		m.send(from, *reply)
	}
}

// fault crashes a member or, once, splits the network. Some of what is under way is lost.
func (w *world) fault() {
	victim := w.IntN(len(w.members))
	if m := w.members[victim]; w.split || w.IntN(2) == 0 {
		if !m.crashed {
			if m.crashed, m.diedOn = true, m.side; !w.split {
				m.diedOn = -1
			}
		}
	} else {
		w.split = true
		for _, m := range w.members {
			m.side = w.IntN(2)
		}
	}
	for from, m := range w.members {
		for to, queue := range w.queues[from] {
			if m.crashed || m.side != w.members[to].side {
				w.queues[from][to] = queue[:w.IntN(len(queue)+1)]
			}
		}
	}
}

// hasQuorum applies the rule to what self knows in the end.
func (w *world) hasQuorum(self int) bool {
	var possible []Status
	for other := range w.members {
		if status := w.truth(self, other); status != Exited {
			possible = append(possible, status)
		}
	}
	live := len(slices.DeleteFunc(slices.Clone(possible), func(s Status) bool { return s == Lost }))
	return 2*live > len(possible) || 2*live == len(possible) && possible[0] == Live
}

func TestSimulation(t *testing.T) {
	runs := uint64(30_000)
	if testing.Short() {
		runs = 3000
	}
	var refusals, recoveries int
	for seed := range runs {
		w := newWorld(seed)
		faults, rate := w.IntN(5), 2+w.IntN(20)
		for steps := w.steps(); len(steps) > 0; steps = w.steps() {
			if faults > 0 && w.IntN(rate) == 0 {
				faults--
				w.fault()
			} else {
				steps[w.IntN(len(steps))]()
			}
		}
		var decided *Proposal
		for self, m := range w.members {
			if m.Agreement == nil {
				continue
			}
			own, err := m.Outcome()
			decided = cmp.Or(decided, own)
			switch {
			case own != nil && (!bytes.Equal(own.Members, decided.Members) || own.Vote != decided.Vote): // also for one that crashed later
				t.Fatalf("seed %d: both %v and %v were decided", seed, decided, own)
			case own != nil && own.Members.Has(self) && own.Vote > w.vote(self):
				t.Fatalf("seed %d: member %d voted %d, and %v was decided", seed, self, w.vote(self), own)
			case m.crashed:
			case own == nil && err == nil:
				t.Fatalf("seed %d: member %d still waits for %v", seed, self, m.Awaited())
			case !w.staged && w.hasQuorum(self) && (own == nil || !own.Members.Has(self)):
				t.Fatalf("seed %d: member %d is in a quorum, and got %v, %v", seed, self, own, err)
			case !w.split && !m.Settled():
				t.Fatalf("seed %d: member %d can never drop the agreement", seed, self)
			case err != nil:
				refusals++
			case m.coordinator > 0 && m.latest.Ballot != 0:
				recoveries++
			}
		}
	}
	if refusals == 0 || recoveries == 0 {
		t.Errorf("only %d members lacked a quorum, and %d adopted a proposal", refusals, recoveries)
	}
}

func TestALossDuringTheVoteIsLeftOut(t *testing.T) {
	var last Message // to member 1
	a := Start(0, 0, make([]Status, 3), []Set{nil}, func(to int, m Message) {
		if to == 1 {
			last = m
		}
	})
	a.Receive(1, Message{Kind: Promise})
	a.Receive(2, Message{Kind: Promise})
	first := last
	a.Gone(2, Exited)
	a.Receive(1, Message{Accepted, first.Proposal})
	if decided, _ := a.Outcome(); decided != nil {
		t.Fatalf("%v was decided on a vote for an earlier proposal", decided)
	}
	a.Receive(1, Message{Accepted, last.Proposal})
	if decided, err := a.Outcome(); decided == nil || !bytes.Equal(decided.Members, Set{0b011}) || last.Kind != Decided {
		t.Errorf("got %v, %v; the last message was %v", decided, err, last)
	}
}
