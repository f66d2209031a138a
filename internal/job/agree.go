package job

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/consensus"
	"github.com/tutti/tutti/internal/job/wire"
)

const (
	// firstCandidates is how many possible coordinators a rank watches from the start. While none of them
	// answers, it doubles their number.
	firstCandidates = 16
	candidatePause  = 100 * time.Millisecond
)

// An agreement is kept from the first word of it until a call has returned its decision and no peer can
// ask for that any more. One that found no quorum is kept for good, for the calls that may yet come.
type agreement struct {
	id         uint64
	core       *consensus.Agreement // nil until this rank calls
	ranks      []int
	members    map[int]int // by rank: its place in ranks
	unexpected []message   // what came before the call
	returned   bool        // a call has returned the decision
}

type message struct {
	from int
	consensus.Message
}

// A Decision is the same on all ranks that get one.
type Decision struct {
	Survivors []int  // in their order
	Vote      uint64 // the least of theirs, and perhaps of some who were lost after they had voted
}

// Voters says whose quorum an agreement needs. Newcomers that are more than the members who have admitted them could
// outvote those by freezing, so the surplus ones may be left out at first. Two ranks must never be more than one stage apart.
type Voters uint8

// The stages, from the last to the first.
const (
	AllVote    Voters = iota
	BothVote          // it takes a quorum of all, and one of the elders
	EldersVote        // the members of the epoch before, and as many newcomers
)

// SetVoters is for the agreements that this rank begins from now on.
func (j *Job) SetVoters(v Voters) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.voters = v
}

// Agree decides who the survivors among ranks are. All that live
// must call it with the same id and ranks; one that has not is waited for. It needs more than half of
// those not known to have exited, or half with the first among them. After ctx has ended, the agreement
// goes on, and another call with its id picks it up. Once a call has succeeded, the id is used up.
// The log names call as what waits.
func (j *Job) Agree(ctx context.Context, call string, id uint64, ranks []int, vote uint64) (*Decision, error) {
	if !slices.Contains(ranks, j.Rank()) {
		return nil, fmt.Errorf("rank %d is not among those that are to agree", j.Rank())
	}
	var a *agreement
	defer j.cfg.LogWait(call, func() string {
		j.mu.Lock()
		defer j.mu.Unlock()
		return a.awaited()
	})()
	j.mu.Lock()
	defer j.mu.Unlock()
	if err := j.unusable(j.Rank()); err != nil {
		return nil, err
	}
	if a = j.agreement(id); a.core == nil {
		j.begin(a, ranks, vote)
	}
	j.await(ctx, func() bool { return !j.active() || a.over() })

	decided, err := a.core.Outcome()
	switch {
	case !j.active():
		return nil, j.unusable(j.Rank())
	case !a.over():
		return nil, fmt.Errorf("gave up waiting for %s to agree on the survivors: %w", a.awaited(), ctx.Err())
	case err != nil:
		return nil, err
	case !decided.Members.Has(a.members[j.Rank()]):
		return nil, errors.New("the other ranks have excluded this one")
	}
	a.returned = true
	j.prune(a)
	survivors := slices.DeleteFunc(slices.Clone(a.ranks), func(rank int) bool { return !decided.Members.Has(a.members[rank]) })
	return &Decision{survivors, decided.Vote}, nil
}

// Agreeing returns whether this rank has called Agree with an id, and the ranks that it still waits for.
// It forgets the call once all survivors have the result.
func (j *Job) Agreeing(id uint64) (called bool, awaited []int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if a := j.agreements[id]; a != nil && a.core != nil {
		return true, a.awaitedRanks()
	}
	return false, nil
}

// Absent says that a rank will never call Agree with an id. For that agreement it counts as exited.
func (j *Job) Absent(id uint64, rank int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if a := j.agreements[id]; a != nil {
		if member, ok := a.members[rank]; ok {
			a.core.Gone(member, consensus.Exited)
			j.prune(a)
			j.signal()
		}
	}
}

func (a *agreement) over() bool {
	decided, err := a.core.Outcome()
	return decided != nil || err != nil
}

func (a *agreement) awaited() string {
	if a == nil || a.core == nil || a.over() {
		return "the other ranks"
	}
	return fault.NameRanks(a.awaitedRanks())
}

func (a *agreement) awaitedRanks() []int {
	if a.over() {
		return nil
	}
	ranks := a.core.Awaited()
	for i, member := range ranks {
		ranks[i] = a.ranks[member]
	}
	return ranks
}

