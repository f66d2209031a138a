package job

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/job/wire"
)

// Causes for which a rank is gone.
var (
	ErrLeft   = errors.New("left the job")
	ErrExited = errors.New("exited")
)

var errClosed = errors.New("this rank has left the job")

const (
	// exitGrace is the time from the end of a connection to the conclusion that its rank exited, unless that is clear.
	// In it, the last call of a rank that exits without Close completes, and an earlier cause gets here first.
	exitGrace = 100 * time.Millisecond

	// drainTime is how long news of a rank's end waits for that rank's own last messages.
	drainTime = 500 * time.Millisecond

	// brokenGrace is how long the lower rank of a broken data link waits for a better reason. The
	// higher waits twice as long, so that only one of them is excluded.
	brokenGrace = 500 * time.Millisecond

	// When a job ends, all leave at once. These pauses keep that from costing a broadcast and new
	// connections for each rank.
	leaveBatch  = 10 * time.Millisecond
	repairDelay = 50 * time.Millisecond

	departuresPerFrame = maxFrame / (maxText + 16)
)

// A reason is the way in which a rank went.
type reason int

const (
	left     reason = iota // it called Close
	exited                 // its sockets closed
	vanished               // it seems to have left, along with all who saw that
	lost                   // it may be alive, and is excluded
)

// A departure is the news that a rank is gone.
type departure struct {
	rank   int
	reason reason
	text   string // for lost
}

func (n departure) cause() error {
	switch n.reason {
	case left, vanished:
		return ErrLeft
	case exited:
		return ErrExited
	}
	return errors.New(n.text)
}

// A memberState is a departure on its way to the Handler. Until it is final it is only a suspicion, which
// any departure replaces.
type memberState struct {
	departure
	final   bool
	applied bool
	due     time.Time
}

type losses struct {
	states     map[int]*memberState
	pending    []*memberState // not yet applied, in the order of discovery
	departures []departure    // all final states
	excluded   error          // why the others excluded this rank
	batching   bool
	repairing  bool
}

// isGone reports whether rank's state has been applied.
func (j *Job) isGone(rank int) bool {
	v := j.states[rank]
	return v != nil && v.applied
}

// ignores reports whether what rank says no longer counts.
func (j *Job) ignores(rank int) bool {
	v := j.states[rank]
	return v != nil && (v.applied || v.final && v.reason == lost)
}

// unusable returns why this rank can have no dealings with rank, or nil.
func (j *Job) unusable(rank int) error {
	switch {
	case j.leaving:
		return errClosed
	case j.excluded != nil:
		return j.excluded
	case j.isGone(rank):
		return j.entries[rank].lost(rank, j.states[rank].cause())
	}
	return nil
}

// Broken says that there can be no data link to rank. Unless a better reason turns up in a moment, rank
// is gone with this cause. It never blocks.
func (j *Job) Broken(rank int, cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.watch(rank)
	exclude := func() { j.exclude(rank, cause.Error()) }
	if j.Rank() < rank {
		j.after(brokenGrace, exclude)
	} else { // in two steps, so that a pause of both processes does not use the difference up
		j.after(brokenGrace, func() { j.after(brokenGrace, exclude) })
	}
}

// Exclude is Broken for a fault that is surely the peer's. It does not wait, since all that the peer will
// see is the link closing, and it would give that as the reason.
func (j *Job) Exclude(rank int, cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.watch(rank)
	j.exclude(rank, cause.Error())
}

// exclude declares rank lost, unless more is known of it.
func (j *Job) exclude(rank int, text string) {
	if j.states[rank] == nil {
		j.declare(departure{rank, lost, text})
	}
}

func (j *Job) linkEnded(p *peer, l *link, err error) {
	switch {
	case !j.active():
	case err == ErrLeft:
		j.declare(departure{rank: p.rank, reason: left})
	case errors.Is(err, wire.ErrMalformed):
		j.exclude(p.rank, fmt.Sprintf("sent rank %d a %v", j.Rank(), err))
	case l.heard && (err == io.EOF || l.Socket().LocalAddr().Network() == "unix"):
		j.suspectExit(p)
	case len(p.links) == 0 && j.states[p.rank] == nil:
		// It was reset, or its rank was in Close and had no time left for it. A new attempt will tell.
		j.startDial(p, false)
	}
	j.settle()
}

// suspectExit is for a connection that only the end of its process could have closed.
func (j *Job) suspectExit(p *peer) {
	if j.states[p.rank] == nil {
		j.open(p.rank).departure = departure{rank: p.rank, reason: exited}
		j.setDue(j.states[p.rank], exitGrace)
	}
}

// open returns rank's state, which it queues if it is new.
func (j *Job) open(rank int) *memberState {
	if j.states == nil {
		j.states = map[int]*memberState{}
	}
	if j.states[rank] == nil {
		j.states[rank] = new(memberState)
		j.pending = append(j.pending, j.states[rank])
	}
	return j.states[rank]
}

func (j *Job) setDue(v *memberState, d time.Duration) {
	v.due = time.Now().Add(d)
	j.after(d, j.settle)
}

