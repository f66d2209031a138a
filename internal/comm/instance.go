// Package comm is the communicator: its group of ranks, the signatures of its calls, and how it fails, splits, shrinks
// and closes. It checks arguments, and hands the work to packages coll and p2p, or to a [Device].
//
// A rank's communicators share one progress.Engine, whose lock guards them all. A failure only marks its group; the
// group's requests end at the engine's next safe point, after which no link touches their buffers again.
package comm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/tutti/tutti/internal/coll"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/list"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// An instance is one rank's end of one epoch of a job: what all its communicators share.
type instance struct {
	job      *job.Job
	engine   *progress.Engine
	worker   *p2p.Worker
	log      *slog.Logger
	recorder *recorder // nil unless a trace or metrics are wanted
	settings settings
	policy   plan.Policy
	staging  coll.StagingPool

	groups    map[uint64]*group
	open      int           // those of them that have members
	gone      map[int]error // ranks that the job has lost
	exchanges list.Pool[exchange]
	watchers  watchers
}

// Dedicated has the ranks that join from now on act as if each had a core to itself. It is for tests, which would
// otherwise never run that policy with more ranks than their machine has cores.
var Dedicated atomic.Bool

type settings struct {
	policy plan.Policy
	links  p2p.Settings
}

// prepare checks config before the job is joined.
func prepare(config *job.Config) (s settings, err error) {
	s.policy.Reproducible = config.Reproducible
	if s.policy.Force, err = plan.ParseAlgorithm(config.Algorithm); err != nil {
		return s, fmt.Errorf("TUTTI_ALGORITHM: %w", err)
	}
	s.links, err = p2p.Prepare(config)
	return s, err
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
	return start(j, s, nil)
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
		comms[i], startErr = start(j, s, nil)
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

// start runs an epoch. earlier is the recorder of the one before.
func start(j *job.Job, s settings, earlier *recorder) (_ *Comm, err error) {
	everyone, profiles := make([]int, j.Size()), make([]machine.Profile, j.Size())
	for rank := range everyone {
		everyone[rank], profiles[rank] = rank, p2p.Profile(j.Member(rank))
	}
	load, dedicated := machine.LoadOf(profiles, j.Rank()), Dedicated.Load()
	if dedicated {
		load = machine.Load{Ranks: load.Ranks, CacheShare: load.CacheShare}
	}
	in := &instance{job: j, log: j.Config().Log, settings: s, policy: s.policy, groups: map[uint64]*group{}, gone: map[int]error{}}
	in.policy.Oversubscribed, in.staging.Log = load.AnyOversubscribed, in.log
	if in.engine, err = progress.New(progress.Policy{Oversubscribed: load.Oversubscribed, Throttled: load.Throttled, Dedicated: dedicated}); err != nil {
		return nil, errors.Join(err, j.Close())
	}
	if in.worker, err = p2p.NewWorker(in.engine, j, s.links, load, linkEvents{in}); err != nil {
		return nil, errors.Join(err, in.engine.Close(), j.Close())
	}
	in.engine.Lock()
	world := in.reserve(worldID)
	world.world = true
	world.open(everyone)
	first := world.contexts[0] // a peer's message may add more from here on
	in.engine.Unlock()
	if err := in.openRecorder(world, earlier); err != nil {
		return nil, errors.Join(err, in.leave())
	}
	in.engine.Watch(in.inspect, in.afterTick)
	j.Start(jobEvents{in})
	return first, nil
}

// leave takes the rank out of the job. It is called without the lock.
func (in *instance) leave() error {
	in.worker.Stop()
	err := errors.Join(in.job.Close(), in.worker.Close(), in.engine.Close(), in.staging.Close())
	if in.recorder != nil {
		err = errors.Join(err, in.recorder.release(in))
	}
	return err
}

// Siblings returns the open communicators of c's rank, c among them, the oldest last.
func (c *Comm) Siblings() []*Comm {
	c.engine.Lock()
	defer c.engine.Unlock()
	var comms []*Comm
	for _, g := range c.instance.groups {
		if g.members != nil {
			comms = append(comms, g.contexts[0])
		}
	}
	slices.SortFunc(comms, func(a, b *Comm) int { return b.group.opened.Compare(a.group.opened) })
	return comms
}

// Life returns a context that ends when this rank leaves its job.
func (c *Comm) Life() context.Context { return c.instance.worker.Life() }

// Engine returns the one that runs the requests of c's rank.
func (c *Comm) Engine() *progress.Engine { return c.engine }
