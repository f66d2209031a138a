package job

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job/address"
)

// JoinTime is how long Join waits if its context has no deadline, and so how long a process may take to start.
const JoinTime = 30 * time.Minute

var hostname = sync.OnceValue(func() string {
	name, err := os.Hostname()
	if err != nil {
		return "unknown"
	}
	return name
})

// Join returns when all ranks have met, or with an error on all that have come. It waits until ctx's
// deadline or, with none, for 30 minutes. If the job is running already, it waits until the members have admitted
// it. A job of one rank needs no token.
func Join(ctx context.Context, cfg Config) (*Job, error) {
	if cfg.Listener != nil {
		defer cfg.Listener.Close()
	}
	if err := errors.Join(cfg.complete(), ctx.Err()); err != nil {
		return nil, err
	}
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, JoinTime)
		defer cancel()
	}
	boot, err := cfg.locate(ctx)
	if err != nil {
		return nil, err
	}
	if cfg.entering() {
		return enter(ctx, cfg, boot)
	}
	for spent := new(attempts); ; {
		j := newJob(cfg)
		switch err := j.found(ctx, boot); err {
		case nil:
			return j, nil
		case errRunning:
		default:
			return nil, err
		}
		// If the members are about to leave, this rank belongs to the next job at their address after all.
		if j, err = tryToEnter(ctx, cfg, boot, spent); j != nil || err != nil && !errors.Is(err, errNoMember) {
			return j, err
		}
	}
}

// errRunning says that there is no rendezvous to wait for, as a member of the job has answered.
var errRunning = errors.New("the job is running already")

// errAllLost keeps the replacements of a job's members from beginning it anew.
var errAllLost = errors.New("all members of the job have been lost, and its state with them: each pod is a replacement; " +
	"to let a program that loads a checkpoint start again, give tutti kube --restarts, or more of them")

// found forms the job's first epoch. After an error j is closed.
func (j *Job) found(ctx context.Context, boot bootstrap) error {
	j.launcher, j.key = boot.launcher, boot.key
	if j.Size() > 1 || j.cfg.Elastic > 0 && j.key != nil {
		j.serveStatus()
	}
	port, err := j.meet(ctx, boot)
	if err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.epoch = epoch{job: j.session, founders: j.Size(), nextID: j.Size()}
	if j.key != nil {
		j.admission = &admission{cfg: j.cfg, key: j.key, bind: boot.bind, port: port}
		if j.cfg.Elastic > 0 {
			j.admission.open()
		}
	}
	return nil
}

// meet brings the ranks of an epoch together, and returns the port of their rendezvous. After an error j is closed.
func (j *Job) meet(ctx context.Context, boot bootstrap) (port int, err error) {
	switch {
	case j.Size() == 1:
		port, err = j.joinAlone(ctx, boot)
	case j.Rank() == 0:
		port, err = j.joinFirst(ctx, boot)
	default:
		port, err = j.joinOther(ctx, boot)
	}
	if err != nil {
		j.Close()
		return 0, err
	}
	j.cfg.Log.Debug("tutti: joined", "rank", j.Rank(), "size", j.Size(), "addresses", j.entries[j.Rank()].addrs)
	return port, nil
}

func (j *Job) joinAlone(ctx context.Context, boot bootstrap) (port int, err error) {
	rand.Read(j.session[:])
	if j.key != nil {
		if port = boot.ports[0]; j.cfg.Elastic > 0 {
			err = j.findOtherRoot(ctx, boot)
		}
	}
	if err == nil && j.cfg.spent {
		err = errAllLost
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = []entry{j.ownEntry(0)}
	return port, err
}

// ownEntry describes this rank, which shares its host with the rank machine.
func (j *Job) ownEntry(machine int) entry {
	s := entry{Member: Member{ID: j.id, Host: hostname(), Pid: os.Getpid(), Node: j.Rank(), Metadata: j.cfg.Metadata, RemoteGPU: j.cfg.remoteGPU}, machine: machine}
	if abstractSockets && j.cfg.allows("shm") {
		s.Node = machine
	}
	return s
}

func (j *Job) registration(machine int) registration {
	g := registration{entry: j.ownEntry(machine), timeout: j.cfg.Timeout, spent: j.cfg.spent && j.epoch.number == 0}
	for _, s := range j.cfg.settings() {
		g.settings = append(g.settings, s.value)
	}
	return g
}

// joinFirst serves the rendezvous, and joins through it like any other rank.
func (j *Job) joinFirst(ctx context.Context, boot bootstrap) (port int, err error) {
	rand.Read(j.session[:])
	listener := j.cfg.Listener
	if listener == nil {
		if listener, err = j.listenAsRoot(ctx, boot); err != nil {
			return 0, err
		}
	}
	near, far := net.Pipe()
	r := openRendezvous(ctx, j, listener, far)

	joining, stop := context.WithCancel(ctx)
	var looking sync.WaitGroup
	if j.cfg.Listener == nil && (len(boot.ports) > 1 || !boot.bind.IsValid()) {
		looking.Go(func() {
			if err := j.watchForOtherRoot(joining, boot); err != nil {
				r.fail(err)
			}
		})
	}
	err = j.runClient(joining, near)
	stop()
	looking.Wait()
	r.close(err)
	return int(address.Of(listener.Addr()).Port()), err
}

// Local makes a job of n ranks in this process. It ignores the launcher, and cfg's rank, size, address
// and token.
func Local(ctx context.Context, n int, cfg Config) ([]*Job, error) {
	if n < 1 || n > MaxSize {
		return nil, fmt.Errorf("a job has 1 to %d ranks, not %d", MaxSize, n)
	}
	cfg.Size, cfg.Addr, cfg.Elastic, cfg.Token, cfg.Listener = n, "", 0, rand.Text(), nil
	if n > 1 {
		listener, err := cfg.ports.Listen(address.Loopback())
		if err != nil {
			return nil, err
		}
		cfg.Addr, cfg.Listener = listener.Addr().String(), listener
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	jobs := make([]*Job, n)
	var failure error
	var once sync.Once
	var running sync.WaitGroup
	for rank := range n {
		own := cfg
		own.Rank, cfg.Listener = rank, nil
		running.Go(func() {
			var err error
			if jobs[rank], err = Join(ctx, own); err != nil {
				once.Do(func() { failure = err; cancel() })
			}
		})
	}
	running.Wait()
	if failure == nil {
		return jobs, nil
	}
	for _, j := range jobs {
		if j != nil {
			running.Go(func() { j.Close() })
		}
	}
	running.Wait()
	return nil, failure
}
