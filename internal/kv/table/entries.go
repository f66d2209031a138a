package table

import (
	"fmt"
	"iter"

	"github.com/tutti/tutti/internal/kv/optimizer"
)

// An Entry is all that a table knows of one id.
type Entry struct {
	ID   uint64
	Age  uint32   // the table's pushes since the latest that had the id
	Data []uint32 // the bits of its value and then of its state; of a candidate, how often it was pushed
}

// Pushes returns how many steps the table has taken.
func (t *Table) Pushes() uint64 { return t.pushes }

// Resume sets that number in a table that is still empty.
func (t *Table) Resume(pushes uint64) { t.pushes, t.swept = pushes, pushes }

func (t *Table) recordsOf(candidates bool) *records {
	if candidates {
		return &t.candidates
	}
	return &t.rows
}

// Entries yields the rows or, with candidates set, the ids that await admission. Their Data is the table's
// own memory.
func (t *Table) Entries(candidates bool) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		s := t.recordsOf(candidates)
		for i := range s.count {
			r := s.at(i)
			if t.expired(r) || candidates && !t.absent(t.rows.find(r.id())) {
				continue
			}
			if !yield(Entry{r.id(), t.age(r), r[dataAt:]}) {
				return
			}
		}
	}
}

// Put adds a row or a candidate, whatever the table's Limit. Data that is too short is filled with zeros.
func (t *Table) Put(e Entry, candidate bool) error {
	s := t.recordsOf(candidate)
	if s.find(e.ID) != nil {
		return fmt.Errorf("id %d is there twice", e.ID)
	}
	r, err := s.add(e.ID)
	if err != nil {
		return err
	}
	r[stampAt] = uint32(t.pushes) - e.Age
	clear(r[dataAt+copy(r[dataAt:], e.Data):])
	return nil
}

// Change returns the table under other settings, with the same Width, and takes the place of t. If o
// cannot go on from the old optimizer's state, it starts afresh. After an error, t is as it was.
func (t *Table) Change(c Config, o optimizer.Optimizer) (*Table, error) {
	if o.Continues(t.optimizer) {
		t.sweep()
		t.config, t.optimizer, t.swept = c, o, t.pushes-1 // a shorter Evict may have expired more
		return t, nil
	}
	next := New(c, o)
	next.swept--
	for _, candidates := range []bool{false, true} {
		for e := range t.Entries(candidates) {
			e.Data = e.Data[:min(len(e.Data), c.Width)]
			if err := next.Put(e, candidates); err != nil {
				next.Free()
				return nil, err
			}
		}
	}
	t.Free()
	return next, nil
}
