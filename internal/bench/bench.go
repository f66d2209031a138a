// Package bench measures tutti's calls through its public API, and checks every result.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/elem"
)

// Config says what to measure. It must be the same on all ranks.
type Config struct {
	Operation string
	Min, Max  *Size // nil leaves the choice to the benchmark
	Factor    int   // from one size to the next; 0 leaves the choice to the benchmark
	Type      string
	Op        string
	Root      int
	Memory    string
	Fresh     bool          // write the source anew before each call
	Batches   int           // a row's time is the median of this many batches
	BatchTime time.Duration // how long a batch should last
	Rows      int           // of kv's table
}

// A benchmark is what an operation's name on the command line stands for.
type benchmark struct {
	ranks int // the only number of ranks that it runs on; 0 for any
	run   func(context.Context, *tutti.Comm, Config, *Report) error
}

// benchmarks lists those that are not a sweep of one of the operations.
var benchmarks = map[string]benchmark{
	"kv":      {run: runKV},
	"copy":    {ranks: 2, run: runCopy},
	"fifo":    {ranks: 1, run: runFifo},
	"channel": {ranks: 2, run: runChannel},
}

// Names returns the values that Config.Operation may have.
func Names() []string {
	var names []string
	for _, op := range operations {
		names = append(names, op.name)
	}
	return append(names, slices.Sorted(maps.Keys(benchmarks))...)
}

// Types returns the values that Config.Type may have, besides the names of nccl-tests.
func Types() []string { return namesOf(types) }

// Ops returns the values that Config.Op may have.
func Ops() []string { return namesOf(reductions) }

// Memories returns the values that Config.Memory may have.
func Memories() []string { return slices.Sorted(maps.Keys(memories)) }

// DefaultRanks returns how many ranks to start when the user names no number.
func (cfg Config) DefaultRanks() int { return cmp.Or(benchmarks[cfg.Operation].ranks, 2) }

// Check reports what is wrong with cfg for a job of so many ranks, local of which share this host.
func (cfg Config) Check(ranks, local int) error {
	if !slices.Contains(Names(), cfg.Operation) {
		return unknown("operation", cfg.Operation, Names())
	}
	if memories[cfg.Memory] == nil {
		return unknown("memory", cfg.Memory, Memories())
	}
	if _, _, err := cfg.arithmetic(); err != nil {
		return err
	}
	switch only := benchmarks[cfg.Operation].ranks; {
	case ranks < 1:
		return fmt.Errorf("-n is %d, but must be at least 1", ranks)
	case only != 0 && ranks != only:
		return fmt.Errorf("%s runs on %d ranks, not %d", cfg.Operation, only, ranks)
	case cfg.Operation == "pingpong" && ranks < 2:
		return errors.New("pingpong needs at least 2 ranks")
	case cfg.Root < 0 || cfg.Root >= ranks:
		return fmt.Errorf("--root is %d, but the ranks are 0 to %d", cfg.Root, ranks-1)
	case cfg.Batches < 1:
		return fmt.Errorf("--batches is %d, but must be at least 1", cfg.Batches)
	case cfg.BatchTime < 0:
		return fmt.Errorf("--batch-time is %v, but must not be negative", cfg.BatchTime)
	}
	return cmp.Or(cfg.checkKV(), cfg.checkSizes(local))
}

// Run measures on one rank. Rank 0 adds the rows to report, and fails if a value was wrong.
func Run(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) error {
	if err := cfg.Check(c.Size(), c.LocalSize()); err != nil {
		return err
	}
	report.silent = c.Rank() != 0
	run := runSweep
	if b, ok := benchmarks[cfg.Operation]; ok {
		run = b.run
	}
	if err := run(ctx, c, cfg, report); err != nil {
		return err
	}
	return report.finish()
}

var (
	types = []elem.Type{
		elem.Int8, elem.Uint8, elem.Int32, elem.Uint32, elem.Int64, elem.Uint64,
		elem.Float16, elem.BFloat16, elem.Float32, elem.Float64,
	}
	reductions = []elem.Op{elem.Sum, elem.Prod, elem.Min, elem.Max, elem.Avg}

	// ncclTypes are the names that nccl-tests gives to floats.
	ncclTypes = map[string]string{"half": "float16", "float": "float32", "double": "float64"}
)

// arithmetic returns the type and the reduction that cfg names.
func (cfg Config) arithmetic() (elem.Type, elem.Op, error) {
	t, err := pick("type", cmp.Or(ncclTypes[cfg.Type], cfg.Type), types)
	if err != nil {
		return 0, 0, err
	}
	op, err := pick("reduction", cfg.Op, reductions)
	return t, op, err
}

func pick[T fmt.Stringer](what, name string, choices []T) (T, error) {
	for _, choice := range choices {
		if strings.EqualFold(choice.String(), name) {
			return choice, nil
		}
	}
	var none T
	return none, unknown(what, name, namesOf(choices))
}

func namesOf[T fmt.Stringer](choices []T) (names []string) {
	for _, choice := range choices {
		names = append(names, strings.ToLower(choice.String()))
	}
	return names
}

func unknown(what, name string, good []string) error {
	return fmt.Errorf("unknown %s %q; choose one of %s", what, name, strings.Join(good, ", "))
}
