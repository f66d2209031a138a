package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/client"
	"github.com/tutti/tutti/internal/kv/table"
	"github.com/tutti/tutti/kvstore"
)

// The table's shape, and the ids of one call.
const (
	rowWidth = 16
	rowBatch = 4096
)

// A kvRun measures a synchronous store whose optimizer is SGD at rate 1.
type kvRun struct {
	comm   *tutti.Comm
	store  *kvstore.Store
	cfg    Config
	report *Report
}

// runKV times a dense push-and-pull of each size, and then making, pushing and pulling the rows of a table.
func runKV(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) (err error) {
	store, err := kvstore.Open(ctx, c, kvstore.Config{Optimizer: kvstore.SGD(1)})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	r := kvRun{c, store, cfg, report}
	for _, size := range cfg.sizes(4*KiB, 16*MiB, 8) {
		if err := r.dense(ctx, max(int(size)/4, 1)); err != nil {
			return err
		}
	}
	if cfg.Rows == 0 {
		return nil
	}
	return r.sparse(ctx)
}

func (cfg Config) checkKV() error {
	switch {
	case cfg.Operation != "kv":
	case cfg.Rows < 0 || cfg.Rows >= stride:
		return fmt.Errorf("--rows is %d, but must be 0 to %d", cfg.Rows, stride-1)
	case cfg.Type != "float32" || cfg.Op != "sum" || cfg.Memory != "go" || cfg.Fresh:
		return errors.New("kv sums float32 in Go's memory; leave out -d, -o, --memory and --fresh")
	}
	return nil
}

// add reports a call in which each worker moves so many elements, in each direction that the call has.
func (r kvRun) add(call string, count int, us float64, wrong int, rows int) {
	r.report.Add(Row{
		Operation: "kv", Ranks: r.comm.Size(), Bytes: 4 * count, Count: count, Type: "float32", Op: "sum",
		Result: NewResult(4*count, us, 1, wrong), Transport: client.Inside(r.store).Transport(),
		Extra: []Field{{"call", call}, {"servers", client.Inside(r.store).Servers()}, {"rows_per_s", int(float64(rows*r.comm.Size()) / us * 1e6)}},
	})
}

// timed times calls of step, which all workers begin together.
func (r kvRun) timed(ctx context.Context, calls int, step func() error) (b Batch, err error) {
	err = r.comm.Barrier(ctx)
	start := time.Now()
	for i := 0; i < calls && err == nil; i++ {
		err = step()
	}
	b.Timed = time.Since(start)
	b.Wall = b.Timed
	return b, err
}

func (r kvRun) dense(ctx context.Context, count int) error {
	const period = 251
	key, value, gradient := fmt.Sprint("dense ", count), make([]float32, count), make([]float32, count)
	for i := range gradient {
		gradient[i] = float32(i % period)
	}
	if err := r.store.Init(ctx, key, tutti.Of(value)); err != nil {
		return err
	}
	var want [period]float32
	if err := r.store.Pull(ctx, key, tutti.Of(value)); err != nil { // two sizes may round to one count
		return err
	}
	copy(want[:], value)
	us, wrong, err := measure(ctx, r.comm, r.cfg, func(ctx context.Context, calls int) (Batch, error) {
		b, err := r.timed(ctx, calls, func() error { return r.store.PushPull(ctx, key, tutti.Of(value), tutti.Of(gradient)) })
		for range calls {
			for i := range want {
				want[i] -= float32(i * r.comm.Size())
			}
		}
		for i, x := range value {
			if x != want[i%period] {
				b.Wrong++
			}
		}
		return b, err
	})
	if err == nil {
		r.add("push_pull", count, us, wrong, 0)
	}
	return err
}

// stride is a prime. Rows are made in one order, and visited in strides, so each visit is a cache miss.
const stride = 2_654_435_761

// A tour deals the places 0, 1, 2 and so on out to the workers' batches.
type tour struct {
	kvRun
	step int
	done int // places, of all workers
	ids  [rowBatch]uint64
}

// next returns this worker's next ids, and the place of the first.
func (t *tour) next() (ids []uint64, first int) {
	first = t.done + t.comm.Rank()*rowBatch
	row, step := first%t.cfg.Rows*t.step%t.cfg.Rows, t.step%t.cfg.Rows
	for i := range t.ids {
		t.ids[i] = table.Mix(uint64(row))
		if row += step; row >= t.cfg.Rows {
			row -= t.cfg.Rows
		}
	}
	t.done += t.comm.Size() * rowBatch
	return t.ids[:], first
}

func (r kvRun) sparse(ctx context.Context) error {
	const key = "table"
	if err := r.store.InitTable(ctx, key, kvstore.Table{Width: rowWidth}); err != nil {
		return err
	}
	making, pushing, pulling := &tour{kvRun: r, step: 1}, &tour{kvRun: r, step: stride}, &tour{kvRun: r, step: stride}
	rows, ones := make([]float32, rowBatch*rowWidth), slices.Repeat([]float32{1}, rowBatch*rowWidth)
	var first int
	pull := func(t *tour) func() error {
		return func() error {
			var ids []uint64
			ids, first = t.next()
			return r.store.PullRows(ctx, key, ids, tutti.Of(rows))
		}
	}
	// check counts the wrong elements of the latest pull. Each visit of the pushing tour has taken 1 off a row.
	check := func(b Batch, err error) (Batch, error) {
		for i, x := range rows {
			if visits := (pushing.done - (first+i/rowWidth)%r.cfg.Rows + r.cfg.Rows - 1) / r.cfg.Rows; x != -float32(visits) {
				b.Wrong++
			}
		}
		return b, err
	}

	calls := (r.cfg.Rows + rowBatch*r.comm.Size() - 1) / (rowBatch * r.comm.Size())
	b, err := check(r.timed(ctx, calls, pull(making)))
	if err == nil {
		b, err = joinRanks(ctx, r.comm, b)
	}
	if err != nil {
		return err
	}
	r.add("make_rows", len(rows), b.Microseconds(calls), b.Wrong, rowBatch)

	us, _, err := measure(ctx, r.comm, r.cfg, func(ctx context.Context, calls int) (Batch, error) {
		return r.timed(ctx, calls, func() error {
			ids, _ := pushing.next()
			return r.store.PushRows(ctx, key, ids, tutti.Of(ones))
		})
	})
	if err != nil {
		return err
	}
	r.add("push_rows", len(rows), us, 0, rowBatch) // the pulls check them

	us, wrong, err := measure(ctx, r.comm, r.cfg, func(ctx context.Context, calls int) (Batch, error) {
		return check(r.timed(ctx, calls, pull(pulling)))
	})
	if err != nil {
		return err
	}
	r.add("pull_rows", len(rows), us, wrong, rowBatch)
	stats, err := r.store.Stats(ctx, key)
	r.report.Note(fmt.Sprintf("The table has %d rows of %d bytes in %.1f MiB", stats.Rows, 4*rowWidth, float64(stats.Bytes)/(1<<20)))
	return err
}
