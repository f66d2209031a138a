package launch

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/launch/agent"
)

const (
	// settleTime is how long after a failure the other ranks are left alone, so that failures at about the same
	// moment can be told from the effects of stopping the job.
	settleTime = 100 * time.Millisecond
	// causeTime takes its place when the failed rank blames another, which may still be on its way out.
	causeTime = 2 * time.Second
)

// supervisor follows the ranks of one attempt.
//
// One goroutine owns it, and never waits for the console. Each node has one that listens and one that prints, so
// exits and signals are handled even when nobody reads the output.
type supervisor struct {
	*launcher
	nodes     []*node
	ranks     map[int]*rank // constant; the streams and tails have locks of their own
	servers   map[int]*rank // likewise
	events    chan event
	inputAcks chan struct{}
	elastic   *replacer // nil unless the job is
	working   int       // nodes that are neither done nor lost

	failures []failure
	failedAt time.Time // of the first
	refused  bool      // a host could not start its ranks
	finished int       // ranks that have exited with status 0
	spoiled  bool      // under KeepGoing: a rank gave up when another had finished, so not all survivors did well

	stopped     time.Time      // when the ranks were asked to end
	interrupted syscall.Signal // what asked the launcher to end
	signalled   time.Time      // and when
	failedFirst bool           // the job was already being stopped by then
	killed      bool
	overdue     []int // ranks that were killed, or whose processes were, after they had been asked to end
	impatient   bool  // that was at a second signal
	frozenOut   bool  // only stopped ranks were left, and nobody asked them to end
	shutDown    bool  // the servers and the store have been let go
	timer       <-chan time.Time
	onTimer     func()
}

type rank struct {
	// The streams of its latest two processes: the last output of one may come after the start of the next.
	recent        [2]atomic.Pointer[streams]
	newStreams    func() *streams
	ended, frozen bool
}

// streams are those of one process.
type streams struct{ stdout, stderr *stream }

func newRank(c *console, mark string, direct bool) *rank {
	r := &rank{newStreams: func() *streams {
		both := new(tail)
		return &streams{
			stdout: &stream{outlet: c.stdout, mark: mark, direct: direct, tail: both},
			stderr: &stream{outlet: c.stderr, mark: mark, direct: direct, tail: both},
		}
	}}
	r.renew(0)
	r.renew(1)
	return r
}

// streams returns those of the process that the rank has after so many restarts.
func (r *rank) streams(restart int) *streams { return r.recent[restart%2].Load() }

func (r *rank) renew(restart int) { r.recent[restart%2].Store(r.newStreams()) }

// event is a message from a node, or the error that ended its connection.
type event struct {
	node    *node
	message any
}

func (l *launcher) supervise(ctx context.Context, nodes []*node, meeting []rendezvous) outcome {
	s := &supervisor{launcher: l, nodes: nodes, working: len(nodes),
		ranks: map[int]*rank{}, servers: l.newServers(), events: make(chan event), inputAcks: make(chan struct{}, 1)}
	for _, n := range nodes {
		for _, r := range n.ranks {
			s.ranks[r] = l.newRank(r)
		}
	}
	var ticks <-chan time.Time
	if l.Elastic != nil {
		s.elastic, ticks = newReplacer(ctx, s, meeting), time.Tick(pollTime)
	}
	for _, n := range nodes {
		if stdin := l.stdinFor(n.place); n.holds(l.reader()) && stdin != agent.Inherited {
			if stdin == agent.Terminal {
				defer l.console.makeRaw()()
			}
			go l.input.forward(ctx, n.conn, s.inputAcks)
		}
		go s.listen(ctx, n)
	}
	for broken := l.console.broken; s.working > 0; {
		select {
		case e := <-s.events:
			s.handle(e)
		case sig := <-l.signals:
			s.forward(sig.(syscall.Signal))
		case <-broken:
			broken = nil
			s.interrupt(syscall.SIGPIPE, syscall.SIGTERM)
		case <-ticks:
			s.elastic.decide()
		case <-s.timer:
			s.timer = nil
			s.onTimer()
		}
	}
	return s.conclude()
}

