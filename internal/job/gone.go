package job

import (
	"errors"
	"fmt"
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
	// exitGrace is the time from the end of a connection to the verdict that its rank exited. In it, the
	// last call of a rank that exits without Close completes, and an earlier cause gets here first.
	exitGrace = 100 * time.Millisecond

	// drainTime is how long news of a rank's end waits for that rank's own last messages.
	drainTime = 500 * time.Millisecond

	// brokenGrace is how long the lower rank of a broken data link waits for a better reason. The
	// higher waits twice as long, so that only one of them is excluded.
	brokenGrace = 500 * time.Millisecond

	// When a job ends, all leave at once. These pauses keep that from costing a flood and new
	// connections for each rank.
	leaveBatch  = 10 * time.Millisecond
	repairDelay = 50 * time.Millisecond

	newsPerFrame = maxFrame / (maxText + 16)
)

// A fate is the way in which a rank went.
type fate int

const (
	left     fate = iota // it said goodbye
	exited               // its sockets closed
	vanished             // it seems to have left, along with all who saw that
	lost                 // it may be alive, and is excluded
)

// A notice is the news that a rank is gone.
type notice struct {
	rank int
	fate fate
	text string // for lost
}

func (n notice) cause() error {
	switch n.fate {
	case left, vanished:
		return ErrLeft
	case exited:
		return ErrExited
	}
	return errors.New(n.text)
}

// A verdict is a notice on its way to the Handler. Until it is firm it is this rank's suspicion, which
// any notice replaces.
type verdict struct {
	notice
	firm    bool
	applied bool
	due     time.Time
}

type losses struct {
	verdicts  map[int]*verdict
	pending   []*verdict // not yet applied, in the order of discovery
	news      []notice   // all firm verdicts
	excluded  error      // why the others excluded this rank
	batching  bool
	repairing bool
}

// isGone reports whether rank's verdict has been applied.
func (j *Job) isGone(rank int) bool {
	v := j.verdicts[rank]
	return v != nil && v.applied
}

// shuns reports whether what rank says no longer counts.
func (j *Job) shuns(rank int) bool {
	v := j.verdicts[rank]
	return v != nil && (v.applied || v.firm && v.fate == lost)
}

// unusable returns why this rank can have no dealings with rank, or nil.
func (j *Job) unusable(rank int) error {
	switch {
	case j.leaving:
		return errClosed
	case j.excluded != nil:
		return j.excluded
	case j.isGone(rank):
		return j.seats[rank].lost(rank, j.verdicts[rank].cause())
	}
	return nil
}

// Broken says that the data link to rank has failed. Unless a better reason turns up in a moment, rank
// is gone with this cause. It never blocks.
func (j *Job) Broken(rank int, cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.watch(rank)
	accuse := func() { j.accuse(rank, cause.Error()) }
	if j.Rank() < rank {
		j.after(brokenGrace, accuse)
	} else { // in two steps, so that a pause of both processes does not use the difference up
		j.after(brokenGrace, func() { j.after(brokenGrace, accuse) })
	}
}

// Accuse is Broken for a fault that is surely the peer's. It does not wait, since all that the peer will
// see is the link closing, and it would give that as the reason.
func (j *Job) Accuse(rank int, cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.watch(rank)
	j.accuse(rank, cause.Error())
}

// accuse declares rank lost, unless more is known of it.
func (j *Job) accuse(rank int, text string) {
	if j.verdicts[rank] == nil {
		j.declare(notice{rank, lost, text})
	}
}

func (j *Job) linkEnded(p *peer, l *link, err error) {
	switch {
	case !j.active():
	case err == ErrLeft:
		j.declare(notice{rank: p.rank, fate: left})
	case errors.Is(err, wire.ErrMalformed):
		j.accuse(p.rank, fmt.Sprintf("sent rank %d a %v", j.Rank(), err))
	case !l.heard:
		// It may have been in Close, and had no time left for this link. A new attempt will tell.
		p.watched = len(p.links) > 0
		j.watch(p.rank)
	case j.verdicts[p.rank] == nil:
		j.open(p.rank).notice = notice{rank: p.rank, fate: exited}
		j.setDue(j.verdicts[p.rank], exitGrace)
	}
	j.settle()
}

// open returns rank's verdict, which it queues if it is new.
func (j *Job) open(rank int) *verdict {
	if j.verdicts == nil {
		j.verdicts = map[int]*verdict{}
	}
	if j.verdicts[rank] == nil {
		j.verdicts[rank] = new(verdict)
		j.pending = append(j.pending, j.verdicts[rank])
	}
	return j.verdicts[rank]
}

