//go:build linux

package main

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/testenv"
)

// Every program checks its own results, so a run that succeeds shows them right.
func TestEveryPeerRuns(t *testing.T) {
	if testing.Short() {
		t.Skip("starts many jobs")
	}
	if cpus, err := usableCores(); err != nil || len(cpus) < 2 {
		t.Skip("needs two cores")
	}
	testenv.Program(t, "cc")
	out, err := exec.CommandContext(t.Context(), testenv.Build(t, "internal/bench/compare"),
		"allreduce", "roundtrip", "tcp", "collectives", "memory", "--ranks=2", "--sizes=300K", "--data=fresh", "--runs=1", "--batch=0",
		"--openmpi", testenv.Conda(t, "openmpi"), "--mpich", testenv.Conda(t, "mpich")).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	const want = 2 + 2 + 1 + 10 + 1
	if rows := regexp.MustCompile(`(met|near bare C|missed\*\*) \|\n`).FindAll(out, -1); len(rows) != want {
		t.Errorf("got %d verdicts, want %d:\n%s", len(rows), want, out)
	}
}

func TestRatiosAreAgainstTheBestRival(t *testing.T) {
	var out strings.Builder
	r := &run{options: &options{}, out: &out, verdicts: map[verdict]int{}}
	s := suites()[0]
	s.tables = s.tables[:1]
	times := func(tutti, bare float64) map[*peer][]float64 {
		return map[*peer][]float64{
			openMPIShared[0]: {90, 90, 90}, openMPIShared[1]: {30, 60, 120}, mpich[0]: {70, 70, 70},
			barePrivate[0]: {bare, bare, bare}, tuttiGo: {tutti, tutti, tutti},
		}
	}
	r.printSuite(s, 2, []result{
		{order{size: 8}, times(40, 10)},
		{order{size: bench.MiB}, times(40, 29)},
		{order{size: bench.MiB, fresh: 1}, times(40, 35)},
		{order{size: bench.MiB, fresh: 1}, times(40, 34)},
	})
	want := `
### All-reduce, Go slices (2 ranks on 2 cores)

|  size |      data | Open MPI | MPICH | bare C | tutti | ratio |     range | target |             |
| ----: | --------: | -------: | ----: | -----: | ----: | ----: | --------: | -----: | ----------: |
|   8 B | unchanged |     60.0 |  70.0 |   10.0 |  40.0 |  1.50 | 0.75–3.00 |    1.2 |         met |
| 1 MiB | unchanged |     60.0 |  70.0 |   29.0 |  40.0 |  1.50 | 0.75–3.00 |      2 |  **missed** |
| 1 MiB |     fresh |     60.0 |  70.0 |   35.0 |  40.0 |  1.50 | 0.75–3.00 |      2 | near bare C |
| 1 MiB |     fresh |     60.0 |  70.0 |   34.0 |  40.0 |  1.50 | 0.75–3.00 |      2 |  **missed** |
`
	if out.String() != want {
		t.Errorf("got%s\nwant%s", &out, want)
	}
}
