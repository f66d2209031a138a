//go:build linux

package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/bench"
)

func TestHeadlineReadsWhatIsPrinted(t *testing.T) {
	var out strings.Builder
	r := &run{options: &options{}, out: &out}
	times := func(us float64) map[*peer][]float64 {
		return map[*peer][]float64{openMPIUCX[0]: {6 * us}, mpich[0]: {8 * us}, tuttiGo: {4 * us}, tuttiAlloc: {2 * us}}
	}
	r.printSuite(suites()[2], 2, []result{
		{order{size: 8}, times(0.125)}, {order{size: 8, data: fresh}, times(7)}, {order{size: bench.MiB}, times(500)},
	})
	rows, ratios, err := headline(strings.ReplaceAll(out.String(), "\n", "\r\n"), "unchanged")
	if want := "[[buffers 8 B 1 MiB] [Go slices 1.50 1.50] [`Alloc` 3.00 3.00]]"; err != nil || fmt.Sprint(ratios) != want {
		t.Fatalf("got %v and %v, want %s", ratios, err, want)
	}
	var points []string
	for _, row := range rows {
		points = append(points, fmt.Sprint(row.Extra[0].Value, ": ", row.Bytes, " ", row.Time))
	}
	if want := []string{
		"the best MPI: 8 0.75", "tutti, Go slices: 8 0.5", "the best MPI: 1048576 3000", "tutti, Go slices: 1048576 2000",
		"tutti, Alloc: 8 0.25", "tutti, Alloc: 1048576 1000",
	}; !slices.Equal(points, want) {
		t.Errorf("got %q, want %q", points, want)
	}
	r.printSuite(suites()[0], 2, []result{{order{size: bench.MiB, data: training}, times(1)}})
	_, ratios, err = headline(out.String(), "training")
	if want := "[[buffers 1 MiB] [Go slices 1.50] [`Alloc` 3.00]]"; err != nil || fmt.Sprint(ratios) != want {
		t.Errorf("got %v and %v, want %s", ratios, err, want)
	}
	if _, _, err := headline("", "fresh"); err == nil || !strings.Contains(err.Error(), "make compare ARGS=allreduce") {
		t.Errorf("no input gives %v", err)
	}
}
