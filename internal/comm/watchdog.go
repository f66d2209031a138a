package comm

import (
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/progress"
)

// A task is what the requests of a group have in common.
type task interface {
	progress.Task
	fmt.Stringer
	communicator() *Comm

	// stop ends the task, and its group too unless that can be helped.
	stop(cause error)
}

// These count the ticks of the engine's watchdog.
const (
	askAfter  = 2   // before the first question to the awaited peers
	askEvery  = 5   // between questions
	warnAfter = 300 // before a wait is logged; then at each doubling
)

// maxAsked bounds the questions of one request at a time. Those peers have to answer before the request can end, and
// then it is the others' turn.
const maxAsked = 8

// inspect looks after what no caller is there for, at each tick.
func (in *instance) inspect() {
	in.worker.Inspect()
	in.exchanges.Trim()
	for _, g := range in.groups {
		for _, c := range g.contexts {
			c.findStrays()
		}
		if g.suspicion != nil && time.Since(g.suspected) > explainTime {
			g.announce(g.suspicion)
		}
		if g.agreeing { // a rank that has closed it, but stays in the job, would never come
			_, awaited := in.job.Agreeing(g.id)
			for _, rank := range awaited[:min(len(awaited), maxAsked)] {
				g.contexts[0].ask(rank)
			}
		}
	}
}

// findStrays looks for messages of calls that this rank has made differently. That finds a mismatch where no rank waits.
func (c *Comm) findStrays() {
	for _, k := range c.peers {
		for env := range k.Unexpected {
			number, sig := env.Tag&^collectiveTag, signatureFrom(env.Signature)
			if env.Tag&collectiveTag != 0 && number <= c.history.calls &&
				(number < c.history.calls || !c.inCall || sig.common() != c.history.latest().sig) {
				k.stray(number, sig)
			}
		}
	}
}

// onTick compares calls with the peers that keep a request waiting, and names them in the log.
func (g *group) onTick(r *progress.Request) {
	ask, warn := g.due(r.Ticks())
	if !ask && !warn {
		return
	}
	t, ranks := r.Task().(task), r.Awaited()
	for i := 0; ask && i < min(len(ranks), maxAsked); i++ {
		t.communicator().askOnce(g.members[ranks[i]])
	}
	if warn && len(ranks) > 0 {
		g.warnOfWait(r.Ticks(), t.String(), ranks)
	}
}

// due returns what a wait of so many ticks calls for.
func (g *group) due(ticks int) (ask, warn bool) {
	n := ticks / warnAfter
	return ticks%askEvery == askAfter, ticks%warnAfter == 0 && n&(n-1) == 0 && !g.quiet
}

func (g *group) warnOfWait(ticks int, call string, ranks []int) {
	m := g.instance.job.Member(g.members[ranks[0]])
	g.instance.log.Warn(fmt.Sprintf("tutti: rank %d has waited %v in %v for %s (rank %d is pid %d on host %s)",
		g.rank, time.Duration(ticks)*progress.Tick, call, fault.NameRanks(ranks), ranks[0], m.Pid, m.Host))
}

// askOnce is ask, but at most once a tick, however many requests wait for the rank.
func (c *Comm) askOnce(jobRank int) {
	if k, now := c.peerOf(jobRank), c.engine.Ticks(); k.askedAt != now {
		k.askedAt = now
		c.ask(jobRank)
	}
}
