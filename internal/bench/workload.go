package bench

import (
	"context"
	"errors"
	"time"

	"github.com/tutti/tutti"
)

// A Workload is one rank's buffers for one operation at one size. All ranks call its methods together.
type Workload struct {
	comm        *tutti.Comm
	memory      Memory
	operation   *operation
	oracle      oracle
	op          tutti.Op
	rank, ranks int
	root        int
	fresh       bool
	inPlace     bool

	count    int // elements in a block
	dst, src tutti.Buffer
	owned    []tutti.Buffer
	messages [2]tutti.Message

	phase    int // how far the data is shifted; each writing differs from the last
	input    pattern
	expected []expectation
	wrong    int // what inspect last found

	fill, inspect func([]byte) // made once, so that writing and reading between calls allocate nothing
}

// An expectation says that some bytes of the result hold a pattern, from index first on at phase 0.
type expectation struct {
	from, to int
	pattern  pattern
	first    int
}

// NewWorkload prepares calls of cfg.Operation whose larger buffer has about size bytes.
func NewWorkload(c *tutti.Comm, memory Memory, cfg Config, size Size, inPlace bool) (*Workload, error) {
	return newWorkload(c, memory, cfg, size, inPlace, func(count int) int { return count })
}

// newWorkload lets vary change the elements in a block, if size gives any.
func newWorkload(c *tutti.Comm, memory Memory, cfg Config, size Size, inPlace bool, vary func(count int) int) (*Workload, error) {
	operation, err := findOperation(cfg.Operation)
	if err != nil {
		return nil, err
	}
	t, op, err := cfg.arithmetic()
	if err != nil {
		return nil, err
	}
	w := &Workload{
		comm: c, memory: memory, operation: operation, oracle: oracle{t, op}, op: tutti.Op(op),
		rank: c.Rank(), ranks: c.Size(), root: cfg.Root, fresh: cfg.Fresh, inPlace: inPlace,
	}
	w.input = w.oracle.input(w.rank)
	w.fill = func(b []byte) { w.input.fill(b, w.phase) }
	w.inspect = w.countWrong
	if count := operation.count(size, t.Size(), w.ranks); count > 0 {
		w.count = vary(count)
		w.expected = w.expectations()
	}
	if err := w.allocate(); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

// count returns the elements in a block. Only a size of zero gives none.
func (op *operation) count(size Size, elementSize, ranks int) int {
	if size == 0 || op.empty {
		return 0
	}
	return max(1, int(size)/elementSize/blocks(op.dstWide || op.srcWide, ranks))
}

func blocks(wide bool, ranks int) int {
	if wide {
		return ranks
	}
	return 1
}

// Bytes returns the size of the larger buffer.
func (w *Workload) Bytes() int { return max(w.dst.Len(), w.src.Len()) * w.oracle.typ.Size() }

func (w *Workload) allocate() (err error) {
	dstWide, srcWide := w.operation.dstWide, w.operation.srcWide
	if !w.inPlace {
		if w.dst, err = w.buffer(dstWide); err == nil {
			w.src, err = w.buffer(srcWide)
		}
		return err
	}
	whole, err := w.buffer(dstWide || srcWide)
	if err != nil {
		return err
	}
	w.dst, w.src = whole, whole
	if dstWide && !srcWide {
		w.src = whole.Slice(w.rank*w.count, (w.rank+1)*w.count)
	} else if srcWide && !dstWide {
		w.dst = whole.Slice(w.rank*w.count, (w.rank+1)*w.count)
	}
	return nil
}

func (w *Workload) buffer(wide bool) (tutti.Buffer, error) {
	b, err := w.memory.Alloc(w.count*blocks(wide, w.ranks), tutti.Type(w.oracle.typ))
	if err == nil {
		w.owned = append(w.owned, b)
	}
	return b, err
}

// Close frees the buffers.
func (w *Workload) Close() (err error) {
	for _, b := range w.owned {
		err = errors.Join(err, w.memory.Free(b))
	}
	w.owned, w.dst, w.src = nil, tutti.Buffer{}, tutti.Buffer{}
	return err
}

// A Batch is what one rank saw in a run of calls.
type Batch struct {
	Timed time.Duration // spent in the calls
	Wall  time.Duration // the same, with the writing and waiting between them
	Wrong int           // elements of the last result
}

// Batch makes so many calls to warm up, times as many, and checks what they leave. A shorter warm-up would time
// the waking: for some 5 ms after a Go process has slept, its runtime interrupts it every 70 µs.
func (w *Workload) Batch(ctx context.Context, calls int) (b Batch, err error) {
	if err := w.reset(); err != nil {
		return b, err
	}
	if _, err := w.run(ctx, calls); err != nil {
		return b, err
	}
	start := time.Now()
	if b.Timed, err = w.run(ctx, calls); err != nil {
		return b, err
	}
	b.Wall = time.Since(start)
	if w.inPlace && !w.fresh { // each call has overwritten the input of the next
		if err := w.reset(); err != nil {
			return b, err
		}
		if _, err := w.together(ctx, 1); err != nil {
			return b, err
		}
	}
	b.Wrong, err = w.check()
	return b, err
}

func (w *Workload) run(ctx context.Context, calls int) (total time.Duration, err error) {
	if !w.fresh {
		return w.together(ctx, calls)
	}
	for range calls {
		if err := w.write(); err != nil {
			return 0, err
		}
		took, err := w.together(ctx, 1)
		if err != nil {
			return 0, err
		}
		total += took
	}
	return total, nil
}

// together waits for all ranks, and times calls in a row.
func (w *Workload) together(ctx context.Context, calls int) (time.Duration, error) {
	if err := w.comm.Barrier(ctx); err != nil {
		return 0, err
	}
	if err := w.memory.Start(); err != nil {
		return 0, err
	}
	for range calls {
		if err := w.operation.call(ctx, w); err != nil {
			return 0, err
		}
	}
	return w.memory.Stop()
}

// reset spoils the result, so that a call which does nothing shows, and writes a new source.
func (w *Workload) reset() error {
	spoil := func(b []byte) {
		if len(b) > 0 {
			b[0] = 0xFF
		}
		for n := 1; n < len(b); n *= 2 {
			copy(b[n:], b[:n])
		}
	}
	if err := w.memory.Write(w.dst, spoil); err != nil {
		return err
	}
	return w.write()
}

func (w *Workload) write() error {
	w.phase++
	return w.memory.Write(w.src, w.fill)
}

// check counts the wrong elements of the result.
func (w *Workload) check() (wrong int, err error) {
	if len(w.expected) == 0 {
		return 0, nil
	}
	err = w.memory.Read(w.dst, w.inspect)
	return w.wrong, err
}

func (w *Workload) countWrong(result []byte) {
	w.wrong = 0
	for _, e := range w.expected {
		w.wrong += e.pattern.differences(result[e.from:e.to], e.first+w.phase)
	}
}

// expectations lists the blocks of this rank's result.
func (w *Workload) expectations() (list []expectation) {
	if w.operation.onlyRoot && w.rank != w.root {
		return nil
	}
	size := w.count * w.oracle.typ.Size()
	for block := range blocks(w.operation.dstWide, w.ranks) {
		var p pattern
		rank, srcBlock := w.operation.origin(w, block)
		switch rank {
		case noRank:
			continue
		case allRanks:
			p = w.oracle.reduced(0, w.ranks)
		default:
			p = w.oracle.input(rank)
		}
		list = append(list, expectation{block * size, (block + 1) * size, p, srcBlock * w.count})
	}
	return list
}
