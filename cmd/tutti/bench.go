package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/bench/chart"
	"github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/agent"
)

type benchCommand struct {
	Operation string        `arg:"" help:"What to measure."`
	Ranks     *int          `short:"n" placeholder:"N" help:"Ranks to start on this host; leave it out under a launcher. Default: 2."`
	Min       *bench.Size   `short:"b" placeholder:"SIZE" help:"Smallest size, such as 8, 64K or 1M. Default: 8."`
	Max       *bench.Size   `short:"e" placeholder:"SIZE" help:"Largest size. Default: 64M, or where a call takes 50 ms."`
	Factor    *int          `short:"f" placeholder:"N" help:"From one size to the next. Default: 2."`
	Type      string        `short:"d" default:"float32" help:"Element type: int8, uint8, int32, uint32, int64, uint64, float16, bfloat16, float32 or float64."`
	Op        string        `short:"o" default:"sum" help:"Reduction: sum, prod, min, max or avg."`
	Root      int           `short:"r" default:"0" help:"Root of broadcast, reduce, gather and scatter."`
	Memory    string        `default:"go" help:"Where the buffers are: go (slices), alloc (tutti.Alloc) or cuda (a GPU)."`
	Fresh     bool          `help:"Write the source anew before each call, and time each call alone."`
	Batches   int           `default:"5" help:"A row's time is the median of this many batches of calls."`
	BatchTime time.Duration `default:"5ms" help:"How long a batch should last."`
	Servers   *int          `placeholder:"S" help:"For kv: parameter servers to start (default: 1). Under a launcher they are those of TUTTI_SERVERS."`
	Rows      int           `default:"1000000" help:"For kv: the rows of its table; 0 leaves that out."`
	JSON      bool          `name:"json" help:"Print one JSON object for each row."`
	Plot      string        `placeholder:"FILE" help:"Also draw the rows into an .svg, .png or .pdf file."`
}

// Help is printed by kong.
func (*benchCommand) Help() string {
	return "The operation is one of " + strings.Join(bench.Names(), ", ") + ".\n\n" +
		"Each result is checked, and a wrong value makes the exit status 1. " +
		"Under a launcher, such as tutti run, mpirun or srun, the command is one rank of that job.\n\n" +
		"The size is that of a rank's larger buffer. As in nccl-tests, bus bandwidth is size / time, times 2(n-1)/n for all_reduce, " +
		"and (n-1)/n for all_gather, reduce_scatter, alltoall, gather and scatter. " +
		"In JSON, time_us, algbw_gbs and busbw_gbs are for calls out of place, and in_place holds the same for calls in place.\n\n" +
		"sendrecv is a message to the next rank, and pingpong one to the last rank and back. copy tries each value of TUTTI_COPY, " +
		"kv is the parameter server, and fifo and channel are a GPU kernel's ways to its host and its peers."
}

func (b *benchCommand) Run() error {
	for _, name := range bench.Names() { // C and Python say all_to_all, where nccl-tests say alltoall
		if strings.EqualFold(strings.ReplaceAll(name, "_", ""), strings.ReplaceAll(b.Operation, "_", "")) {
			b.Operation = name
		}
	}
	cfg := bench.Config{
		Operation: b.Operation, Min: b.Min, Max: b.Max, Type: b.Type, Op: b.Op, Root: b.Root,
		Memory: b.Memory, Fresh: b.Fresh, Batches: b.Batches, BatchTime: b.BatchTime, Rows: b.Rows,
	}
	if b.Factor != nil {
		if cfg.Factor = *b.Factor; cfg.Factor == 0 { // which Config takes for the default
			return errors.New("-f is 0, but must be at least 2")
		}
	}
	if b.Servers != nil && b.Operation != "kv" {
		return errors.New("--servers is only for the operation kv")
	}
	if place, err := launcher.Detect(); err != nil {
		return err
	} else if place.Launcher != "" {
		return b.runRank(cfg)
	}
	ranks := cfg.DefaultRanks()
	if b.Ranks != nil {
		ranks = *b.Ranks
	}
	if err := errors.Join(cfg.Check(ranks, ranks), b.checkPlot()); err != nil {
		return err
	}
	self, err := agent.Self()
	if err != nil {
		return err
	}
	job := launch.Job{Ranks: ranks, Command: append([]string{self}, os.Args[1:]...), Unmarked: true}
	if b.Operation == "kv" {
		job.Servers = *cmp.Or(b.Servers, new(1))
	}
	return runJob(job)
}

func (b *benchCommand) checkPlot() error {
	switch {
	case b.Plot == "":
		return nil
	case b.Operation == "barrier":
		return errors.New("barrier has no sizes to plot")
	}
	return chart.CheckPath(b.Plot)
}

func (b *benchCommand) runRank(cfg bench.Config) error {
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	if b.Ranks != nil && *b.Ranks != c.Size() {
		return fmt.Errorf("-n is %d, but a launcher has made this one of %d ranks; leave -n out", *b.Ranks, c.Size())
	}
	draws := b.Plot != "" && c.Rank() == 0
	if err := b.checkPlot(); draws && err != nil {
		return err
	}
	report := &bench.Report{Out: os.Stdout, JSON: b.JSON}
	if err := bench.Run(ctx, c, cfg, report); err != nil {
		return err
	}
	if err := c.Close(); err != nil || !draws {
		return err
	}
	return chart.Draw(b.Plot, "", report.Rows)
}
