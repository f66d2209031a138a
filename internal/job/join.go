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

// joinTime is how long Join waits if its context has no deadline.
const joinTime = 30 * time.Minute

var hostname = sync.OnceValue(func() string {
	name, err := os.Hostname()
	if err != nil {
		return "unknown"
	}
	return name
})

// Join returns when all ranks have met, or with an error on all that have come. It waits until ctx's
// deadline or, with none, for 30 minutes. A job of one rank opens no socket and needs no token.
func Join(ctx context.Context, cfg Config) (*Job, error) {
	if cfg.Listener != nil {
		defer cfg.Listener.Close()
	}
	if err := errors.Join(cfg.complete(), ctx.Err()); err != nil {
		return nil, err
	}
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, joinTime)
		defer cancel()
	}
	boot, err := cfg.locate(ctx)
	if err != nil {
		return nil, err
	}
	j := newJob(cfg)
	j.launcher = boot.launcher
	if cfg.Size == 1 {
		rand.Read(j.session[:])
		j.entries = []entry{j.ownEntry(0)}
		return j, nil
	}
	j.key = boot.key
	j.serveStatus()
	if cfg.Rank == 0 {
		err = j.joinFirst(ctx, boot)
	} else {
		err = j.joinOther(ctx, boot)
	}
	if err != nil {
		j.Close()
		return nil, err
	}
	cfg.Log.Debug("tutti: joined", "rank", cfg.Rank, "size", cfg.Size, "addresses", j.entries[cfg.Rank].addrs)
	return j, nil
}

// ownEntry describes this rank, which shares its host with the rank machine.
func (j *Job) ownEntry(machine int) entry {
	s := entry{Member: Member{Host: hostname(), Pid: os.Getpid(), Node: j.Rank(), Metadata: j.cfg.Metadata, RemoteGPU: j.cfg.remoteGPU}, machine: machine}
	if abstractSockets && j.cfg.allows("shm") {
		s.Node = machine
	}
	return s
}

func (j *Job) registration(machine int) registration {
	g := registration{entry: j.ownEntry(machine), timeout: j.cfg.Timeout}
	for _, s := range j.cfg.settings() {
		g.settings = append(g.settings, s.value)
	}
	return g
}

// joinFirst serves the rendezvous, and joins through it like any other rank.
func (j *Job) joinFirst(ctx context.Context, boot bootstrap) error {
	rand.Read(j.session[:])
	listener := j.cfg.Listener
	if listener == nil {
		var err error
		if listener, err = j.listenAsRoot(ctx, boot); err != nil {
			return err
		}
	}
	near, far := net.Pipe()
	r := openRendezvous(ctx, j, listener, far)

	joining, stop := context.WithCancel(ctx)
	var looking sync.WaitGroup
	if j.cfg.Listener == nil && (len(boot.ports) > 1 || !boot.bind.IsValid()) {
		looking.Go(func() {
			if err := j.findOtherRoot(joining, boot); err != nil {
				r.fail(err)
			}
		})
	}
	err := j.runClient(joining, near)
	stop()
	looking.Wait()
	r.close(err)
	return err
}

// Local makes a job of n ranks in this process. It ignores the launcher, and cfg's rank, size, address
// and token.
func Local(ctx context.Context, n int, cfg Config) ([]*Job, error) {
	if n < 1 || n > MaxSize {
		return nil, fmt.Errorf("a job has 1 to %d ranks, not %d", MaxSize, n)
	}
	cfg.Size, cfg.Addr, cfg.Token, cfg.Listener = n, "", rand.Text(), nil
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