// agreement returns the agreement with that id, which it adds if it is new.
func (j *Job) agreement(id uint64) *agreement {
	if j.agreements[id] == nil {
		j.agreements[id] = &agreement{id: id}
	}
	return j.agreements[id]
}

// prune drops a if nobody needs it.
func (j *Job) prune(a *agreement) {
	if a.core == nil && len(a.unexpected) == 0 || a.returned && a.core.Settled() {
		delete(j.agreements, a.id)
	}
}

func (j *Job) begin(a *agreement, ranks []int, vote uint64) {
	a.ranks, a.members = slices.Clone(ranks), make(map[int]int, len(ranks))
	status, elders := make([]consensus.Status, len(ranks)), make(consensus.Set, (len(ranks)+7)/8)
	for member, rank := range ranks {
		a.members[rank], status[member] = member, j.statusOf(rank)
		if rank < 2*j.epoch.carried {
			elders.Add(member)
		}
	}
	electorates := [][]consensus.Set{AllVote: {nil}, BothVote: {nil, elders}, EldersVote: {elders}}[j.voters]
	a.core = consensus.Start(a.members[j.Rank()], vote, status, electorates, func(to int, m consensus.Message) {
		j.sendConsensus(a.ranks[to], a.id, m)
	})
	for _, v := range a.unexpected {
		a.receive(v)
	}
	a.unexpected = nil
	j.watchCandidates(a, firstCandidates)
}

// watchCandidates watches the first n ranks that may have to coordinate, so that they time out together
// rather than one after another.
func (j *Job) watchCandidates(a *agreement, n int) {
	if a.over() {
		return
	}
	candidates := slices.DeleteFunc(slices.Clone(a.ranks), j.isGone)
	all := n >= len(candidates)
	candidates = candidates[:min(n, len(candidates))]
	for _, rank := range candidates {
		j.watch(rank)
	}
	if all {
		return
	}
	j.after(candidatePause, func() {
		answers := func(rank int) bool {
			return rank == j.Rank() || len(j.peer(rank).links) > 0 && j.peer(rank).silence <= beatTicks+1 && !j.isGone(rank)
		}
		if !slices.ContainsFunc(candidates, answers) {
			n *= 2
		}
		j.watchCandidates(a, n)
	})
}

func (j *Job) statusOf(rank int) consensus.Status {
	if !j.isGone(rank) {
		return consensus.Live
	}
	if reason := j.states[rank].reason; reason == left || reason == exited {
		return consensus.Exited
	}
	return consensus.Lost
}

// reconsider tells the agreements that rank is gone.
func (j *Job) reconsider(rank int) {
	for _, a := range j.agreements {
		if member, ok := a.members[rank]; ok {
			a.core.Gone(member, j.statusOf(rank))
		}
		a.unexpected = slices.DeleteFunc(a.unexpected, func(v message) bool { return v.from == rank })
		j.prune(a)
	}
}

func (a *agreement) receive(v message) {
	if member, ok := a.members[v.from]; ok {
		a.core.Receive(member, v.Message)
	}
}

func (j *Job) sendConsensus(to int, id uint64, m consensus.Message) {
	j.send(to, wire.Message{msgAgree}.Uint64(id).Int(int(m.Kind)).Uint64(m.Ballot).Bytes(m.Members).Uint64(m.Vote))
}

func (j *Job) receiveConsensus(from int, msg []byte) error {
	r := wire.NewReader(msg[1:])
	id, kind := r.Uint64(), consensus.Kind(r.Int(int(consensus.Forget)))
	v := message{from, consensus.Message{Kind: kind, Proposal: consensus.Proposal{Ballot: r.Uint64(), Members: r.Bytes(MaxSize / 8), Vote: r.Uint64()}}}
	if (kind == consensus.Propose || kind == consensus.Decided) && v.Members == nil {
		r.Fail()
	}
	if err := r.End(); err != nil {
		return err
	}
	if a := j.agreements[id]; a != nil && a.core != nil {
		a.receive(v)
		j.prune(a)
		j.signal()
	} else if reply, keep := consensus.Answer(v.Message); reply != nil {
		j.sendConsensus(from, id, *reply)
	} else if keep {
		if a = j.agreement(id); len(a.unexpected) < 3*j.Size() { // a request, a promise and an outcome from each
			a.unexpected = append(a.unexpected, v)
		}
	}
	return nil
}
