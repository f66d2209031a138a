// Package consensus lets the survivors of a group agree on who they are. It does no I/O and has no clock:
// the caller carries its messages, in order between any two members, and tells it who is gone.
//
// Members are numbered from 0. Each takes the first that is not gone as its coordinator, sends it a
// promise with the proposal that it last accepted, and from then on ignores all earlier coordinators.
// When the coordinator has a promise from all that are not gone, it proposes the latest of those
// proposals or, if there is none, the members that are left. When all of them have accepted, it decides.
//
// This is Paxos, with "all that are not gone" as the quorum. That is only allowed while they are more
// than half of the members not known to have exited, or half with the lowest among them. So two sides
// of a partition never both decide, unless on the same value.
//
// A caller may have only some members count for that, or ask for several such majorities. Any two members of an agreement
// must then have one electorate in common.
//
// Each member brings a vote, a number. The decision also has the least vote that its proposer was promised, which is at
// most that of any survivor.
//
// A member that has the decision may be the only one left to tell a straggler. So each reports to the
// first survivor that it has finished, and when all have, that one tells them to forget the agreement.
package consensus

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// A Status is what is known of a member. It changes at most once.
type Status uint8

// The statuses.
const (
	Live   Status = iota
	Exited        // it will never act again
	Lost          // it may go on elsewhere
)

// A Kind is a kind of message.
type Kind uint8

// The kinds.
const (
	Prepare  Kind = iota // from a coordinator that lacks a promise, in case the member has finished
	Promise              // with the last accepted proposal or, if there is none, the member's vote
	Propose              // with a proposal
	Accepted             // with its ballot
	Decided              // with the members
	NoQuorum
	Finished // to the first survivor: the member has the decision
	Forget   // from it: all have
)

// A Set has one bit for each member.
type Set []byte

// Has reports whether member is in s.
func (s Set) Has(member int) bool { return member/8 < len(s) && s[member/8]&(1<<(member%8)) != 0 }

// Add puts member into s, which must have room for it.
func (s Set) Add(member int) { s[member/8] |= 1 << (member % 8) }

// A Proposal names the survivors. Later proposals have higher ballots; 0 means that there is none.
type Proposal struct {
	Ballot  uint64
	Members Set
	Vote    uint64
}

// A Message goes from one member to another.
type Message struct {
	Kind Kind
	Proposal
}

// A QuorumError says that too few members are left.
type QuorumError struct {
	Live, Lost int
	lowest     Status
}

func (e *QuorumError) Error() string {
	return fmt.Sprintf("no quorum: %d of the %d ranks that are not known to have exited can be reached, and it takes "+
		"more than half, or half with the lowest among them", e.Live, e.Live+e.Lost)
}

// An Agreement is one member's part in one decision.
type Agreement struct {
	self        int
	status      []Status
	electorates []Set
	send        func(to int, m Message)

	coordinator int
	accepted    Proposal
	askers      map[int]bool // members that wait for this one's outcome
	outcome     *Message     // Decided or NoQuorum

	// As coordinator, or in case it comes to that:
	promised map[int]bool
	latest   Proposal     // among the promises
	least    uint64       // among their votes
	awaited  map[int]bool // whose promise or acceptance is missing
	proposed bool

	// After the decision:
	finished   map[int]bool // members that have said so
	unfinished int          // no member before this one still needs the decision
	settled    bool
}

// Start begins self's part. It keeps status. send must not call the Agreement. It takes a quorum in each of the
// electorates; one that is nil, or has only members that have exited, stands for all.
func Start(self int, vote uint64, status []Status, electorates []Set, send func(to int, m Message)) *Agreement {
	a := &Agreement{self: self, status: status, electorates: electorates, send: send, coordinator: -1, askers: map[int]bool{}, promised: map[int]bool{}}
	a.finished, a.accepted.Vote, a.least = map[int]bool{}, vote, vote
	a.review()
	return a
}

// Outcome returns the decision or a *QuorumError, once there is either. An Agreement that has one
// must still be given messages and losses, until it is [Agreement.Settled].
func (a *Agreement) Outcome() (*Proposal, error) {
	switch {
	case a.outcome == nil:
		return nil, nil
	case a.outcome.Kind == Decided:
		return &a.outcome.Proposal, nil
	}
	return nil, cmp.Or(a.lacksQuorum(), a.tally(nil))
}

// Settled reports whether all survivors have the decision, so that none will ask for it. From then on
// [Answer] can take the Agreement's place. One without a quorum never settles, as some may have yet to start.
func (a *Agreement) Settled() bool { return a.settled }

// Answer takes a message for a member that has no Agreement, be it that it has not started or has
// dropped a settled one. It returns the reply, if any, and whether to keep m for an Agreement to come.
func Answer(m Message) (reply *Message, keep bool) {
	if m.Kind == Finished { // only members that have started are in a decision
		return &Message{Kind: Forget}, false
	}
	return nil, m.Kind == Prepare || m.Kind == Promise || m.Kind == NoQuorum
}

// Awaited returns the members that this one waits for.
func (a *Agreement) Awaited() []int {
	if a.coordinator != a.self {
		return []int{a.coordinator}
	}
	return slices.Sorted(maps.Keys(a.awaited))
}

// Gone says that another member has exited or is lost.
func (a *Agreement) Gone(member int, status Status) {
	switch {
	case a.status[member] != Live:
	case a.outcome == nil:
		a.status[member] = status
		delete(a.awaited, member)
		a.review()
	case a.decided():
		a.status[member] = status
		if member == a.coordinator {
			a.report()
		}
		a.settle()
	}
}

