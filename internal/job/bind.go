package job

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/wire"
)

// bindTime is how long rank 0 waits for its port, which a job that is ending may still hold.
const bindTime = 2 * time.Second

// listenAsRoot opens the listener of the rendezvous.
func (j *Job) listenAsRoot(ctx context.Context, p bootstrap) (net.Listener, error) {
	for start := time.Now(); ; {
		for _, port := range p.ports {
			listener, err := address.Listen(p.bind, port)
			if err == nil {
				return listener, nil
			}
			if !errors.Is(err, syscall.EADDRINUSE) {
				return nil, fmt.Errorf("rank 0 cannot serve the rendezvous: %w", err)
			}
		}
		if err := j.findOtherRoot(ctx, p); err != nil {
			return nil, err
		}
		select {
		case <-ctx.Done():
		case <-time.After(10*time.Millisecond + time.Since(start)/2):
		}
		if ctx.Err() == nil && time.Since(start) < bindTime {
			continue
		}
		if p.requested {
			return nil, fmt.Errorf("rank 0 cannot serve the rendezvous: port %d is in use on %s; name a free one in TUTTI_ADDR", p.ports[0], hostname())
		}
		return nil, fmt.Errorf("rank 0 cannot serve the rendezvous: ports %v are all in use on %s; name free ones in TUTTI_PORTS", p.ports, hostname())
	}
}

// watchForOtherRoot is findOtherRoot, again and again if this rank may be the replacement of a lost one.
func (j *Job) watchForOtherRoot(ctx context.Context, p bootstrap) error {
	for {
		if err := j.findOtherRoot(ctx, p); err != nil || j.cfg.Elastic == 0 {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(bindTime / 4):
		}
	}
}

// findOtherRoot looks once for another rank 0 of this job. If there is one, it registers there, and returns
// the error that this causes. If it finds a member, it returns errRunning.
func (j *Job) findOtherRoot(ctx context.Context, p bootstrap) error {
	ctx, cancel := context.WithTimeout(ctx, bindTime)
	defer cancel()
	search := j.searchJob(p, forJoin)
	search.GiveUp = func(errs []error) error {
		if slices.Contains(errs, nil) || slices.Contains(errs, address.ErrSilent) {
			return nil
		}
		return errRefused
	}
	found, err := search.Run(ctx)
	if err != nil {
		return nil
	}
	frames := wire.NewConn(found.Conn)
	defer frames.Close()
	if answer, _ := parseHello(found.Greeting); answer.purpose == forEntry {
		return errRunning
	}
	defer after.Done(ctx, frames.Close)()
	frames.Send(j.registration(0).encode())
	for {
		msg, err := frames.Receive(maxFrame)
		if err != nil {
			return nil
		}
		if msg[0] == msgFailed {
			return parseFailure(msg)
		}
	}
}
