// Package table keeps rows of floats by 64-bit ids, with their optimizer's state, outside Go's heap.
//
// What a pull returns depends on the pushes alone: not on other pulls, on when memory is swept, or on
// which other ids share the table. So a table may be split over any number of servers.
package table

import "github.com/tutti/tutti/internal/kv/optimizer"

// A Table is for one goroutine at a time. Its memory is returned only by Free. Its Limit is kept by asking for a
// Promise before each call that may add rows; the calls themselves fail only if the host has no memory.
type Table struct {
	config    Config
	optimizer optimizer.Optimizer
	pushes    uint64
	swept     uint64 // pushes, at the latest sweep

	// A record's stamp is the number of the latest push that had its id.
	rows       records // the value, then the optimizer's state
	candidates records // of ids that are not admitted yet: how often they were pushed

	merger  merger
	found   []int
	missing []uint64
}

// New returns an empty table. Its arguments have been checked.
func New(c Config, o optimizer.Optimizer) *Table {
	return &Table{config: c, optimizer: o, rows: newRecords(c.Width + o.StateLen(c.Width)), candidates: newRecords(1)}
}

// Free returns the table's memory, and leaves it empty.
func (t *Table) Free() {
	t.rows.free()
	t.candidates.free()
}

// Clear removes all rows, and keeps their memory.
func (t *Table) Clear() {
	t.rows.count = 0
	clear(t.rows.slots)
}

// Usage returns the number of rows, and the bytes that the table takes.
func (t *Table) Usage() (rows, bytes int) {
	t.sweep()
	return t.rows.count, t.rows.bytes(0) + t.candidates.bytes(0)
}

func (t *Table) age(r record) uint32 { return uint32(t.pushes) - r[stampAt] }

// expired reports whether r counts as absent, though it may not have been swept away yet.
func (t *Table) expired(r record) bool {
	return t.config.Evict > 0 && t.age(r) >= uint32(t.config.Evict)
}

// sweep removes the records that have expired, and reports whether there were any.
func (t *Table) sweep() bool {
	if t.config.Evict == 0 || t.swept == t.pushes {
		return false
	}
	before := t.rows.count + t.candidates.count
	t.swept = t.pushes
	t.rows.remove(t.expired)
	t.candidates.remove(t.expired)
	return t.rows.count+t.candidates.count < before
}

// renew gives r its first value and state.
func (t *Table) renew(r record) {
	r[stampAt] = uint32(t.pushes)
	t.config.first(r.data()[:t.config.Width], r.id())
	clear(r.data()[t.config.Width:])
}

// Pull writes the rows of ids to dst; for an id that has none, its first value. With create set, and no
// admission, such ids get a row. If dst has room for it, each row is followed by its optimizer's state.
func (t *Table) Pull(dst []float32, ids []uint64, create bool) error {
	width := len(dst) / max(len(ids), 1)
	t.found, t.missing = t.rows.findAll(t.found, ids), t.missing[:0]
	create = create && t.config.Admit <= 1
	for n, i := range t.found {
		row := dst[n*width:][:width]
		if i >= 0 && !t.expired(t.rows.at(i)) {
			copy(row, t.rows.at(i).data())
			continue
		}
		clear(row[t.config.Width:])
		if t.config.first(row[:t.config.Width], ids[n]); create {
			t.missing = append(t.missing, ids[n])
		}
	}
	if len(t.missing) == 0 {
		return nil
	}
	t.merger.Merge(0, Batch{IDs: t.missing})
	if err := t.prepare(); err != nil {
		return err
	}
	for n, id := range t.merger.IDs {
		t.row(id, t.found[n])
	}
	return nil
}

// Set gives distinct ids the values and the optimizer's state in b.
func (t *Table) Set(b Batch) error {
	if err := t.rows.reserve(len(b.IDs)); err != nil {
		return err
	}
	for n, id := range b.IDs {
		r := t.row(id, t.rows.find(id))
		r[stampAt] = uint32(t.pushes)
		copy(r.data(), b.Rows[n*len(r.data()):])
	}
	return nil
}

// prepare looks up the merged ids, and makes room for all that they may add.
func (t *Table) prepare() error {
	need := t.need()
	if err := t.rows.reserve(need.rows); err != nil {
		return err
	}
	return t.candidates.reserve(need.candidates)
}

// need looks up the merged ids, and returns the most that they may add. With admission, an id may get a row or a
// count, depending on the pushes that come first.
func (t *Table) need() (need Room) {
	t.found = t.rows.findAll(t.found, t.merger.IDs)
	for n, i := range t.found {
		if i < 0 {
			need.rows++
		}
		if t.config.Admit > 1 && (i < 0 || t.expired(t.rows.at(i))) && t.candidates.find(t.merger.IDs[n]) < 0 {
			need.candidates++
		}
	}
	return need
}

// times returns how often the nth merged id has been pushed, these times included, and its record among
// the candidates, if it has one.
func (t *Table) times(n int) (times int, candidate record) {
	times = int(t.merger.Times[n])
	if i := t.candidates.find(t.merger.IDs[n]); i >= 0 {
		if candidate = t.candidates.at(i); !t.expired(candidate) {
			times += int(candidate[dataAt])
		}
	}
	return times, candidate
}

// admit counts the nth merged id, which has no row, and reports whether it is to get one.
func (t *Table) admit(n int) bool {
	times, candidate := t.times(n)
	if times >= t.config.Admit {
		return true // its count expires before its row can
	}
	if candidate == nil {
		candidate = t.candidates.add(t.merger.IDs[n])
	}
	candidate[stampAt], candidate[dataAt] = uint32(t.pushes+1), uint32(times)
	return false
}

// row returns id's row, which was found at i, and makes or renews it if need be.
func (t *Table) row(id uint64, i int) record {
	if i < 0 {
		r := t.rows.add(id)
		t.renew(r)
		return r
	}
	r := t.rows.at(i)
	if t.expired(r) {
		t.renew(r)
	}
	return r
}

// Push takes one step of the optimizer, at the given rate, on each row in batches, with the sum of its
// gradients. After an error, no row has changed.
func (t *Table) Push(rate float64, batches ...Batch) error {
	width, step := t.config.Width, optimizer.NewStep[float32](t.optimizer, t.pushes+1, rate)
	return t.update(width, batches, func(data, gradient []float32) { step.Apply(data[:width], data[width:], gradient) })
}

// Subtract is Push for a worker that has taken the steps on its own copy. For each of its distinct ids, b has
// what is to be taken off the row, and then the optimizer's new state.
func (t *Table) Subtract(b Batch) error {
	width := t.config.Width
	return t.update(t.rows.words-dataAt, []Batch{b}, func(data, move []float32) {
		for i := range width {
			data[i] -= move[i]
		}
		copy(data[width:], move[width:])
	})
}

// update counts a push, and calls change with the data of each row in it, and the sum of its parts.
func (t *Table) update(width int, batches []Batch, change func(data, sum []float32)) error {
	t.merger.Merge(width, batches...)
	if err := t.prepare(); err != nil {
		return err
	}
	for n, i := range t.found {
		if t.config.Admit > 1 && (i < 0 || t.expired(t.rows.at(i))) && !t.admit(n) {
			continue
		}
		r := t.row(t.merger.IDs[n], i)
		r[stampAt] = uint32(t.pushes + 1)
		change(r.data(), t.merger.Rows[n*width:][:width])
	}
	// Sweeping four times in a row's life keeps a quarter more rows than are alive, at most.
	if t.pushes++; t.pushes-t.swept > uint64(t.config.Evict/4) {
		t.sweep()
	}
	return nil
}
