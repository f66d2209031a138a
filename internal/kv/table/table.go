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
	made      uint64

	// A record's stamp is the number of the latest push that had its id.
	rows       records // the value, then the optimizer's state
	candidates records // of ids that are not admitted yet: how often they were pushed

	merger merger
	due    [stretch]row // found, and yet to be changed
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
	return t.rows.count, t.Bytes()
}

// Bytes returns what the table takes, with what has expired and is yet to be swept away.
func (t *Table) Bytes() int { return t.rows.bytes(0) + t.candidates.bytes(0) }

// Made returns how many rows have been made so far.
func (t *Table) Made() uint64 { return t.made }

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

// absent reports whether r, which a search has returned, is none that counts.
func (t *Table) absent(r record) bool { return r == nil || t.expired(r) }

// renew gives an id whose row r is absent one with its first value and state.
func (t *Table) renew(id uint64, r record) (_ record, err error) {
	if r == nil {
		if r, err = t.rows.add(id); err != nil {
			return nil, err
		}
	}
	t.made++
	t.rows.preserve(r)
	r[stampAt] = uint32(t.pushes)
	t.config.first(r.data()[:t.config.Width], id)
	clear(r.data()[t.config.Width:])
	return r, nil
}

// Pull writes the rows of ids to dst; for an id that has none, its first value. With create set, and no
// admission, such ids get a row. If dst has room for it, each row is followed by its optimizer's state;
// with no dst, it only makes the rows.
func (t *Table) Pull(dst []float32, ids []uint64, create bool) (err error) {
	width := len(dst) / max(len(ids), 1)
	for n, r := range t.rows.each(ids) {
		to := dst[n*width:][:width]
		if t.absent(r) && (!create || t.config.Admit > 1) {
			t.config.first(to[:t.config.Width], ids[n])
			clear(to[t.config.Width:])
			continue
		} else if t.absent(r) {
			if r, err = t.renew(ids[n], r); err != nil {
				return err
			}
		}
		copy(to, r.data())
	}
	return nil
}

// Set gives ids the values and the optimizer's state in b.
func (t *Table) Set(b Batch) (err error) {
	for n, r := range t.rows.each(b.IDs) {
		if r == nil {
			if r, err = t.rows.add(b.IDs[n]); err != nil {
				return err
			}
		}
		r[stampAt] = uint32(t.pushes)
		copy(r.data(), b.Rows[n*len(r.data()):])
	}
	return nil
}

// admit counts so many pushes of an id that has no row, and reports whether it is to get one.
func (t *Table) admit(id uint64, times uint32) (admitted bool, err error) {
	if t.config.Admit <= 1 {
		return true, nil
	}
	candidate := t.candidates.find(id)
	if !t.absent(candidate) {
		times += candidate[dataAt]
	}
	if int(times) >= t.config.Admit {
		return true, nil // its count expires before its row can
	}
	if candidate == nil {
		if candidate, err = t.candidates.add(id); err != nil {
			return false, err
		}
	}
	t.candidates.preserve(candidate)
	candidate[stampAt], candidate[dataAt] = uint32(t.pushes+1), times
	return false, nil
}

// Push takes one step of the optimizer, at the given rate, on each row in batches, with the sum of its
// gradients. It may overwrite those.
func (t *Table) Push(rate float64, batches ...Batch) error {
	return t.update(t.config.Width, batches, optimizer.NewStep[float32](t.optimizer, t.pushes+1, rate).Apply)
}

// Subtract is Push for a worker that has taken the steps on its own copy. For each of its distinct ids, b has
// what is to be taken off the row, and then the optimizer's new state.
func (t *Table) Subtract(b Batch) error {
	return t.update(t.rows.words-dataAt, []Batch{b}, func(rows ...row) {
		for _, r := range rows {
			for i := range r.Value {
				r.Value[i] -= r.Gradient[i]
			}
			copy(r.State, r.Gradient[len(r.Value):])
		}
	})
}

type row = optimizer.Run[float32]

// update counts a push, and calls change with its rows, a stretch at a time. Each has the sum of its parts as Gradient.
func (t *Table) update(width int, batches []Batch, change func(...row)) error {
	t.merger.Merge(width, batches...)
	due := 0
	for n, r := range t.rows.each(t.merger.IDs) {
		if t.absent(r) {
			admitted, err := t.admit(t.merger.IDs[n], t.merger.firsts[n].times)
			if admitted {
				r, err = t.renew(t.merger.IDs[n], r)
			}
			if err != nil {
				return err
			} else if !admitted {
				continue
			}
		}
		t.rows.preserve(r)
		r[stampAt] = uint32(t.pushes + 1)
		data, next := r.data(), &t.due[due]
		next.Value, next.State, next.Gradient = data[:t.config.Width], data[t.config.Width:], t.merger.firsts[n].in(batches, width)
		if due++; due == stretch {
			change(t.due[:]...)
			due = 0
		}
	}
	change(t.due[:due]...)
	clear(t.due[:])
	// Sweeping four times in a row's life keeps a quarter more rows than are alive, at most.
	if t.pushes++; t.pushes-t.swept > uint64(t.config.Evict/4) {
		t.sweep()
	}
	return nil
}
