package engine

import (
	"fmt"
	"runtime"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/machine"
)

// The watcher's clock. Requests count its ticks, so that no call has to read the time.
const (
	tick = 100 * time.Millisecond

	askAfter  = 2   // ticks, before the first question to the awaited peers
	askEvery  = 5   // ticks between questions
	warnAfter = 300 // ticks, before a wait is logged; then at each doubling

	// maxAsked bounds the questions of one request at a time. Those peers have to answer before the
	// request can end, and then it is the others' turn.
	maxAsked = 8
)

func (e *Engine) watch() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-e.life.Done():
			return
		case <-ticker.C:
			overbooked := machine.HighStealTime()
			e.lock()
			e.overbooked = overbooked
			e.inspect()
			e.unlock()
		}
		if e.recorder != nil {
			if err := e.recorder.Flush(); err != nil {
				e.log.Warn("tutti: " + err.Error())
			}
		}
	}
}

func (e *Engine) inspect() {
	e.threads.Store(int32(runtime.GOMAXPROCS(0)))
	for _, p := range e.known {
		p.drain()
		p.relieve()
		p.considerStriping()
		e.findStrays(p)
	}
	if e.exits > 0 { // a driver that is kept busy does not look
		e.progress(false)
		e.failForExits()
	}
	for _, g := range e.groups {
		if g.suspicion != nil && time.Since(g.suspected) > explainTime {
			g.announce(g.suspicion)
		}
		if g.shrinking { // a rank that has closed it, but stays in the job, would never come
			_, awaited := e.job.Agreeing(g.id)
			for _, rank := range awaited[:min(len(awaited), maxAsked)] {
				g.lanes[0].ask(rank)
			}
		}
	}
	for _, r := range e.requests {
		r.ticks++
		r.remind()
		if r.ticks%askEvery == askAfter {
			r.askAwaited()
		}
		if n := r.ticks / warnAfter; r.ticks%warnAfter == 0 && n&(n-1) == 0 && !r.comm.group.quiet {
			r.warn()
		}
	}
}

// drain takes all that has arrived from the link, within the bounds of credit.
func (p *peer) drain() {
	for rounds := 2 * p.window * creditUnit / turn; rounds > 0 && p.link != nil; rounds-- {
		flushed := p.flush()
		if !p.pump(true) && !flushed {
			return
		}
	}
}

// findStrays looks for messages of calls that this rank has made differently. That finds a mismatch
// where no rank waits.
func (e *Engine) findStrays(p *peer) {
	for in := p.early.first; in != nil; in = in.next {
		h := &in.head
		c := e.find(h.comm)
		if c == nil || h.sig.kind == callMessage || h.key > c.history.calls {
			continue
		}
		if latest := c.history.latest(); h.key < c.history.calls || !c.inCall || h.sig.common() != latest.sig {
			c.stray(p, h)
		}
	}
}

func (r *request) askAwaited() {
	ranks := r.awaited()
	for _, rank := range ranks[:min(len(ranks), maxAsked)] {
		r.comm.ask(r.comm.group.members[rank])
	}
}

func (r *request) warn() {
	ranks := r.awaited()
	if len(ranks) == 0 {
		return
	}
	m := r.comm.Member(ranks[0])
	r.comm.engine.log.Warn(fmt.Sprintf("tutti: rank %d has waited %v in %s for %s (rank %d is pid %d on host %s)",
		r.comm.Rank(), time.Duration(r.ticks)*tick, r.describe(), fault.NameRanks(ranks), ranks[0], m.Pid, m.Host))
}

func (r *request) describe() string {
	if s, ok := r.task.(fmt.Stringer); ok {
		return s.String()
	}
	sig := r.comm.history.latest().sig
	return strings.TrimSuffix(fmt.Sprintf("%s #%d %s", sig.name(), r.comm.history.calls, strings.TrimPrefix(sig.String(), sig.name())), " ()")
}
