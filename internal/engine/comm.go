package engine

import (
	"cmp"
	"context"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/plan"
)

// A group is a set of ranks that fail and close together.
//
// Its id is known, and reserved, on every rank before any rank can send on it. So a frame or a notice
// with an unknown id always belongs to a group that has been closed, and none need be remembered.
type group struct {
	engine *Engine
	id     uint64
	lanes  []*Comm // the user's communicator, then its twins
	quiet  bool    // long waits are normal

	// These are set by open, and then never change.
	members              []int // ranks in the job; nil while the id is only reserved
	rank                 int
	localRank, localSize int
	layout               *plan.Layout
	oneHost              bool
	opened               time.Time

	cause     atomic.Pointer[error]
	failed    chan struct{}
	watched   atomic.Bool // somebody has asked for failed
	reported  bool        // a call has returned the cause
	express   bool        // that path is open
	closing   bool
	shrinking bool
	suspicion error // the cause to fail with if no better one comes
	suspected time.Time
	exposed   []exposure

	bulletin   bulletin
	queue      queue
	attachment struct {
		sync.Mutex
		io.Closer
	}
}

// A group's id has its low bits clear. A frame adds the number of the lane.
const (
	laneMask = 15
	worldID  = laneMask + 1
)

// A Comm is one sequence of collective calls, and one space of tags, among the ranks of a group.
//
// tutti.Comm is defined as a Comm, so it must have no exported or embedded field.
type Comm struct {
	engine *Engine
	group  *group
	id     uint64

	history  history
	inCall   bool
	began    time.Time        // the call, if it is recorded
	bytes    int              // of its longer buffer
	rounds   uint64           // plans that have been run; a long call is several
	contacts map[int]*contact // by rank in the job
	byRank   []*contact       // the same, by rank in the group, as far as calls have used them
	byes     int              // contacts that are closing
	markers  markers

	// What the one collective that can run at a time needs.
	plans     planCache
	shapes    *[shapeSlots]shape
	algorithm plan.Algorithm
	scratch   []byte
	packed    []byte
	request   request
	execution execution
	fusion    fusion
}

// A contact is what a communicator knows of one of its peers.
type contact struct {
	peer       *peer
	used       bool // a message went one way or the other
	collective bool // this rank sent it part of a collective
	invitation invitation
	shared     uint64 // the latest round of which it has done its share

	bye    bool   // it has said that it is closing
	calls  uint64 // after this many calls
	latest record
	owed   bool // its bye is not answered yet
	left   bool // it has closed
	acked  bool // it has answered this rank's bye
}

func (e *Engine) reserve(id uint64) *group {
	g := e.groups[id]
	if g == nil {
		g = &group{engine: e, id: id, failed: make(chan struct{})}
		g.express = e.copying == (copying{}) && e.job.Config().Trace+e.job.Config().Metrics == ""
		g.lane(0)
		e.groups[id] = g
	}
	return g
}

func (g *group) lane(n int) *Comm {
	for len(g.lanes) <= n {
		g.lanes = append(g.lanes, &Comm{engine: g.engine, group: g, id: g.id + uint64(len(g.lanes)), contacts: map[int]*contact{}})
	}
	return g.lanes[n]
}

// find returns the communicator that a frame names, or nil if it has been closed.
func (e *Engine) find(id uint64) *Comm {
	if g := e.groups[id&^laneMask]; g != nil {
		return g.lane(int(id & laneMask))
	}
	return nil
}

// open gives a reserved group its members.
func (g *group) open(members []int) {
	e := g.engine
	me := e.job.Member(e.job.Rank())
	nodes := make([]int, len(members))
	g.oneHost = true
	for rank, id := range members {
		m := e.job.Member(id)
		nodes[rank] = m.Node
		g.oneHost = g.oneHost && m.Node == me.Node
		if id == e.job.Rank() {
			g.rank, g.localRank = rank, g.localSize
		}
		if m.Node == me.Node || m.Host == me.Host && decodeCard(m.Metadata).SameKernel(decodeCard(me.Metadata).Profile) {
			g.localSize++
		}
	}
	g.members, g.layout, g.opened = members, plan.NewLayout(nodes, e.network.kind(members)), time.Now()
	for _, id := range members {
		if cause, ok := e.gone[id]; ok {
			g.lose(id, cause)
		}
	}
}

// rankOf returns the group's rank for a rank of the job, or -1.
func (g *group) rankOf(jobRank int) int { return slices.Index(g.members, jobRank) }

func (c *Comm) contactOf(p *peer) *contact {
	k := c.contacts[p.rank]
	if k == nil {
		k = &contact{peer: p}
		c.contacts[p.rank] = k
	}
	return k
}

