// Package table keeps rows of floats by 64-bit ids, with their optimizer's state, outside Go's heap.
//
// What a pull returns depends on the pushes alone: not on other pulls, on when memory is swept, or on
// which other ids share the table. So a table may be split over any number of servers.
package table

import (
	"fmt"

	"github.com/tutti/tutti/internal/kv/optimizer"
)

// A Table is for one goroutine at a time. Its memory is returned only by Free.
type Table struct {
	config    Config
	optimizer optimizer.Optimizer
	pushes    uint64
	swept     uint64 // pushes, at the latest sweep

	// A record's stamp is the number of the latest push that had its id.
	rows       records // the value, then the optimizer's state
	candidates records // of ids that are not admitted yet: how often they were pushed

	merger  Merger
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

func (t *Table) reserve(rows, candidates int) error {
	if limit := t.config.Limit; rows+candidates > 0 && limit > 0 && t.rows.bytes(rows)+t.candidates.bytes(candidates) > limit {
		return fmt.Errorf("%w: %d rows and %d new ids are over the table's Limit of %d bytes; raise it, set Evict, or use more servers",
			ErrFull, t.rows.count, rows+candidates, limit)
	}
	if err := t.rows.reserve(rows); err != nil {
		return err
	}
	return t.candidates.reserve(candidates)
}

// renew gives r its first value and state.
func (t *Table) renew(r record) {
	r[stampAt] = uint32(t.pushes)
	t.config.first(r.data()[:t.config.Width], r.id())
	clear(r.data()[t.config.Width:])
}

// Pull writes the rows of ids to dst; for an id that has none, its first value. With create set, and no
// admission, such ids get a row. After an error, none has.
func (t *Table) Pull(dst []float32, ids []uint64, create bool) error {
	width := t.config.Width
	t.found, t.missing = t.rows.findAll(t.found, ids), t.missing[:0]
	create = create && t.config.Admit <= 1
	for n, i := range t.found {
		row := dst[n*width:][:width]
		if i >= 0 && !t.expired(t.rows.at(i)) {
			copy(row, t.rows.at(i).data())
			continue
		}
		if t.config.first(row, ids[n]); create {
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

// Set gives distinct ids the values in b, and leaves their optimizer's state as it is.
func (t *Table) Set(b Batch) error {
	if err := t.reserve(len(b.IDs), 0); err != nil {
		return err
	}
	for n, id := range b.IDs {
		r := t.row(id, t.rows.find(id))
		r[stampAt] = uint32(t.pushes)
		copy(r.data(), b.Rows[n*t.config.Width:][:t.config.Width])
	}
	return nil
}

// Reserve makes sure that a Push of batches will find room, unless the table changes before.
func (t *Table) Reserve(batches ...Batch) error {
	t.merger.Merge(0, batches...)
	return t.prepare()
}

// prepare looks up the merged ids, and reserves room for all that pushing them would add.
func (t *Table) prepare() error {
	for {
		t.found = t.rows.findAll(t.found, t.merger.IDs)
		rows, candidates := 0, 0
		for n, i := range t.found {
			if i >= 0 && (t.config.Admit <= 1 || !t.expired(t.rows.at(i))) {
				continue
			}
			switch times, candidate := t.times(n); {
			case times >= t.config.Admit && i < 0:
				rows++
			case times < t.config.Admit && candidate == nil:
				candidates++
			}
		}
		if err := t.reserve(rows, candidates); err == nil || !t.sweep() {
			return err
		}
	}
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
	width := t.config.Width
	t.merger.Merge(width, batches...)
	if err := t.prepare(); err != nil {
		return err
	}
	step := optimizer.NewStep[float32](t.optimizer, t.pushes+1, rate)
	for n, i := range t.found {
		if t.config.Admit > 1 && (i < 0 || t.expired(t.rows.at(i))) && !t.admit(n) {
			continue
		}
		r := t.row(t.merger.IDs[n], i)
		r[stampAt] = uint32(t.pushes + 1)
		data := r.data()
		step.Apply(data[:width], data[width:], t.merger.Rows[n*width:])
	}
	// Sweeping four times in a row's life keeps a quarter more rows than are alive, at most.
	if t.pushes++; t.pushes-t.swept > uint64(t.config.Evict/4) {
		t.sweep()
	}
	return nil
}