func (l *launcher) newRank(r int) *rank {
	mark, direct := "", l.size == 1 || l.Debug != nil && *l.Debug == r
	if !direct && !l.Unmarked {
		mark = fmt.Sprintf("[%*d] ", len(strconv.Itoa(l.size-1)), r)
	}
	return newRank(l.console, mark, direct)
}

// listen passes a node's messages on, the last being Done or an error.
func (s *supervisor) listen(ctx context.Context, n *node) {
	output := make(chan agent.Output, agent.OutputWindow)
	var printing sync.WaitGroup
	printing.Go(func() { s.print(n, output) })
	for last := false; !last; {
		message, err := n.conn.Receive()
		switch m := message.(type) {
		case agent.Output:
			output <- m
			continue
		case agent.InputAck:
			s.inputAcks <- struct{}{}
			continue
		case nil:
			message, last = n.explain(err), true
		case agent.Done:
			last = true
		}
		s.enqueue(ctx, event{n, message})
	}
	close(output)
	printing.Wait()
	s.enqueue(ctx, event{n, drained{}})
}

// drained is the event that follows a node's last output.
type drained struct{}

func (s *supervisor) enqueue(ctx context.Context, e event) {
	select {
	case s.events <- e:
	case <-ctx.Done():
	}
}

// print writes a node's output to the console, and lets the node send more.
func (s *supervisor) print(n *node, output <-chan agent.Output) {
	printed := 0
	for m := range output {
		if r := cmp.Or(s.ranks[m.Rank], s.servers[m.Rank]); r != nil {
			out := r.streams(m.Restart).stdout
			if m.Stderr {
				out = r.streams(m.Restart).stderr
			}
			if _, _ = out.Write(m.Data); len(m.Data) == 0 {
				out.flush()
			}
		}
		if printed++; printed == agent.OutputWindow/4 {
			n.conn.Send(agent.Printed{Count: printed})
			printed = 0
		}
	}
	for _, r := range n.ranks {
		for restart := range 2 {
			s.ranks[r].streams(restart).stdout.flush()
			s.ranks[r].streams(restart).stderr.flush()
		}
	}
}

func (s *supervisor) handle(e event) {
	if s.elastic == nil || !s.elastic.handle(e) {
		s.note(e)
	}
	if s.elastic != nil {
		s.elastic.decide()
	} else {
		s.shutDownAgents()
		s.decide()
	}
}

func (s *supervisor) note(e event) {
	switch m := e.message.(type) {
	case agent.Exit:
		s.exited(e.node, m)
	case agent.ServerExit:
		s.serverExited(e.node, m)
	case agent.StoreExit:
		s.storeExited(e.node, m)
	case agent.Stopped:
		s.ranks[m.Rank].frozen = !m.Resumed
	case agent.Done:
		s.overdue = append(s.overdue, m.Killed...)
	case error:
		s.lost(e.node, m)
	case drained:
		s.working--
	}
}

func (s *supervisor) exited(n *node, exit agent.Exit) {
	r := s.ranks[exit.Rank]
	r.ended = true
	if exit.Status == 0 {
		s.finished++
		return
	}
	// Once the ranks have been asked to end, a failure is the launcher's own doing. SIGKILL before its time is not.
	if s.stopped.IsZero() || s.interrupted != 0 && !s.failedFirst || exit.Signal == "SIGKILL" && !s.killed {
		s.spoiled = s.spoiled || s.finished > 0 && exit.Signal == ""
		s.fail(rankFailure(exit, n.host.Name, r.streams(exit.Restart).stderr.tail))
	}
}

