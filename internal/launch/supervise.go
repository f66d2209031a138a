package launch

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"syscall"
	"time"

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
// One goroutine owns it. Output goes from each node's own goroutine straight to the console, so signals are
// handled even when nobody reads that.
type supervisor struct {
	*launcher
	nodes   []*node
	ranks   map[int]*rank // constant; the streams and tails have locks of their own
	servers map[int]*rank // likewise
	events  chan event
	taken   chan struct{}
	working int // nodes that are neither done nor lost

	failures []failure
	failedAt time.Time // of the first
	refused  bool      // a host could not start its ranks
	finished int       // ranks that have exited with status 0
	spoiled  bool      // under KeepGoing: a rank gave up when another had finished, so not all survivors did well

	stopped     time.Time      // when the ranks were asked to end
	interrupted syscall.Signal // what asked the launcher to end
	failedFirst bool           // the job was already being stopped by then
	killed      bool
	dismissed   bool // the servers have been let go
	timer       <-chan time.Time
	onTimer     func()
}

type rank struct {
	stdout, stderr *stream
	ended, frozen  bool
}

// event is a message from a node, or the error that ended its connection.
type event struct {
	node    *node
	message any
}

func (l *launcher) supervise(ctx context.Context, nodes []*node) outcome {
	s := &supervisor{launcher: l, nodes: nodes, working: len(nodes),
		ranks: map[int]*rank{}, servers: l.newServers(), events: make(chan event), taken: make(chan struct{}, 1)}
	for _, n := range nodes {
		for r := n.first; r < n.end(); r++ {
			s.ranks[r] = l.newRank(r)
		}
	}
	for _, n := range nodes {
		if stdin := l.stdinFor(n.place); n.holds(l.reader()) && stdin != agent.Inherited {
			if stdin == agent.Terminal {
				defer l.console.makeRaw()()
			}
			go l.input.forward(ctx, n.conn, s.taken)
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
	both := new(tail)
	return &rank{
		stdout: &stream{outlet: l.console.stdout, mark: mark, direct: direct, tail: both},
		stderr: &stream{outlet: l.console.stderr, mark: mark, direct: direct, tail: both},
	}
}

// listen prints a node's output and passes its other messages on, the last being Done or an error.
func (s *supervisor) listen(ctx context.Context, n *node) {
	for last := false; !last; {
		message, err := n.conn.Receive()
		switch m := message.(type) {
		case agent.Output:
			if r := cmp.Or(s.ranks[m.Rank], s.servers[m.Rank]); r != nil && m.Stderr {
				_, _ = r.stderr.Write(m.Data)
			} else if r != nil {
				_, _ = r.stdout.Write(m.Data)
			}
			continue
		case agent.Taken:
			s.taken <- struct{}{}
			continue
		case nil:
			message, last = n.explain(err), true
		case agent.Done:
			last = true
		}
		for r := n.first; last && r < n.end(); r++ {
			s.ranks[r].stdout.flush()
			s.ranks[r].stderr.flush()
		}
		select {
		case s.events <- event{n, message}:
		case <-ctx.Done():
			return
		}
	}
}

func (s *supervisor) handle(e event) {
	switch m := e.message.(type) {
	case agent.Exit:
		s.exited(e.node, m)
	case agent.ServerExit:
		s.serverExited(e.node, m)
	case agent.Stopped:
		s.ranks[m.Rank].frozen = !m.Resumed
	case agent.Done:
		s.working--
	case error:
		s.working--
		s.lost(e.node, m)
	}
	s.dismissServers()
	s.decide()
}

func (s *supervisor) exited(n *node, exit agent.Exit) {
	r := s.ranks[exit.Rank]
	r.ended = true
	if exit.Status == 0 {
		s.finished++
		return
	}
	// Once the ranks have been asked to end, a failure is the launcher's own doing. SIGKILL before its time is not.
	if s.stopped.IsZero() || s.interrupted != 0 || exit.Signal == "SIGKILL" && !s.killed {
		s.spoiled = s.spoiled || s.finished > 0 && exit.Signal == ""
		s.fail(rankFailure(exit, n.host.Name, r.stderr.tail))
	}
}

// lost deals with a host that could not start its ranks, or whose connection has ended.
func (s *supervisor) lost(n *node, err error) {
	n.abandon()
	running := false
	for r := n.first; r < n.end(); r++ {
		running = running || !s.ranks[r].ended
		s.ranks[r].ended = true
	}
	if refusal, ok := err.(agent.Failure); ok {
		s.refused = true
		s.failures = append(s.failures, failure{what: s.onHost(n, refusal).Error(), status: refusal.Status, struck: true})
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
				s.stopped = time.Now()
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
	switch {
	case s.interrupted != 0 && !s.failedFirst:
		return outcome{status: s.interruptedStatus()}
	case len(s.failures) == 0:
		return outcome{}
	case s.KeepGoing && s.finished > 0 && !s.spoiled && !s.refused:
		s.console.say("%d of %d ranks finished; %s", s.finished, len(s.ranks), firstCause(s.failures).what)
		return outcome{}
	}
	cause := firstCause(s.failures)
	s.console.say("%s", cause.report())
	return outcome{status: cause.status, restartable: !s.refused && s.interrupted == 0}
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
