package comm

import (
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A group is a set of ranks that fail and close together.
//
// Its id is known, and reserved, on every rank before any rank can send on it. So a frame or a control message with an
// unknown id always belongs to a group that has been closed, and none need be remembered.
type group struct {
	instance *instance
	id       uint64
	contexts []*Comm // the user's communicator, then those of NextContext
	scope    *progress.Scope
	tail     *progress.Request // the latest of those that run in order
	quiet    bool              // long waits are normal
	world    bool              // it is the one from Join, or has followed that

	// These are set by open, and then never change.
	members              []int // ranks in the job; nil while the id is only reserved
	rank                 int
	localRank, localSize int
	layout               *plan.Layout
	opened               time.Time

	cause     atomic.Pointer[error]
	failed    chan struct{}
	watched   atomic.Bool // somebody has asked for failed
	reported  bool        // a call has returned the cause
	closing   bool
	grown     bool          // the next epoch has taken its place
	agreeing  bool          // on its survivors
	decision  *job.Decision // who they are
	suspicion error         // the cause to fail with if no better one comes
	suspected time.Time

	acknowledged atomic.Bool // the program has been told of the cause

	notes      notes
	finish     finish
	gpuBlocks  atomic.Int32
	attachment struct {
		sync.Mutex
		io.Closer
	}
}

// A group's id has its low bits clear. A context id adds the number of the communicator in the group.
const (
	contextMask = 15
	worldID     = contextMask + 1
)

func (in *instance) reserve(id uint64) *group {
	g := in.groups[id]
	if g == nil {
		g = &group{instance: in, id: id, failed: make(chan struct{})}
		g.scope = in.engine.NewScope(g.onTick)
		g.context(0)
		in.groups[id] = g
	}
	return g
}

func (g *group) context(n int) *Comm {
	for in := g.instance; len(g.contexts) <= n; {
		id := g.id + uint64(len(g.contexts))
		g.contexts = append(g.contexts, &Comm{instance: in, engine: in.engine, group: g, id: id, peers: map[int]*peer{}})
	}
	return g.contexts[n]
}

// find returns the communicator with a context id, or nil if it has been closed.
func (in *instance) find(id uint64) *Comm {
	if g := in.groups[id&^contextMask]; g != nil {
		return g.context(int(id & contextMask))
	}
	return nil
}

// open gives a reserved group its members.
func (g *group) open(members []int) {
	in := g.instance
	me := in.job.Member(in.job.Rank())
	nodes, machine := make([]int, len(members)), p2p.Profile(me)
	for rank, id := range members {
		m := in.job.Member(id)
		if nodes[rank] = m.Node; id == in.job.Rank() {
			g.rank, g.localRank = rank, g.localSize
		}
		if m.Node == me.Node || m.Host == me.Host && p2p.Profile(m).SameKernel(machine) {
			g.localSize++
		}
	}
	network := plan.TCP
	if in.worker.RDMA(members) {
		network = plan.RDMA
	}
	g.members, g.layout, g.opened = members, plan.NewLayout(nodes, network), time.Now()
	in.open++
	for _, id := range members {
		if cause, ok := in.gone[id]; ok {
			g.lose(id, cause)
		}
	}
}

// rankOf returns the group's rank for a rank of the job, or -1.
func (g *group) rankOf(jobRank int) int { return slices.Index(g.members, jobRank) }

// peers yields those of all its communicators.
func (g *group) peers(yield func(*peer) bool) {
	for _, c := range g.contexts {
		for _, k := range c.peers {
			if !yield(k) {
				return
			}
		}
	}
}

// purge drops all that g has under way, and what has arrived for it.
func (g *group) purge() {
	for k := range g.peers {
		k.Purge()
	}
}

// drop forgets a group that has no request left.
func (g *group) drop() {
	if in := g.instance; in.groups[g.id] == g {
		if delete(in.groups, g.id); g.members != nil {
			in.open--
		}
		g.purge()
		g.scope.Close()
	}
}

// forget drops g. With the last open group, the rank leaves the job. It releases the lock.
func (g *group) forget() error {
	in := g.instance
	g.drop()
	last := in.open == 0 && in.worker.Life().Err() == nil
	if last {
		in.worker.Stop()
	}
	if in.engine.Unlock(); last {
		return in.leave()
	}
	return nil
}