// declare takes n as true, passes it on, and queues it for the Handler.
func (j *Job) declare(n departure) {
	if !j.active() {
		return
	}
	if n.rank == j.Rank() {
		j.withdraw(n)
		return
	}
	v := j.open(n.rank)
	if v.final {
		return
	}
	v.departure, v.due = n, time.Time{}
	if p := j.peers[n.rank]; p != nil && !p.disconnected() && n.reason != lost {
		j.setDue(v, drainTime)
	}
	j.confirm(v)
	j.settle()
}

// confirm makes v final, and spreads the news. The rank itself hears it too, if it can.
func (j *Job) confirm(v *memberState) {
	v.final = true
	j.departures = append(j.departures, v.departure)
	if v.reason != left {
		j.spread()
		if p := j.peers[v.rank]; p != nil {
			for _, l := range p.links {
				j.tell(l)
			}
		}
	} else if !j.batching {
		j.batching = true
		j.after(leaveBatch, func() { j.batching = false; j.spread() })
	}
}

// settle applies the states that are due, in order.
func (j *Job) settle() {
	for len(j.pending) > 0 && j.active() {
		v := j.pending[0]
		p := j.peers[v.rank]
		if drained := p == nil || p.disconnected(); time.Now().Before(v.due) && !(drained && (v.final || j.clearExit(v.rank))) {
			return
		}
		if !v.final {
			j.doubtExit(v)
			j.confirm(v)
		}
		j.pending = j.pending[1:]
		j.apply(v)
	}
}

// clearExit reports whether the end of all links to a rank leaves nothing to wait for. Unix sockets and shared memory
// hold all that it sent. Over a network its last data may still be on the way, but an elastic job would rather repeat a
// call than wait for that.
func (j *Job) clearExit(rank int) bool {
	return j.entries[rank].Node == j.entries[j.Rank()].Node || j.cfg.Elastic > 0
}

// doubtExit keeps a rank that has been out of touch from taking a closed connection for an exit. The peer may have
// excluded it, and lost that news in a cut; if it counted as exited, both sides could have a quorum.
func (j *Job) doubtExit(v *memberState) {
	if !j.sameMachine(v.rank) && (j.stalledLately() || j.overdue(j.peers[v.rank].silence*2, v.rank)) {
		v.reason, v.text = lost, fmt.Sprintf("closed its connection while rank %d was out of touch", j.Rank())
	}
}

func (j *Job) apply(v *memberState) {
	v.applied = true
	rank, cause := v.rank, v.cause()
	if p := j.peers[rank]; p != nil {
		p.unacked = nil
		p.stopDialing(j.unusable(rank))
	}
	if cause != ErrLeft {
		j.cfg.Log.Info("tutti: a rank is gone", "rank", j.Rank(), "cause", j.entries[rank].lost(rank, cause))
	}
	j.deliver(func() { j.handler.Gone(rank, cause) })
	j.reconsider(rank)
	j.signal()
	if !j.repairing {
		j.repairing = true
		j.after(repairDelay, func() {
			j.repairing = false
			j.watchNeighbours()
		})
	}
}

// watchNeighbours dials this rank's neighbours and, if they are slow to come, the ranks of other hosts that have it for
// a neighbour. Those may be unable to dial, and have no other way to say so.
func (j *Job) watchNeighbours() {
	for _, rank := range j.neighbours(1) {
		j.watch(rank)
	}
	j.after(callBackDelay, func() {
		for _, rank := range j.neighbours(-1) {
			if !j.sameMachine(rank) {
				j.watch(rank)
			}
		}
	})
}

// withdraw takes this rank out of the job, which has excluded it. It drops its suspicions, and its
// last word is the news about itself.
func (j *Job) withdraw(n departure) {
	for _, v := range j.pending {
		if v.final {
			j.apply(v)
		}
	}
	j.pending = nil
	j.departures = append(j.departures, n)
	j.spread()
	cause := n.cause()
	if n.reason != lost {
		cause = errors.New("was cut off, and taken to have " + cause.Error())
	}
	j.excluded = fmt.Errorf("the other ranks have excluded this one: %w", j.entries[n.rank].lost(n.rank, cause))
	for _, p := range j.peers {
		p.stopDialing(j.excluded)
	}
	j.spawn(j.StopAdmitting)
	j.deliver(func() { j.handler.Gone(n.rank, cause) })
	j.signal()
}

func (j *Job) spread() { j.eachLink(func(_ *peer, l *link) { j.tell(l) }) }

// tell sends l the news that it has not had.
func (j *Job) tell(l *link) {
	for batch := range slices.Chunk(j.departures[l.told:], departuresPerFrame) {
		m := wire.Message{msgDepartures}.Int(len(batch))
		for _, n := range batch {
			m = m.Int(n.rank).Int(int(n.reason)).Text(n.text, maxText)
		}
		l.Send(m)
	}
	l.told = len(j.departures)
}

func (j *Job) receiveDepartures(msg []byte) error {
	r := wire.NewReader(msg[1:])
	batch := make([]departure, r.Count(departuresPerFrame))
	for i := range batch {
		batch[i] = departure{r.Int(j.Size() - 1), reason(r.Int(int(lost))), r.Text(maxText)}
	}
	if err := r.End(); err != nil {
		return err
	}
	for _, n := range batch {
		j.declare(n)
	}
	return nil
}
