// Package engine runs plans and matches messages over links.
//
// A rank has one [Engine], which all of its communicators share. These rules hold throughout:
//
//   - One lock guards everything: peers, links, communicators and requests. Nothing sleeps under it,
//     and whoever spins with it gives way to a goroutine that wants it.
//   - A call becomes a request, and its caller drives progress. Of several waiting callers, one drives
//     for all. No goroutine, channel or allocation is spent on a message.
//   - A link never stays blocked. A message that nobody is ready for is set aside, and the peer's credit
//     bounds how much that can be. A sender without credit sends only a header.
//   - A failure only marks its communicator. reap then ends the communicator's requests, at a point
//     where no list is being walked, and makes sure that no link touches their buffers again.
//   - One background goroutine looks after what no caller is there for: it drains links, compares
//     calls with the peers that keep a request waiting, and names them in the log.
package engine

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/observe"
	"github.com/tutti/tutti/internal/shared"
)

// An Engine is one rank's end of a job.
type Engine struct {
	job *job.Job
	settings
	crowding   crowding
	network    *network
	thresholds thresholds
	threads    atomic.Int32      // GOMAXPROCS, as of the last tick
	recorder   *observe.Recorder // nil unless a trace or metrics are wanted

	mu mutex

	groups   map[uint64]*group
	peers    []*peer       // by rank in the job; nil until needed
	known    []*peer       // those that are not nil
	active   []*peer       // those that a request is waiting for
	gone     map[int]error // ranks that the job has lost
	exits    int           // how many of them exited without Close
	requests []*request
	doomed   []*group // failed, and not yet reaped
	upsets   uint64   // counts early withdrawals, lost links and lost trays, after which no old window is used again

	driver *request // whose caller is driving
	asleep bool     // it is waiting in the poller, without the lock
	poller *poller
	doze   time.Duration // how long it may wait there, if that is more than a nap
	wary   wariness

	overbooked bool // as of the last tick

	frames    pool[frame]
	inbounds  pool[inbound]
	outbounds pool[outbound]
	exchanges pool[exchange]
	stashes   stashes
	trays     trays

	life       context.Context // ends when the last communicator closes
	stop       context.CancelFunc
	background sync.WaitGroup
}

// Join makes this process a rank of a job, and returns the communicator of all its ranks.
func Join(ctx context.Context, config job.Config) (*Comm, error) {
	s, err := prepare(&config)
	if err != nil {
		return nil, err
	}
	j, err := job.Join(ctx, config)
	if err != nil {
		return nil, err
	}
	return start(j, s)
}

// Local makes a job of n ranks in this process, and returns the communicator of each.
func Local(ctx context.Context, n int, config job.Config) ([]*Comm, error) {
	s, err := prepare(&config)
	if err != nil {
		return nil, err
	}
	jobs, err := job.Local(ctx, n, config)
	if err != nil {
		return nil, err
	}
	comms := make([]*Comm, n)
	for i, j := range jobs {
		var startErr error
		comms[i], startErr = start(j, s)
		err = errors.Join(err, startErr)
	}
	if err != nil {
		for _, c := range comms {
			if c != nil {
				c.Fail(err)
				_ = c.Close()
			}
		}
		return nil, err
	}
	return comms, nil
}

func start(j *job.Job, s settings) (*Comm, error) {
	network, err := newNetwork(j, s.reach, s.log)
	if err != nil {
		return nil, errors.Join(err, j.Close())
	}
	poller, err := newPoller()
	if err != nil {
		return nil, errors.Join(err, j.Close())
	}
	e := &Engine{
		job: j, settings: s, poller: poller, network: network, crowding: measureCrowding(j),
		groups: map[uint64]*group{}, peers: make([]*peer, j.Size()), gone: map[int]error{},
	}
	e.thresholds = thresholdsFor(machine.Describe(), e.crowding)
	e.threads.Store(int32(runtime.GOMAXPROCS(0)))
	e.life, e.stop = context.WithCancel(context.Background())
	everyone := make([]int, j.Size())
	for i := range everyone {
		everyone[i] = i
	}
	world := e.reserve(worldID)
	world.open(everyone)
	if err := e.openRecorder(world); err != nil {
		e.stop()
		return nil, errors.Join(err, poller.close(), j.Close())
	}
	first := world.lanes[0] // a peer's message may add lanes from here on
	enginesInProcess.Add(1)
	shared.AddUser(handler{e})
	e.background.Go(e.watch)
	j.Start(handler{e})
	return first, nil
}

// lock takes the lock from a driver that is spinning with it.
func (e *Engine) lock() { e.mu.Lock() }

// unlock releases the lock. Whatever its holder did may concern a driver that is asleep.
func (e *Engine) unlock() {
	e.reap()
	if e.asleep {
		e.poller.interrupt()
	}
	e.mu.Unlock()
}

// letOthersIn is how the driver shares the lock.
func (e *Engine) letOthersIn() {
	e.mu.Unlock()
	runtime.Gosched()
	e.lock()
}

// drop removes a group, and what has arrived for it.
func (e *Engine) drop(g *group) {
	delete(e.groups, g.id)
	for _, p := range e.known {
		p.purge(g)
	}
}

// forget drops a group. With the last one, the rank leaves the job. It releases the lock.
func (e *Engine) forget(g *group) error {
	e.drop(g)
	last := true
	for _, other := range e.groups {
		last = last && other.members == nil
	}
	if last {
		e.stop()
	}
	e.unlock()
	if !last {
		return nil
	}
	shared.RemoveUser(handler{e})
	err := e.job.Close()
	e.background.Wait()
	if e.recorder != nil {
		err = errors.Join(err, e.recorder.Close())
	}
	e.lock()
	defer e.unlock()
	for _, p := range e.known {
		p.hangUp()
	}
	enginesInProcess.Add(-1)
	return errors.Join(err, e.trays.close(), e.poller.close(), e.network.transport.Close())
}

// Siblings returns the open communicators of c's engine, c among them, the oldest last.
func (c *Comm) Siblings() []*Comm {
	e := c.engine
	e.lock()
	defer e.unlock()
	var comms []*Comm
	for _, g := range e.groups {
		if g.members != nil {
			comms = append(comms, g.lanes[0])
		}
	}
	slices.SortFunc(comms, func(a, b *Comm) int { return b.group.opened.Compare(a.group.opened) })
	return comms
}