// Receive takes a message from another member.
func (a *Agreement) Receive(from int, m Message) {
	switch {
	case a.status[from] != Live:
	case m.Kind == Finished && a.settled:
		a.send(from, Message{Kind: Forget})
	case m.Kind == Finished:
		a.finished[from] = true
		a.settle()
	case m.Kind == Forget:
		a.settled = a.decided()
	case m.Kind == Decided || m.Kind == NoQuorum:
		if a.outcome == nil {
			a.finish(m)
		}
	case a.outcome != nil:
		a.send(from, *a.outcome)
	case m.Kind == Prepare:
		a.askers[from] = true
	case m.Kind == Promise:
		a.askers[from], a.promised[from] = true, true
		if !a.proposed {
			a.consider(m.Proposal)
			delete(a.awaited, from)
			a.advance()
		}
	case m.Kind == Propose && from == a.coordinator:
		a.accepted = m.Proposal
		a.send(from, Message{Accepted, Proposal{Ballot: m.Ballot}})
	case m.Kind == Accepted && a.proposed && m.Ballot == a.accepted.Ballot:
		delete(a.awaited, from)
		a.advance()
	}
}

// tally counts the members of an electorate that have not exited.
func (a *Agreement) tally(electorate Set) *QuorumError {
	var t QuorumError
	for member, s := range slices.Backward(a.status) {
		if s == Exited || electorate != nil && !electorate.Has(member) {
			continue
		} else if t.lowest = s; s == Live {
			t.Live++
		} else {
			t.Lost++
		}
	}
	if t.Live+t.Lost == 0 && electorate != nil {
		return a.tally(nil)
	}
	return &t
}

func (a *Agreement) lacksQuorum() *QuorumError {
	for _, electorate := range a.electorates {
		if t := a.tally(electorate); t.Live < t.Lost || t.Live == t.Lost && t.lowest != Live {
			return t
		}
	}
	return nil
}

// others returns the live members but this one.
func (a *Agreement) others() []int {
	var members []int
	for member, s := range a.status {
		if s == Live && member != a.self {
			members = append(members, member)
		}
	}
	return members
}

// review acts on a change in who is gone.
func (a *Agreement) review() {
	previous := a.coordinator
	a.coordinator = slices.Index(a.status, Live)
	switch {
	case a.lacksQuorum() != nil:
		a.askers[a.coordinator] = true
		a.finish(Message{Kind: NoQuorum})
	case a.coordinator != a.self:
		if a.coordinator != previous {
			a.send(a.coordinator, Message{Promise, a.accepted})
		}
	case previous != a.self:
		a.prepare()
	case a.proposed && a.latest.Ballot == 0:
		// The proposal is this member's own and is not decided, so it may still leave the loss out.
		a.propose()
	default:
		a.advance()
	}
}

func (a *Agreement) consider(p Proposal) {
	if a.least = min(a.least, p.Vote); p.Ballot > a.latest.Ballot {
		a.latest = p
	}
}

func (a *Agreement) prepare() {
	a.consider(a.accepted)
	a.awaited = map[int]bool{}
	for _, member := range a.others() {
		if !a.promised[member] {
			a.awaited[member] = true
			a.send(member, Message{Kind: Prepare})
		}
	}
	a.advance()
}

func (a *Agreement) propose() {
	members, vote := a.latest.Members, a.latest.Vote
	if a.latest.Ballot == 0 {
		members, vote = make(Set, (len(a.status)+7)/8), a.least
		for _, member := range append(a.others(), a.self) {
			members.Add(member)
		}
	}
	a.proposed = true
	a.accepted = Proposal{max(uint64(a.self)<<32, a.accepted.Ballot) + 1, members, vote}
	for _, member := range a.others() {
		a.awaited[member] = true
		a.send(member, Message{Propose, a.accepted})
	}
	a.advance()
}

// advance takes the coordinator's next step if nobody is awaited.
func (a *Agreement) advance() {
	switch {
	case a.coordinator != a.self || len(a.awaited) > 0:
	case a.proposed:
		a.finish(Message{Decided, a.accepted})
	default:
		a.propose()
	}
}

func (a *Agreement) finish(outcome Message) {
	a.outcome = &outcome
	for _, member := range a.others() {
		if a.askers[member] || a.coordinator == a.self {
			a.send(member, outcome)
		}
	}
	a.askers, a.promised, a.awaited = nil, nil, nil
	if a.decided() {
		a.report()
		a.settle()
	}
}

func (a *Agreement) decided() bool { return a.outcome != nil && a.outcome.Kind == Decided }

// survives reports whether another member is in the decision, and not gone since.
func (a *Agreement) survives(member int) bool {
	return member != a.self && a.status[member] == Live && a.outcome.Members.Has(member)
}

// report makes the first survivor the coordinator, and tells it that this member has the decision.
func (a *Agreement) report() {
	for a.coordinator = 0; a.coordinator < a.self; a.coordinator++ {
		if a.survives(a.coordinator) {
			a.send(a.coordinator, Message{Kind: Finished})
			return
		}
	}
}

// settle has the coordinator end the agreement, if all survivors have finished.
func (a *Agreement) settle() {
	if a.settled || !a.decided() || a.coordinator != a.self {
		return
	}
	for ; a.unfinished < len(a.status); a.unfinished++ {
		if a.survives(a.unfinished) && !a.finished[a.unfinished] {
			return
		}
	}
	a.settled = true
	for _, member := range a.others() {
		if a.finished[member] {
			a.send(member, Message{Kind: Forget})
		}
	}
}
