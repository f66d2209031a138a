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
	"runtime/pprof"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
)

// An order is one line that every rank of a peer reads. Each answers with a line of three numbers.
type order struct {
	operation string
	size      bench.Size
	calls     int // in training, rounds through the buffers
	data      data
}

// data says what a program does with its buffers between calls. c/harness.h has the same numbers.
type data int

const (
	unchanged data = iota
	fresh
	training
)

var dataNames = [...]string{unchanged: "unchanged", fresh: "fresh", training: "training"}

// Orders that only tutti's ranks take, besides the names of tasks.
const (
	orderIdle   = "idle"   // rank 0 comes late; the others answer with their processor time and their wait
	orderMemory = "memory" // all-reduce in place; each answers with its peak memory beyond the buffer
)

const lateness = 5 * time.Second

// workerCommand is one of tutti's ranks.
type workerCommand struct {
	Memory  string `default:"go"`
	Type    string `default:"float32"`
	Profile string
	Socket  string `arg:""`

	BesideRecv  bool // another goroutine waits in Recv during each batch
	UseGo       bool
	UseExchange bool
	Metrics     bool
	AsTorch     bool
}

func (cmd *workerCommand) Run() (err error) {
	if cmd.Metrics {
		if err := turnOnMetrics(); err != nil {
			return err
		}
	}
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	w := worker{workerCommand: cmd, comm: c, cfg: bench.Config{Operation: "all_reduce", Type: cmd.Type, Op: "sum"}}
	if w.memory, err = bench.OpenMemory(c, cmd.Memory); err != nil {
		return err
	}
	conn, err := net.Dial("unix", cmd.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if cmd.Profile != "" {
		file, err := os.Create(fmt.Sprintf("%s.%d.pprof", cmd.Profile, c.Rank()))
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	return serve(conn, func(o order) (bench.Batch, error) { return w.obey(ctx, o) })
}

// turnOnMetrics makes this rank serve its counters on a free port.
func turnOnMetrics() error {
	rank, rankErr := strconv.Atoi(os.Getenv("RANK"))
	port, err := freePort()
	return errors.Join(rankErr, err, os.Setenv("TUTTI_METRICS", loopback(port-rank))) // a rank adds its number
}

// A workload is the buffers of an order, with the loop over them.
type workload interface {
	Batch(ctx context.Context, calls int) (bench.Batch, error)
	Close() error
}

type worker struct {
	*workerCommand
	comm     *tutti.Comm
	cfg      bench.Config
	memory   bench.Memory
	workload workload
	prepared order // what workload is for
}

func serve(conn net.Conn, obey func(order) (bench.Batch, error)) error {
	for orders := bufio.NewReader(conn); ; {
		var o order
		if _, err := fmt.Fscanln(orders, &o.operation, &o.size, &o.calls, &o.data); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		b, err := obey(o)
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
	for _, t := range tasks {
		if t.name == o.operation {
			return t.batch(ctx, w.comm, o.calls)
		}
	}
	if err := w.prepare(o); err != nil {
		return bench.Batch{}, err
	}
	if w.BesideRecv {
		return w.batchBesideRecv(ctx, o.calls)
	}
	b, err := w.workload.Batch(ctx, o.calls)
	if o.operation == orderMemory {
		b.Timed = time.Duration(bench.Kilobytes("/proc/self/status", "VmHWM") - o.size)
	}
	return b, err
}

// batchBesideRecv runs a batch while each of two ranks waits for a message that the other sends afterwards.
func (w *worker) batchBesideRecv(ctx context.Context, calls int) (bench.Batch, error) {
	m := tutti.Message{Buf: tutti.Of(make([]int, 1)), Peer: 1 - w.comm.Rank(), Tag: 1}
	wait := startRecvs(ctx, w.comm, []tutti.Message{m})
	b, err := w.workload.Batch(ctx, calls)
	if err == nil {
		err = w.comm.Send(ctx, tutti.Of([]int{1}), m.Peer, m.Tag)
	}
	if err == nil {
		err = wait()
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
	cfg.Fresh = o.data == fresh
	w.prepared = o
	if w.AsTorch {
		w.workload, err = newAsTorch(w.comm, o)
		return err
	}
	if o.data == training {
		w.workload, err = bench.NewTraining(w.comm, w.memory, cfg, o.size)
		return err
	}
	one, err := bench.NewWorkload(w.comm, w.memory, cfg, o.size, o.operation == orderMemory)
	if err != nil {
		return err
	}
	if w.UseExchange {
		one.UseExchange()
	}
	if w.UseGo {
		one.UseGo()
	}
	w.workload = one
	return nil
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
