//go:build linux

// Command compare times tutti, Open MPI and MPICH in one run and by one method, and
// prints the ratios as Markdown tables. `make compare` runs it; docs/internals/benchmarks.md gives the method.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/tutti/tutti/internal/bench"
)

type options struct {
	Suites []string      `arg:"" optional:"" help:"Any of ${suites}. Without one, all run."`
	Sizes  []bench.Size  `help:"Sizes in place of a suite's own, such as 8,64K."`
	Ops    []string      `help:"Only these operations, such as all_reduce,pingpong."`
	Ranks  []int         `help:"Only these numbers of ranks."`
	Data   []string      `default:"unchanged,fresh" enum:"unchanged,fresh" help:"Whether the loops on one buffer write it before each call."`
	Peers  []string      `help:"Only the programs that match one of these patterns, such as 'tutti*,mpich'."`
	Runs   int           `default:"7" help:"Batches of each program at each size."`
	Batch  time.Duration `default:"10ms" help:"How long a batch should last."`
	Each   bool          `help:"Also list each program's time, where a column shows the best of several."`
	CPUs   []int         `name:"cpus" help:"Processors to pin ranks to, in turn. The default is one of each usable core."`

	Count int           `placeholder:"N" help:"The smaller amount of work in scaling, in place of each row's own."`
	Limit time.Duration `default:"10s" help:"How long a run of scaling may take. A row starts no more runs after so long."`

	Baseline string `type:"existingfile" placeholder:"FILE" help:"Another build of this program. Its tutti takes turns too, and gets a column."`
	Profile  string `type:"existingdir" placeholder:"DIR" help:"Where each of tutti's ranks in Go leaves a CPU profile, as PROGRAM.RANK.pprof."`

	Tutti   string `placeholder:"DIR" help:"Where make lib has put tutti's lib and include."`
	OpenMPI string `name:"openmpi" placeholder:"DIR" help:"Where Open MPI is installed."`
	MPICH   string `name:"mpich" placeholder:"DIR" help:"Where MPICH is installed."`
	PyTorch string `name:"pytorch" placeholder:"DIR" help:"Where a Python with PyTorch is installed. It must find the package tutti."`
	TorchFT string `name:"torchft" placeholder:"DIR" help:"Where a Python with torchft is installed."`
}

func main() {
	var cli struct {
		Run    options         `cmd:"" default:"withargs" help:"Compare."`
		Worker workerCommand   `cmd:"" hidden:""`
		KV     kvWorkerCommand `cmd:"" hidden:"" name:"kv-worker"`
		Bare   kvBareCommand   `cmd:"" hidden:"" name:"kv-bare"`
		Pin    pinCommand      `cmd:"" hidden:""`
	}
	command := kong.Parse(&cli, kong.Name("compare"), kong.Vars{"suites": strings.Join(suiteNames(), ", ")})
	command.FatalIfErrorf(command.Run())
}

// Validate is called by kong.
func (o *options) Validate() error {
	for _, name := range o.Suites {
		if !slices.Contains(suiteNames(), name) {
			return fmt.Errorf("unknown suite %q; choose among %s", name, strings.Join(suiteNames(), ", "))
		}
	}
	if o.Runs < 1 {
		return errors.New("--runs must be at least 1")
	}
	if o.Count < 0 || o.Limit <= 0 {
		return errors.New("--count and --limit must be positive")
	}
	for _, size := range o.Sizes {
		if size < 4 || size > bench.GiB {
			return fmt.Errorf("--sizes has %v, but each must be from 4 B to 1 GiB", size)
		}
	}
	return nil
}

func (o *options) Run() (err error) {
	if len(o.CPUs) == 0 {
		if o.CPUs, err = usableCores(); err != nil {
			return err
		}
	}
	if len(o.CPUs) < 2 {
		return errors.New("a comparison needs two cores")
	}
	r := &run{options: o, out: os.Stdout, built: map[string]bool{}}
	if r.self, err = os.Executable(); err != nil {
		return err
	}
	if r.dir, err = os.MkdirTemp("", "compare"); err != nil {
		return err
	}
	defer os.RemoveAll(r.dir)
	return r.all()
}

// A run is one comparison.
type run struct {
	*options
	out    io.Writer
	self   string          // this program, which is also tutti's timing program
	dir    string          // for sockets and compiled programs
	built  map[string]bool // by path
	tables int

	met, missed int // aims
}

func (r *run) all() error {
	r.printMachine()
	for _, s := range suites() {
		if selected(r.Suites, s.name) {
			if err := r.suite(s); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}
	for _, c := range costs {
		if selected(r.Suites, c.name) && (r.wants(tuttiGo) || c.name == "torch" || c.name == "recovery") {
			if err := c.measure(r); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	if r.tables == 0 {
		return errors.New("the flags leave nothing to measure")
	}
	fmt.Fprintf(r.out, "\nAims: %d met, %d missed.\n", r.met, r.missed)
	return nil
}

// selected reports whether a flag's list lets a value through. An empty list lets all.
func selected[T comparable](list []T, value T) bool {
	return len(list) == 0 || slices.Contains(list, value)
}

// sizesOr returns the sizes that the flags name, or else a suite's own.
func (r *run) sizesOr(own ...bench.Size) []bench.Size {
	if len(r.Sizes) > 0 {
		return r.Sizes
	}
	return own
}

func (r *run) wants(p *peer) bool {
	return len(r.Peers) == 0 || slices.ContainsFunc(r.Peers, func(pattern string) bool {
		ok, _ := path.Match(pattern, p.name) // a malformed pattern matches nothing
		return ok
	})
}
