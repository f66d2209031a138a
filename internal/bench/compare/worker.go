//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/job"
)

// An order is one line that every rank of a peer reads. Each answers with a line of three numbers.
type order struct {
	operation string
	size      bench.Size
	calls     int
	fresh     int // 0 or 1
}

// Orders that only tutti's ranks take.
const (
	orderIdle   = "idle"   // rank 0 comes late; the others answer with their processor time and their wait
	orderMemory = "memory" // all-reduce in place; each answers with its peak memory beyond the buffer
)

const lateness = 5 * time.Second

// workerCommand is one of tutti's ranks.
type workerCommand struct {
	Memory string `default:"go"`
	Type   string `default:"float32"`
	Socket string `arg:""`
}

// rendezvousFD is the listening socket that rank 0 inherits.
const rendezvousFD = 3

func (cmd *workerCommand) Run() (err error) {
	var listener net.Listener
	if os.Getenv("RANK") == "0" {
		file := os.NewFile(rendezvousFD, "rendezvous")
		if listener, err = net.FileListener(file); err != nil {
			return err
		}
		file.Close()
	}
	ctx := context.Background()
	c, err := bench.JoinWith(ctx, func(cfg *job.Config) { cfg.Listener = listener })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	w := worker{comm: c, cfg: bench.Config{Operation: "all_reduce", Type: cmd.Type, Op: "sum"}}
	if w.memory, err = bench.OpenMemory(c, cmd.Memory); err != nil {
		return err
	}
	conn, err := net.Dial("unix", cmd.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	return w.serve(ctx, conn)
}

type worker struct {
	comm     *tutti.Comm
	cfg      bench.Config
	memory   bench.Memory
	workload *bench.Workload
	prepared order // what workload is for
}

func (w *worker) serve(ctx context.Context, conn net.Conn) error {
	for orders := bufio.NewReader(conn); ; {
		var o order
		if _, err := fmt.Fscanln(orders, &o.operation, &o.size, &o.calls, &o.fresh); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		b, err := w.obey(ctx, o)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(conn, "%d %d %d\n", b.Timed, b.Wall, b.Wrong); err != nil {
			return err
		}
	}
}

func (w *worker) obey(ctx context.Context, o order) (bench.Batch, error) {
	if o.operation == orderIdle {
		return w.idle(ctx)
	}
	if err := w.prepare(o); err != nil {
		return bench.Batch{}, err
	}
	b, err := w.workload.Batch(ctx, o.calls)
	if o.operation == orderMemory {
		b.Timed = time.Duration(bench.Kilobytes("/proc/self/status", "VmHWM") - o.size)
	}
	return b, err
}

// prepare makes the buffers for an order, unless they are the last one's.
func (w *worker) prepare(o order) (err error) {
	if o.calls = 0; o == w.prepared {
		return nil
	}
	if w.workload != nil {
		if err := w.workload.Close(); err != nil {
			return err
		}
	}
	cfg := w.cfg
	if o.operation != orderMemory {
		cfg.Operation = o.operation
	}
	cfg.Fresh = o.fresh == 1
	w.prepared = o
	w.workload, err = bench.NewWorkload(w.comm, w.memory, cfg, o.size, o.operation == orderMemory)
	return err
}

func (w *worker) idle(ctx context.Context) (b bench.Batch, err error) {
	data := tutti.Of(make([]float32, 256))
	if err := w.comm.AllReduce(ctx, data, data, tutti.Sum); err != nil {
		return b, err
	}
	if w.comm.Rank() == 0 {
		time.Sleep(lateness)
	}
	start, used := time.Now(), processorTime()
	err = w.comm.AllReduce(ctx, data, data, tutti.Sum)
	return bench.Batch{Timed: processorTime() - used, Wall: time.Since(start)}, err
}

// processorTime returns what all threads of this process have used.
func processorTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // Linux always has this clock
	return time.Duration(t.Nano())
}
