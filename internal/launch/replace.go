package launch

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/launch/agent"
)

const (
	// A rank is started again at once, then after firstBackOff and twice as long each time, up to maxRetries times.
	firstBackOff = 500 * time.Millisecond
	maxRetries   = 5
	// provenTime is how long a rank must have been a member for its next error to count as its first.
	provenTime = 10 * time.Second
	// relatedTime is how close together the ends of members are taken for one event.
	relatedTime = 5 * time.Second
	// confirmTime is for how long reports must have shown no member until that is believed. A newcomer takes a moment to
	// show that it was admitted.
	confirmTime = 500 * time.Millisecond
)

// A replacer is the part of a supervisor that keeps an elastic job going. It makes all decisions about such a job: which
// process to start or kill, and when the job is over. The supervisor's goroutine owns it.
//
// Invariants:
//   - Once a member has been seen, each new process gets TUTTI_JOIN, so that none begins the job anew.
//   - Only a report that was asked for after an event can show what came of it.
//   - The replacer counts as one working node until it has ended, so the supervisor outlasts the loss of all hosts.
type replacer struct {
	*supervisor
	membership
	ctx   context.Context // ends when no host is to be tried again
	leave context.CancelFunc
	hosts []*host
	slots []*slot // by host

	finishedAt time.Time // when a rank last exited with 0, unless the job has grown since
	latest     *failure  // unless all ranks are members again
	aborted    bool      // something has failed that the first Join cannot do without

	// Since when: too few members have lived, none has, and this launcher has had no way to see any.
	short, noMembers, noView stopwatch
}

// A slot is a place for one process at a time. It keeps the number of its first rank, whatever ranks its processes have.
type slot struct {
	*rank
	process
	host          *host
	number, local int
	restarts      int
	failures      int       // in a row
	joins         [2]int    // the job's, at the start of its last two processes
	due           time.Time // when it is to be started again; zero for never
	loss          *loss     // of its last member, until it has the next
}

// process is what is known of a slot's latest.
type process struct {
	agent.MemberState
	started, seen    time.Time // seen is when its latest report was asked for
	admitted         time.Time // when it was first seen as a member
	silent, excluded stopwatch
	killed           bool
	why              string // for which it was killed; empty if it is merely not needed
}

// A loss is the failure of a member.
type loss struct {
	failure
	at    time.Time
	fatal bool // it exited with an error when the job was at its end, so what it had yet to do is not done
}

// A stopwatch is the moment since which something has been so, or zero.
type stopwatch struct{ time.Time }

// past notes whether it is still so, and reports whether it has been for the limit. A limit of 0 is never reached.
func (w *stopwatch) past(still bool, limit time.Duration) bool {
	if !still {
		w.Time = time.Time{}
	} else if w.IsZero() {
		w.Time = time.Now()
	}
	return still && limit > 0 && time.Since(w.Time) >= limit
}

func newReplacer(ctx context.Context, s *supervisor, meeting []rendezvous) *replacer {
	e := &replacer{supervisor: s, membership: membership{ended: map[identity]bool{}}}
	e.ctx, e.leave = context.WithCancel(ctx)
	for i, n := range s.nodes {
		h := &host{node: n, meeting: meeting[i], listen: func(n *node) { s.listen(ctx, n) }}
		for local, number := range n.ranks {
			h.slots = append(h.slots, &slot{rank: s.ranks[number], host: h, number: number, local: local, process: process{started: time.Now()}})
		}
		e.hosts, e.slots = append(e.hosts, h), append(e.slots, h.slots...)
	}
	s.working++
	return e
}

// handle takes the events that are the replacer's, and reports whether this is one.
func (e *replacer) handle(ev event) bool {
	switch h := e.hosts[ev.node.index-e.hosts[0].index]; m := ev.message.(type) {
	case agent.Report:
		e.note(h, m)
	case agent.Exit:
		s := h.slots[slices.Index(h.ranks, m.Rank)]
		s.Pid = cmp.Or(s.Pid, m.Pid)
		if e.noteExit(s, m.Status == 0); !e.stopped.IsZero() {
			return s.killed // the rest is as in any job
		}
		e.exited(s, m)
	case agent.Done:
		e.overdue = append(e.overdue, m.Killed...)
		e.lose(h, errAgentEnded)
	case error:
		if !e.stopped.IsZero() {
			e.lost(h.node, m)
		}
		e.lose(h, m)
	case returned:
		e.reattach(h, ev.node)
	default:
		return false
	}
	return true
}

