package bench

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
)

// slowCall ends a sweep that was given no largest size, so that it takes seconds on any network.
const slowCall = 50 * time.Millisecond

// runSweep measures one operation at growing sizes.
func runSweep(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) (err error) {
	operation, err := findOperation(cfg.Operation)
	if err != nil {
		return err
	}
	t, _, err := cfg.arithmetic()
	if err != nil {
		return err
	}
	memory, err := OpenMemory(c, cfg.Memory)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, memory.Close()) }()

	last := -1
	sizes := cfg.sizes(8, 64*MiB, 2)
	for i, size := range sizes {
		count := operation.count(size, t.Size(), c.Size())
		if count == last {
			continue
		}
		last = count
		row, err := measureRow(ctx, c, memory, cfg, operation, size)
		if err != nil {
			return err
		}
		report.Add(row)
		if cfg.Max == nil && row.Time > float64(slowCall.Microseconds()) && i+1 < len(sizes) && !operation.empty {
			report.Note(fmt.Sprintf("Stopped where a call takes over %v; -e sets the largest size.", slowCall))
			break
		}
	}
	return nil
}

func measureRow(ctx context.Context, c *tutti.Comm, memory Memory, cfg Config, operation *operation, size Size) (Row, error) {
	row, err := measureForm(ctx, c, memory, cfg, size, false)
	if err != nil {
		return row, err
	}
	if operation.inPlace {
		other, err := measureForm(ctx, c, memory, cfg, size, true)
		if err != nil {
			return row, err
		}
		row.InPlace = &other.Result
	}
	if a, ok := memory.(annotator); ok {
		err = a.Annotate(&row)
	}
	return row, err
}

// measureForm measures calls that are in place, or calls that are not.
func measureForm(ctx context.Context, c *tutti.Comm, memory Memory, cfg Config, size Size, inPlace bool) (row Row, err error) {
	w, err := NewWorkload(c, memory, cfg, size, inPlace)
	if err != nil {
		return row, err
	}
	defer func() { err = errors.Join(err, w.Close()) }()

	row = w.row(cfg)
	us, wrong, err := measure(ctx, c, cfg, func(ctx context.Context, calls int) (Batch, error) {
		b, err := w.Batch(ctx, calls)
		if w.operation.inPlace { // the others are not collectives with a choice of algorithms
			row.Algorithm = string(bridge.Engine(c).LastAlgorithm())
		}
		return b, err
	})
	row.Transport = bridge.Engine(c).Transport()
	row.Result = NewResult(row.Bytes, us, w.operation.busFactor(w.ranks), wrong)
	return row, err
}

// row describes w's calls.
func (w *Workload) row(cfg Config) Row {
	row := Row{
		Operation: cfg.Operation, Ranks: w.ranks, Bytes: w.Bytes(), Count: w.count,
		Type: w.oracle.typ.String(), Memory: cfg.Memory, Data: "unchanged",
	}
	if w.fresh {
		row.Data = "fresh"
	}
	if w.operation.reduces {
		row.Op = strings.ToLower(w.oracle.op.String())
	}
	if w.operation.rooted {
		row.Root = &w.root
	}
	return row
}
