//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/bench"
)

// mostGrowth is the aim for the time of ten times the work.
const mostGrowth = 12

// scaling times each task at n and at 10 n, on two ranks.
func (r *run) scaling() error {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	rows := [][]string{{"work", "N", "N: ms", "10 N: ms", "µs each", "growth"}}
	for _, task := range tasks {
		if !selected(r.Ops, task.name) {
			continue
		}
		n := cmp.Or(r.Count, task.n)
		row := []string{task.title, fmt.Sprint(n)}
		if need := 10*n*task.files + 100; uint64(need) > files.Max {
			rows = append(rows, append(row, "", fmt.Sprintf("needs `ulimit -n %d`", need), "", ""))
			continue
		}
		few, many, err := r.timeTask(task.name, n)
		if err != nil {
			return err
		}
		rows = append(rows, append(row, r.growthCells(task, n, few, many)...))
	}
	if len(rows) > 1 {
		r.printTable(fmt.Sprintf("Ten times the work (2 ranks on 2 cores; the aim is a growth of at most %d)", mostGrowth), rows)
	}
	return nil
}

// timeTask returns the milliseconds of runs at n and at 10 n, which take turns until the time is up.
func (r *run) timeTask(name string, n int) (few, many []float64, err error) {
	t, err := r.start(tuttiGo, 2, r.cpusFor(2, 0))
	if err != nil {
		return nil, nil, err
	}
	defer t.stop()
	t.patience = r.Limit
	for start := time.Now(); len(many) == 0 || len(many) < r.Runs && time.Since(start) < r.Limit; {
		times, o := &few, order{operation: name, calls: n}
		if len(few) > len(many) {
			times, o.calls = &many, 10*n
		}
		b, err := t.batch(o)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			t.terminate()
			return few, nil, nil
		} else if err != nil {
			return nil, nil, err
		}
		*times = append(*times, b.Timed.Seconds()*1e3)
	}
	return few, many, nil
}

func (r *run) growthCells(task task, n int, few, many []float64) []string {
	if many == nil {
		late := r.judge(fmt.Sprintf("over %v", r.Limit), false)
		if few == nil {
			return []string{late, "", "", ""}
		}
		return []string{median(few), late, "", ""}
	}
	ms := bench.Median(many)
	took, growth := median(many), ms/bench.Median(few)
	if task.aim > 0 {
		took = r.judge(took, ms < task.aim.Seconds()*1e3)
	}
	return []string{median(few), took, median([]float64{ms * 1e3 / float64(10*n)}), r.judge(fmt.Sprintf("%.1f", growth), growth <= mostGrowth)}
}