// lost deals with a host that could not start its ranks, or whose connection has ended.
func (s *supervisor) lost(n *node, err error) {
	n.abandon()
	running := false
	for _, r := range n.ranks {
		running = running || !s.ranks[r].ended
		s.ranks[r].ended = true
	}
	if refusal, ok := err.(agent.Failure); ok {
		s.refused = true
		s.failures = append(s.failures, failure{what: s.onHost(n, refusal).Error(), status: refusal.Status, external: true})
		s.stop(syscall.SIGTERM)
	} else if running {
		s.fail(hostFailure(n.place, err))
	}
}

func (s *supervisor) fail(f failure) {
	if s.failures = append(s.failures, f); len(s.failures) == 1 {
		s.failedAt = time.Now()
	}
	if s.stopped.IsZero() && s.running() > 0 && (s.KeepGoing || s.debugging()) {
		s.console.say("%s; the others go on", f.what)
	}
}

// running counts the ranks that have not ended.
func (s *supervisor) running() (n int) {
	for _, r := range s.ranks {
		if !r.ended {
			n++
		}
	}
	return n
}

// debugging reports whether somebody may be at work in a debugger, which no other rank's failure must take away.
func (s *supervisor) debugging() bool {
	return s.Debug != nil && s.ranks[*s.Debug] != nil && !s.ranks[*s.Debug].ended
}

// decide stops the job if what has happened calls for that.
func (s *supervisor) decide() {
	if !s.stopped.IsZero() || s.debugging() {
		return
	}
	switch {
	case s.KeepGoing && s.onlyFrozenLeft():
		s.after(causeTime, func() {
			if s.onlyFrozenLeft() {
				s.console.say("killing the ranks that are still stopped, since all others have ended")
				s.stopped, s.frozenOut = time.Now(), true
				s.kill()
			}
		})
	case !s.KeepGoing && len(s.failures) > 0:
		wait := settleTime
		if firstCause(s.failures).secondary() {
			wait = causeTime
		}
		if wait -= time.Since(s.failedAt); wait > 0 {
			s.after(wait, s.decide)
		} else {
			s.stop(syscall.SIGTERM)
		}
	}
}

func (s *supervisor) onlyFrozenLeft() bool {
	frozen := 0
	for _, r := range s.ranks {
		if !r.ended && !r.frozen {
			return false
		} else if !r.ended {
			frozen++
		}
	}
	return 0 < frozen && frozen < len(s.ranks)
}

// after replaces what is to be done next with an action that follows a delay.
func (s *supervisor) after(delay time.Duration, action func()) {
	s.timer, s.onTimer = time.After(delay), action
}

// conclude reports how the attempt ended.
func (s *supervisor) conclude() outcome {
	if slices.Sort(s.overdue); len(s.overdue) > 0 && s.impatient {
		s.console.say("killed %s at the second signal", fault.NameRanks(slices.Compact(s.overdue)))
	} else if len(s.overdue) > 0 && !s.frozenOut {
		s.console.say("killed %s, still running %v after the signal to end; --grace gives ranks longer",
			fault.NameRanks(slices.Compact(s.overdue)), s.Grace)
	}
	switch {
	case s.interrupted != 0 && !s.failedFirst:
		return outcome{status: s.interruptedStatus(), hurried: true}
	case len(s.failures) == 0:
		return outcome{}
	case s.KeepGoing && s.finished > 0 && !s.spoiled && !s.refused:
		s.console.say("%d of %d ranks finished; %s", s.finished, len(s.ranks), firstCause(s.failures).what)
		return outcome{}
	}
	cause := firstCause(s.failures)
	s.console.say("%s", cause.report())
	return outcome{status: cause.status, restartable: !s.refused && s.interrupted == 0, hurried: s.interrupted != 0}
}

// interruptedStatus is what the ranks made of the signal that they were sent, as if they had got it directly.
func (s *supervisor) interruptedStatus() int {
	switch {
	case s.interrupted == syscall.SIGPIPE || s.killed:
		return 128 + int(s.interrupted)
	case len(s.failures) > 0:
		return firstCause(s.failures).status
	default:
		return 0
	}
}
