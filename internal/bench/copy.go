package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"strings"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job"
)

// copyModes lists each value of TUTTI_COPY, and the default, with the memory that it applies to.
var copyModes = []struct{ mode, memory string }{
	{"staged", "go"}, {"", "go"},
	{"receiver-cached", "alloc"}, {"receiver-stream", "alloc"},
	{"sender-cached", "alloc"}, {"sender-stream", "alloc"},
	{"", "alloc"},
}

// runCopy times one message between two ranks of a host, for each way to copy it. The ways take
// turns at each size, so that a machine whose speed drifts treats them alike.
func runCopy(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) (err error) {
	if c.LocalSize() != 2 {
		return errors.New("copy needs two ranks that share memory: run it on one host, with shm in TUTTI_TRANSPORT")
	}
	var comms []*tutti.Comm
	defer func() {
		for _, forced := range comms {
			err = errors.Join(err, forced.Close())
		}
	}()
	for _, m := range copyModes {
		forced, err := joinWithCopy(ctx, c, m.mode)
		if err != nil {
			return err
		}
		comms = append(comms, forced)
	}
	for _, size := range cfg.sizes(16*KiB, 16*MiB, 4) {
		for _, cfg.Fresh = range []bool{false, true} {
			for i, m := range copyModes {
				cfg.Memory = m.memory
				row, err := measureCopy(ctx, comms[i], cfg, size)
				if err != nil {
					return err
				}
				if m.mode == "" {
					m.mode = "default-" + m.memory
				}
				row.Extra = []Field{{"copy", m.mode}}
				report.Add(row)
			}
		}
	}
	return nil
}

// joinWithCopy makes a second job of c's ranks, which copies as mode says.
func joinWithCopy(ctx context.Context, c *tutti.Comm, mode string) (*tutti.Comm, error) {
	var listener net.Listener
	var invitation []byte
	if c.Rank() == 0 {
		var err error
		if listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return nil, err
		}
		defer listener.Close()
		invitation = []byte(listener.Addr().String() + " " + rand.Text())
	}
	invitation, err := c.BroadcastBytes(ctx, invitation, 0)
	if err != nil {
		return nil, err
	}
	addr, token, _ := strings.Cut(string(invitation), " ")
	return JoinWith(ctx, func(cfg *job.Config) {
		cfg.Rank, cfg.Size, cfg.Addr, cfg.Token, cfg.Listener = c.Rank(), c.Size(), addr, token, listener
		cfg.Copy, cfg.Trace, cfg.Metrics = mode, "", ""
	})
}

// JoinWith is tutti.Join with settings for which there is no option.
func JoinWith(ctx context.Context, set func(*job.Config)) (*tutti.Comm, error) {
	cfg, err := job.FromEnv(set)
	if err != nil {
		return nil, err
	}
	c, err := comm.Join(ctx, cfg)
	return bridge.Comm(c), err
}

func measureCopy(ctx context.Context, c *tutti.Comm, cfg Config, size Size) (row Row, err error) {
	memory, err := OpenMemory(c, cfg.Memory)
	if err != nil {
		return row, err
	}
	defer func() { err = errors.Join(err, memory.Close()) }()
	trips := cfg
	trips.Operation = "pingpong"
	w, err := NewWorkload(c, memory, trips, size, false)
	if err != nil {
		return row, err
	}
	defer func() { err = errors.Join(err, w.Close()) }()

	run := w.Batch
	if cfg.Fresh {
		run = w.relay
	}
	us, wrong, err := measure(ctx, c, cfg, run)
	row = w.row(cfg)
	row.Transport = bridge.Engine(c).Transport()
	row.Result = NewResult(row.Bytes, us/2, 1, wrong)
	return row, err
}

// relay times round trips in which the sender writes each message just before, and the receiver
// reads it just after. Both count: who copies, and how, decides whose cache holds the data.
func (w *Workload) relay(ctx context.Context, calls int) (b Batch, err error) {
	if err := w.comm.Barrier(ctx); err != nil {
		return b, err
	}
	var start time.Time
	for trip := -1; trip < calls; trip++ { // the first warms up
		if trip == 0 {
			start = time.Now()
		}
		w.phase++
		for sender := range 2 {
			wrong, err := w.pass(ctx, sender)
			if err != nil {
				return b, err
			}
			b.Wrong += wrong
		}
	}
	b.Timed = time.Since(start)
	b.Wall = b.Timed
	return b, nil
}

// pass is one rank's part in one message of a relay.
func (w *Workload) pass(ctx context.Context, sender int) (wrong int, err error) {
	if w.rank == sender {
		if err := w.memory.Write(w.src, w.fill); err != nil {
			return 0, err
		}
		return 0, w.comm.Send(ctx, w.src, 1-sender, 0)
	}
	if err := w.comm.Recv(ctx, w.dst, sender, 0); err != nil {
		return 0, err
	}
	return w.check()
}
