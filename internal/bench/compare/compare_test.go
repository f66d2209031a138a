//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/testenv"
)

// build returns the program, or skips a test that cannot run it.
func build(t *testing.T) string {
	if testing.Short() {
		t.Skip("starts many jobs")
	}
	if cpus, err := usableCores(); err != nil || len(cpus) < 2 {
		t.Skip("needs two cores")
	}
	return testenv.Build(t, "internal/bench/compare")
}

// compare runs the shortest batches, and returns the output, in which so many figures must have been judged.
// Every program checks its own results, so a run that succeeds shows them right.
func compare(t *testing.T, program string, figures int, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), program, append(args, "--runs=1", "--batch=0")...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	var met, missed int
	_, summary, _ := strings.Cut(string(out), "Aims: ")
	if _, err := fmt.Sscanf(summary, "%d met, %d missed", &met, &missed); err != nil || met+missed != figures {
		t.Errorf("got %d figures, want %d:\n%s", met+missed, figures, out)
	}
	return string(out)
}

func TestEveryPeerRuns(t *testing.T) {
	program := build(t)
	testenv.Program(t, "cc")
	compare(t, program, 2*11+2+2+1+10+1,
		"training", "allreduce", "roundtrip", "tcp", "collectives", "memory", "--ranks=2", "--sizes=300K", "--data=fresh",
		"--openmpi", testenv.Conda(t, "openmpi"), "--mpich", testenv.Conda(t, "mpich"))
}

func TestBaselineGetsAColumnAndEachRankAProfile(t *testing.T) {
	program, dir := build(t), t.TempDir()
	out := compare(t, program, 0, "training", "--ops=all_reduce", "--sizes=8", "--peers=tutti,tutti-baseline", "--baseline", program, "--profile", dir)
	if rows := readTable(out, suites()[0].tables[0].title); len(rows) != 1 || rows[0]["baseline"] == "" || rows[0]["tutti"] == "" {
		t.Errorf("want one row with both times:\n%s", out)
	}
	for _, name := range []string{"tutti.0.pprof", "tutti.1.pprof", "tutti-baseline.0.pprof"} {
		if profile, err := os.ReadFile(filepath.Join(dir, name)); len(profile) == 0 {
			t.Errorf("%s is empty: %v", name, err)
		}
	}
}

func TestEveryCallerRuns(t *testing.T) {
	program, dir := build(t), t.TempDir()
	testenv.Program(t, "cc")
	if out, err := exec.CommandContext(t.Context(), testenv.Program(t, "make"), "-C", testenv.Path(t, "."), "lib", "BUILD="+dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	out := compare(t, program, 5, "callers", "--tutti", dir)
	for _, table := range callerTables {
		if rows := readTable(out, table.title+" of 8 B, by caller"); len(rows) != len(table.callers) {
			t.Errorf("%s has %d rows, want %d:\n%s", table.title, len(rows), len(table.callers), out)
		}
	}
}

func TestTheParameterServerRuns(t *testing.T) {
	program, dir := build(t), t.TempDir()
	if err := os.Symlink(testenv.Build(t, "cmd/tutti"), filepath.Join(dir, "tutti")); err != nil {
		t.Fatal(err)
	}
	compare(t, program, 6, "kv", "--sizes=300K", "--peers=tutti,tutti-kv,tutti-kv-replicas,kv-bare", "--tutti", dir)
}

func TestEveryTaskRuns(t *testing.T) {
	compare(t, build(t), len(tasks)+1, "scaling", "--count=10", "--limit=2m")
}

func TestScalingGoesOnPastARowThatTakesTooLong(t *testing.T) {
	out := compare(t, build(t), 2, "scaling", "--ops=waiting,split", "--limit=1ns")
	if strings.Count(out, "**over 1ns**") != 2 {
		t.Errorf("want two rows that ran out of time:\n%s", out)
	}
}

func TestTasksCountWrongMessages(t *testing.T) {
	const n = 20
	err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		if c.Rank() == 0 {
			values := sequence(1, n)
			values[3], values[4] = values[4], values[3]
			return c.Exchange(ctx, nil, shuffled(values, 1))
		}
		wrong, err := exchangeShuffled(ctx, c, n)
		if wrong != 2 {
			t.Errorf("two swapped messages count as %d wrong values", wrong)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestRatiosAreAgainstTheBestRival(t *testing.T) {
	var out strings.Builder
	r := &run{options: &options{}, out: &out}
	s := suites()[0]
	s.tables = s.tables[:1]
	times := map[*peer][]float64{
		openMPIShared[0]: {90, 90, 90}, openMPIShared[1]: {30, 60, 120}, mpich[0]: {70, 70, 70}, tuttiGo: {40, 40, 40},
	}
	r.printSuite(s, 2, []result{{order{size: 8, data: training}, times}, {order{size: bench.MiB, data: training}, times}})
	want := `
### All-reduce in training, Go slices (2 ranks on 2 cores)

|  size | best MPI | tutti |    ratio |     range | aim |
| ----: | -------: | ----: | -------: | --------: | --: |
|   8 B |     60.0 |  40.0 |     1.50 | 0.75–3.00 | 1.1 |
| 1 MiB |     60.0 |  40.0 | **1.50** | 0.75–3.00 |   2 |
`
	if out.String() != want {
		t.Errorf("got%s\nwant%s", &out, want)
	}
}

// readTable undoes printTable. It returns each row's cells, by the names of their columns.
func readTable(output, title string) (rows []map[string]string) {
	_, text, _ := strings.Cut(output, "### "+title+" (")
	text, _, _ = strings.Cut(text, "###")
	var head []string
	for line := range strings.Lines(text) {
		switch cells := strings.Split(line, "|"); {
		case len(cells) == 1 || strings.Contains(line, "-:"):
		case head == nil:
			head = cells
		default:
			row := map[string]string{}
			for i := range min(len(head), len(cells)) {
				row[strings.TrimSpace(head[i])] = strings.TrimSpace(cells[i])
			}
			rows = append(rows, row)
		}
	}
	return rows
}