// exited deals with the end of a process.
func (e *replacer) exited(s *slot, exit agent.Exit) {
	if exit.Status == 0 {
		e.finishedAt = time.Now()
		return
	} else if s.killed && s.why == "" {
		s.due = time.Now() // should the job turn out to go on
		return
	}
	f := rankFailure(exit, s.host.host.Name, s.streams(s.restarts).stderr.tail)
	// What ends a rank from outside is no fault of the program's. A shell passes such a signal on as a status.
	outside := exit.Status == 128+int(syscall.SIGKILL) || exit.Status == 128+int(syscall.SIGTERM) || s.killed
	if f.external = f.external || outside; s.killed {
		f.what = fmt.Sprintf("rank %d (host %s, pid %d) %s, and was killed", s.number, s.host.host.Name, exit.Pid, s.why)
	}
	if e.members() == 0 && s.admitted.IsZero() && !outside && e.timeout() > 0 && time.Since(s.started) >= e.timeout() && s.State == agent.Joining {
		e.unreachable = true // it has looked for the members in vain
	}
	e.record(s, f, outside)
	e.aborted = e.aborted || !e.formed && (!outside || s.due.IsZero())

	switch wait := time.Until(s.due).Round(firstBackOff); {
	case !e.formed && (e.aborted || !e.joins()): // it is named once it is clear what follows
	case e.formed && !e.open() && e.running() == 0: // the job's last line names the cause
	case e.formed && !e.open():
		e.console.say("%s", f.what)
	case s.due.IsZero():
		e.console.say("%s; it has failed %d times in a row, and is not started again", f.what, s.failures)
	case wait > 0:
		e.console.say("%s; starting it again in %v", f.what, wait)
	default:
		e.console.say("%s; starting it again", f.what)
	}
}

// record notes the failure of a slot's process, and when to start the next.
func (e *replacer) record(s *slot, f failure, outside bool) {
	now, member := time.Now(), !s.admitted.IsZero()
	if e.latest = &f; member || !e.formed {
		ending := !e.finishedAt.IsZero() || e.formed && !e.open()
		s.loss = &loss{failure: f, at: now, fatal: ending && !outside}
	}
	// A process can be admitted and killed between two reports. Then only the job's count shows that it was, and
	// only by the time of the next one's end.
	if member && now.Sub(s.admitted) >= provenTime || outside && (member || e.view != nil && e.view.Joins > s.joins[0]) {
		s.failures = 0
	}
	switch s.failures++; {
	case s.failures == 1:
		s.due = now
	case s.failures <= maxRetries:
		s.due = now.Add(firstBackOff << (s.failures - 2))
	}
}

// decide does what the state of the job calls for. It runs after each event, and every pollTime.
func (e *replacer) decide() {
	if e.shutDown {
		return
	}
	if e.stopped.IsZero() {
		e.evict()
		e.judge()
	}
	switch {
	case !e.stopped.IsZero():
		e.leave()
		e.killNewcomers()
	case !e.shutDown:
		e.poll()
		e.startDue()
		return
	}
	if e.running() == 0 && !e.shutDown {
		e.end()
	}
}

// judge ends the job if it cannot go on, or has no need to.
func (e *replacer) judge() {
	open, members := e.open(), e.members()
	waits := slices.ContainsFunc(e.slots, func(s *slot) bool { return !s.rank.ended || !s.due.IsZero() && !s.host.down })
	if e.noView.past(members == 0 && !waits, e.timeout()) {
		e.unreachable = true
	}
	e.noMembers.past(!open && (e.formed || e.latest != nil), 0)
	count, patience := e.count(), e.timeout()
	if !e.founds() || e.shared {
		patience = job.JoinTime // another launcher's replacement cannot be seen until it is admitted
	}
	switch {
	case e.short.past(members > 0 && count < e.Elastic.Min && e.finishedAt.IsZero(), patience) && !slices.ContainsFunc(e.slots, (*slot).starting):
		e.giveUp(fmt.Sprintf("for %v the job has had only %d of the %d ranks that --elastic needs", patience, count, e.Elastic.Min), e.lastFailure())
	case e.running() == 0 && !e.mayRestart():
		e.conclude()
	case !e.confirmed():
	case e.formed:
		e.killNewcomers()
	case e.aborted || !e.finishedAt.IsZero() && slices.ContainsFunc(e.slots, (*slot).waiting):
		e.giveUp("", e.causes())
	}
}

// confirmed reports whether all processes that run have been seen for confirmTime without a member among them.
func (e *replacer) confirmed() bool {
	return !e.noMembers.IsZero() && !slices.ContainsFunc(e.slots, func(s *slot) bool {
		return !s.rank.ended && s.seen.Sub(e.noMembers.Time) < confirmTime
	})
}

// mayRestart reports whether a process that is started now or later could find a job to enter.
func (e *replacer) mayRestart() bool {
	if !slices.ContainsFunc(e.slots, func(s *slot) bool { return !s.due.IsZero() }) {
		return false
	}
	// Before the job has formed, a rank can take its old place only while others still wait for it.
	return e.open() || !e.formed && !e.aborted && e.finishedAt.IsZero() && (e.joins() || e.running() > 0 && e.confirmed())
}

func (e *replacer) startDue() {
	if !e.mayRestart() {
		return
	}
	for _, s := range e.slots {
		if !s.due.IsZero() && !s.host.down && time.Until(s.due) <= 0 {
			e.start(s)
		}
	}
}

