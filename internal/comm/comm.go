package comm

import (
	"cmp"
	"io"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/coll"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A Comm is one sequence of collective calls, and one space of tags, among the ranks of a group.
type Comm struct {
	instance *instance
	engine   *progress.Engine
	group    *group
	id       uint64 // its context id

	peers   map[int]*peer // by rank in the job
	byRank  []*peer       // the same, by rank in the group, as far as calls have used them
	byes    int           // peers that are closing
	markers markers
	closer  *progress.Request // that of its close handshake

	// The one collective that can run at a time.
	history  history
	inCall   bool
	awaiting bool      // its caller waits for blocking, which may just have finished
	began    time.Time // if calls are recorded
	bytes    int       // of its longer buffer
	runner   *coll.Runner
	blocking collective
	packed   []byte
}

// Public converts between a Comm and the *tutti.Comm that holds it, for package bridge. Package tutti sets it.
var Public struct {
	Wrap   func(*Comm) any
	Unwrap func(any) *Comm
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
func (c *Comm) Member(rank int) job.Member { return c.instance.job.Member(c.group.members[rank]) }

// SpansProcess reports whether c has all the ranks that its job has in this process.
func (c *Comm) SpansProcess() bool {
	j, me := c.instance.job, c.Member(c.Rank())
	for rank := range j.Size() {
		if m := j.Member(rank); m.Pid == me.Pid && m.Host == me.Host && !slices.Contains(c.group.members, rank) {
			return false
		}
	}
	return true
}

// Config returns the job's settings, as they apply to c.
func (c *Comm) Config() job.Config {
	config := c.instance.job.Config()
	config.GPUBlocks = cmp.Or(config.GPUBlocks, int(c.group.gpuBlocks.Load()))
	return config
}

// LimitGPUBlocks bounds the kernels of c, unless the job has a bound. It must come before c's first call on a GPU.
func (c *Comm) LimitGPUBlocks(most int32) { c.group.gpuBlocks.Store(most) }

// LastAlgorithm returns the algorithm of the latest collective on host memory.
func (c *Comm) LastAlgorithm() plan.Algorithm {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.algorithm()
}

func (c *Comm) algorithm() plan.Algorithm {
	if c.runner == nil {
		return ""
	}
	return c.runner.Algorithm()
}

// Transport names the transports of the links that this rank has opened, such as "shm+tcp", or "none".
func (c *Comm) Transport() string {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.instance.worker.Transport()
}

// TransportTo names the transport of the link to a rank, or is empty if none has been opened.
func (c *Comm) TransportTo(rank int) string {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.instance.worker.TransportTo(c.group.members[rank])
}

// NextContext returns a communicator with c's ranks and c's fate, but calls and tags of its own. It is the same one
// each time, costs no communication, and closes with c. It has a next one too, fifteen deep.
func (c *Comm) NextContext() *Comm {
	c.engine.Lock()
	defer c.engine.Unlock()
	n := int(c.id&contextMask) + 1
	if n > contextMask {
		panic("comm: too many contexts")
	}
	return c.group.context(n)
}

// Quiet keeps the long waits of c's group out of the log.
func (c *Comm) Quiet() {
	c.engine.Lock()
	defer c.engine.Unlock()
	c.group.quiet = true
}

// Attachment returns the one object that is attached to c, which create makes on first use. Close closes it first,
// while c and its other contexts still work.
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

// Usable returns why no call can begin on c, or nil.
func (c *Comm) Usable() error {
	c.engine.Lock()
	defer c.engine.Unlock()
	return c.usable()
}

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
