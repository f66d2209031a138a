//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/bench"
)

// patience is how long ranks may take to start or to answer, and grace how long to exit.
const (
	patience = 2 * time.Minute
	grace    = 5 * time.Second
)

// A team is the running ranks of a peer. Between orders they sleep in a read, and use no processor.
type team struct {
	*peer
	processes []*os.Process
	running   sync.WaitGroup
	ranks     []net.Conn
	patience  time.Duration // for the answers to an order
}

// start returns once each rank has joined its job.
func (r *run) start(p *peer, ranks int, cpus []int) (t *team, err error) {
	socket := filepath.Join(r.dir, "orders")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	cmds, err := p.commands(r, ranks, cpus, socket)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", p.name, err)
	}
	ctx, giveUp := context.WithCancelCause(context.Background())
	defer giveUp(nil)
	context.AfterFunc(ctx, func() { listener.Close() })
	defer time.AfterFunc(patience, func() { giveUp(errors.New("timed out")) }).Stop()

	t = &team{peer: p, patience: patience}
	for _, cmd := range cmds {
		t.launch(cmd, giveUp)
	}
	for range ranks {
		conn, err := listener.Accept()
		if err != nil {
			t.stop()
			return nil, fmt.Errorf("%s did not start: %w", p.name, errors.Join(context.Cause(ctx), err))
		}
		t.ranks = append(t.ranks, conn)
	}
	return t, nil
}

// launch starts a process, and calls ended when it has exited or could not start.
func (t *team) launch(cmd *exec.Cmd, ended func(error)) {
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Start(); err != nil {
		ended(err)
		return
	}
	t.processes = append(t.processes, cmd.Process)
	t.running.Go(func() { ended(errors.Join(errors.New("it exited"), cmd.Wait())) })
}

// stop ends the job. Ranks exit when their orders end; one that is stuck gets a signal.
func (t *team) stop() {
	for _, conn := range t.ranks {
		conn.Close()
	}
	defer time.AfterFunc(grace, t.terminate).Stop()
	t.running.Wait()
}

func (t *team) terminate() {
	for _, p := range t.processes {
		_ = p.Signal(syscall.SIGTERM) // it may have exited
	}
}

// ask gives every rank an order, and returns their answers in no particular order.
func (t *team) ask(o order) (answers []bench.Batch, err error) {
	for _, conn := range t.ranks {
		if _, err := fmt.Fprintf(conn, "%s %d %d %d\n", o.operation, o.size, o.calls, o.data); err != nil {
			return nil, fmt.Errorf("%s has stopped: %w", t.name, err)
		}
	}
	deadline := time.Now().Add(t.patience)
	for _, conn := range t.ranks {
		var b bench.Batch
		err := conn.SetReadDeadline(deadline)
		if err == nil {
			_, err = fmt.Fscanln(conn, &b.Timed, &b.Wall, &b.Wrong)
		}
		if err != nil {
			return nil, fmt.Errorf("%s did not finish %s of %v: %w", t.name, o.operation, o.size, err)
		}
		if b.Wrong > 0 {
			return nil, fmt.Errorf("%s gave %d wrong values in %s of %v", t.name, b.Wrong, o.operation, o.size)
		}
		answers = append(answers, b)
	}
	return answers, nil
}

// batch returns the slowest rank's answer.
func (t *team) batch(o order) (slowest bench.Batch, err error) {
	answers, err := t.ask(o)
	for _, b := range answers {
		slowest = slowest.Join(b)
	}
	return slowest, err
}