func (e *replacer) start(s *slot) {
	s.restarts++
	s.process, s.due, s.rank.ended = process{started: time.Now()}, time.Time{}, false
	if e.view != nil {
		s.joins = [2]int{s.joins[1], e.view.Joins}
	}
	s.renew(s.restarts)
	env := append(e.rankVariables(s.host.node, s.local, s.host.meeting, false), "TUTTI_RESTART="+strconv.Itoa(e.restart+s.restarts))
	if e.formed {
		env = append(env, "TUTTI_JOIN="+e.contacts(s.host))
	} else if !e.joins() {
		e.console.say("%s; starting it again, as no elastic job has formed yet", s.loss.what)
	}
	s.host.conn.Send(agent.Spawn{Rank: agent.Rank{Rank: s.number, Restart: s.restarts, Env: env}, Local: s.local})
}

// evict kills the processes that the job has gone on without, and that do not end by themselves.
func (e *replacer) evict() {
	// A job whose ranks are all stopped may be continued.
	suspended := !slices.ContainsFunc(e.slots, func(s *slot) bool { return !s.stuck() && (!s.rank.ended || s.loss != nil || !e.finishedAt.IsZero()) })
	for _, s := range e.slots {
		if s.rank.ended || s.killed {
			continue
		}
		why, overtaken := e.exclusion(s)
		patience := e.Grace // to say what has happened, or to save
		if s.State == agent.Member {
			patience = e.timeout() // for the sides of a partition to become clear
		}
		if s.excluded.past(why != "", patience) || why != "" && (s.stuck() || overtaken && s.State == agent.Member) {
			e.killProcess(s, why)
		} else if s.silent.past(s.stuck() && !suspended, 2*e.timeout()) {
			e.killProcess(s, fmt.Sprintf("gave no sign of life for %v", 2*e.timeout()))
		}
	}
}

// killNewcomers kills the processes that have not been admitted, and so have nothing to save.
func (e *replacer) killNewcomers() {
	for _, s := range e.slots {
		if e.formed && !s.rank.ended && !s.killed && s.admitted.IsZero() {
			e.killProcess(s, "")
		}
	}
}

func (e *replacer) killProcess(s *slot, why string) {
	s.killed, s.why = true, why
	s.host.conn.Send(agent.Kill{Rank: s.number, Restart: s.restarts})
}

// conclude decides how a job has ended of which no process runs, and none is to be started.
func (e *replacer) conclude() {
	fatal := func(s *slot) bool {
		return s.loss != nil && (s.loss.fatal || s.why == "" && s.loss.at.Sub(e.finishedAt) > relatedTime)
	}
	switch i := slices.IndexFunc(e.slots, fatal); {
	case !e.formed && (e.aborted || e.finishedAt.IsZero()):
		e.giveUp("", e.causes())
	case !e.finishedAt.IsZero() && i >= 0:
		e.giveUp("", []failure{e.slots[i].loss.failure})
	case !e.finishedAt.IsZero():
		e.end()
	case e.open():
		e.giveUp("the job goes on, but without the ranks of this tutti run", e.lastFailure())
	default:
		e.giveUp("no member of the job is left", e.causes())
	}
}

// causes returns the losses of members that came last, in their order.
func (e *replacer) causes() (causes []failure) {
	var losses []*loss
	for _, s := range e.slots {
		if s.loss != nil {
			losses = append(losses, s.loss)
		}
	}
	slices.SortFunc(losses, func(a, b *loss) int { return a.at.Compare(b.at) })
	for _, l := range losses {
		if losses[len(losses)-1].at.Sub(l.at) <= relatedTime {
			causes = append(causes, l.failure)
		}
	}
	if causes == nil {
		return e.lastFailure()
	}
	return causes
}

func (e *replacer) lastFailure() []failure {
	if e.latest == nil {
		return []failure{{what: "the lost ranks were not this tutti run's", status: 1, external: true}}
	}
	return []failure{*e.latest}
}

// giveUp stops the job. The supervisor reports the first of the causes, after the summary.
func (e *replacer) giveUp(summary string, causes []failure) {
	for _, f := range causes {
		if summary != "" {
			f.what = summary + "; " + f.what
		}
		e.failures = append(e.failures, f)
	}
	e.stop(syscall.SIGTERM)
}

// end lets the agents go.
func (e *replacer) end() {
	e.leave()
	e.shutDownAgents()
	e.working--
}

// resume begins all waits anew, since nothing could happen while the job was suspended.
func (e *replacer) resume() {
	e.short, e.noView = stopwatch{}, stopwatch{}
	for _, s := range e.slots {
		s.silent, s.excluded = stopwatch{}, stopwatch{}
	}
}

func (e *replacer) timeout() time.Duration { return e.setup.Timeout }

// stuck reports whether a slot's process is stopped, or gives no answer.
func (s *slot) stuck() bool { return !s.rank.ended && (s.frozen || s.State == agent.Silent) }

// starting reports whether a slot's process may yet be admitted. A program can take long to load its model.
func (s *slot) starting() bool {
	return !s.rank.ended && !s.killed && s.admitted.IsZero() && time.Since(s.started) < job.JoinTime
}

// waiting reports whether a slot's process waits in Join.
func (s *slot) waiting() bool { return !s.rank.ended && s.State == agent.Joining }