// contact returns the contact for a rank, and starts to connect to it if nobody has.
func (c *Comm) contact(rank int) *contact {
	if rank < len(c.byRank) && c.byRank[rank] != nil {
		return c.byRank[rank]
	}
	if c.byRank == nil {
		c.byRank = make([]*contact, len(c.group.members))
	}
	k := c.contactOf(c.engine.peer(c.group.members[rank]))
	k.used = true
	k.peer.connect()
	c.byRank[rank] = k
	return k
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.group.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return len(c.group.members) }

// LocalRank returns this rank's number among those on its machine.
func (c *Comm) LocalRank() int { return c.group.localRank }

// LocalSize returns the number of ranks on this rank's machine.
func (c *Comm) LocalSize() int { return c.group.localSize }

// Member describes a rank.
func (c *Comm) Member(rank int) job.Member { return c.engine.job.Member(c.group.members[rank]) }

// Config returns the job's settings.
func (c *Comm) Config() job.Config { return c.engine.job.Config() }

// Calls returns how many collective calls have begun.
func (c *Comm) Calls() uint64 {
	c.engine.lock()
	defer c.engine.unlock()
	return c.history.calls
}

// LastAlgorithm returns the algorithm of the latest collective on host memory.
func (c *Comm) LastAlgorithm() plan.Algorithm {
	c.engine.lock()
	defer c.engine.unlock()
	return c.algorithm
}

// Transport names the transports of the links that this rank has opened, such as "shm+tcp", or "none".
func (c *Comm) Transport() string {
	c.engine.lock()
	defer c.engine.unlock()
	var names []string
	for _, p := range c.engine.known {
		if p.transport != "" && !slices.Contains(names, p.transport) {
			names = append(names, p.transport)
		}
	}
	if names == nil {
		return "none"
	}
	slices.Sort(names)
	return strings.Join(names, "+")
}

// TransportTo names the transport of the link to a rank, or is empty if none has been opened.
func (c *Comm) TransportTo(rank int) string {
	c.engine.lock()
	defer c.engine.unlock()
	if p := c.engine.peers[c.group.members[rank]]; p != nil {
		return p.transport
	}
	return ""
}

// Twin returns a communicator with c's ranks and c's fate, but calls and tags of its own. It is the same
// one each time, costs no communication, and closes with c. A twin has a twin of its own, fifteen deep.
func (c *Comm) Twin() *Comm {
	c.engine.lock()
	defer c.engine.unlock()
	n := int(c.id&laneMask) + 1
	if n > laneMask {
		panic("engine: too many twins")
	}
	return c.group.lane(n)
}

// Quiet keeps the long waits of c and its twins out of the log.
func (c *Comm) Quiet() {
	c.engine.lock()
	defer c.engine.unlock()
	c.group.quiet = true
}

// Attachment returns the one object that is attached to c, which create makes on first use. Close
// closes it first, while c and its twins still work.
func (c *Comm) Attachment(create func() (io.Closer, error)) (io.Closer, error) {
	a := &c.group.attachment
	a.Lock()
	defer a.Unlock()
	if a.Closer == nil {
		made, err := create()
		if err != nil {
			return nil, err
		}
		a.Closer = made
	}
	return a.Closer, nil
}

// usable returns why no call can begin, or nil.
func (c *Comm) usable() error {
	g := c.group
	if g.closing {
		return ErrClosed
	}
	if cause := g.err(); cause != nil {
		g.reported = true
		return cause
	}
	return nil
}

// begin starts a collective call. If it returns nil, end must follow.
func (c *Comm) begin(ctx context.Context, sig signature) error {
	return c.beginHashed(ctx, &sig, sig.hash())
}

func (c *Comm) beginHashed(ctx context.Context, sig *signature, hash uint64) error {
	if g := c.group; g.closing || g.err() != nil || c.inCall {
		return callError(sig.name(), 0, cmp.Or(c.usable(), errConcurrent))
	}
	c.inCall = true
	c.history.add(sig, hash)
	if c.engine.recorder != nil {
		c.began, c.bytes = time.Now(), 0
	}
	if c.byes > 0 {
		c.answerByes()
	}
	if ctx.Err() != nil {
		c.group.abort(cancellation(ctx, nil))
	}
	return nil
}

// end finishes a collective call, and says in its error which call it was.
func (c *Comm) end(err error) error {
	if c.inCall = false; c.byes > 0 {
		c.answerByes()
	}
	if c.engine.recorder != nil {
		c.recordCollective(err != nil)
	}
	if err == nil {
		return nil
	}
	c.group.reported = true
	return callError(c.history.latest().sig.name(), c.history.calls, err)
}

// header returns the header for a message of the current collective call.
func (c *Comm) header() header {
	r := c.history.latest()
	return header{sig: r.sig, comm: c.id, key: c.history.calls, history: r.digest}
}