func (j *Job) setDue(v *verdict, d time.Duration) {
	v.due = time.Now().Add(d)
	j.after(d, j.settle)
}

// declare takes n as true, passes it on, and queues it for the Handler.
func (j *Job) declare(n notice) {
	if !j.active() {
		return
	}
	if n.rank == j.Rank() {
		j.withdraw(n)
		return
	}
	v := j.open(n.rank)
	if v.firm {
		return
	}
	v.notice, v.due = n, time.Time{}
	if p := j.peers[n.rank]; p != nil && !p.disconnected() && n.fate != lost {
		j.setDue(v, drainTime)
	}
	j.confirm(v)
	j.settle()
}

// confirm makes v firm, and spreads the news. The rank itself hears it too, if it can.
func (j *Job) confirm(v *verdict) {
	v.firm = true
	j.news = append(j.news, v.notice)
	if v.fate != left {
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

// settle applies the verdicts that are due, in order.
func (j *Job) settle() {
	for len(j.pending) > 0 && j.active() {
		v := j.pending[0]
		p := j.peers[v.rank]
		if drained := p == nil || p.disconnected(); time.Now().Before(v.due) && !(v.firm && drained) {
			return
		}
		if !v.firm {
			j.doubtExit(v)
			j.confirm(v)
		}
		j.pending = j.pending[1:]
		j.apply(v)
	}
}

// doubtExit keeps a rank that has been out of touch from taking a reset for an exit. The peer may have
// excluded it, and lost that news in a cut; if it counted as exited, both sides could have a quorum.
func (j *Job) doubtExit(v *verdict) {
	if !j.sameMachine(v.rank) && (j.stalledLately() || j.overdue(j.peers[v.rank].silence*2, v.rank)) {
		v.fate, v.text = lost, fmt.Sprintf("closed its connection while rank %d was out of touch", j.Rank())
	}
}

func (j *Job) apply(v *verdict) {
	v.applied = true
	rank, cause := v.rank, v.cause()
	if p := j.peers[rank]; p != nil {
		p.unsent = nil
		p.stopDialing(j.unusable(rank))
	}
	if cause != ErrLeft {
		j.cfg.Log.Info("tutti: a rank is gone", "rank", j.Rank(), "cause", j.seats[rank].lost(rank, cause))
	}
	j.deliver(func() { j.handler.Gone(rank, cause) })
	j.reconsider(rank)
	j.signal()
	if !j.repairing {
		j.repairing = true
		j.after(repairDelay, func() {
			j.repairing = false
			for _, rank := range j.neighbours() {
				j.watch(rank)
			}
		})
	}
}

// withdraw takes this rank out of the job, which has excluded it. It drops its suspicions, and its
// last word is the news about itself.
func (j *Job) withdraw(n notice) {
	for _, v := range j.pending {
		if v.firm {
			j.apply(v)
		}
	}
	j.pending = nil
	j.news = append(j.news, n)
	j.spread()
	cause := n.cause()
	if n.fate != lost {
		cause = errors.New("was cut off, and taken to have " + cause.Error())
	}
	j.excluded = fmt.Errorf("the other ranks have excluded this one: %w", j.seats[n.rank].lost(n.rank, cause))
	for _, p := range j.peers {
		p.stopDialing(j.excluded)
	}
	j.deliver(func() { j.handler.Gone(n.rank, cause) })
	j.signal()
}

func (j *Job) spread() { j.eachLink(func(_ *peer, l *link) { j.tell(l) }) }

// tell sends l the news that it has not had.
func (j *Job) tell(l *link) {
	for batch := range slices.Chunk(j.news[l.told:], newsPerFrame) {
		m := wire.Message{msgNews}.Int(len(batch))
		for _, n := range batch {
			m = m.Int(n.rank).Int(int(n.fate)).Text(n.text, maxText)
		}
		l.Send(m)
	}
	l.told = len(j.news)
}

func (j *Job) receiveNews(msg []byte) error {
	r := wire.NewReader(msg[1:])
	batch := make([]notice, r.Count(newsPerFrame))
	for i := range batch {
		batch[i] = notice{r.Int(j.Size() - 1), fate(r.Int(int(lost))), r.Text(maxText)}
	}
	if err := r.End(); err != nil {
		return err
	}
	for _, n := range batch {
		j.declare(n)
	}
	return nil
}
