package table

// A Snapshot is a table's entries as they were when it was taken, while the table goes on. An entry is copied when it
// is read or, if that comes first, before it changes. It is for the goroutine that has the table.
type Snapshot struct {
	Pushes uint64
	table  *Table
	evict  int
}

// frozen is what a snapshot has yet to hand out of some records.
type frozen struct {
	count, next int
	copied      []uint64 // a bit for each record
	copies      []uint32
}

// Snapshot takes one. The table has one at a time, and is neither changed to other settings nor freed before its Close.
func (t *Table) Snapshot() *Snapshot {
	for _, s := range []*records{&t.rows, &t.candidates} {
		s.frozen = &frozen{count: s.count, copied: make([]uint64, (s.count+63)/64)}
	}
	return &Snapshot{t.pushes, t, t.config.Evict}
}

// Close ends the copying.
func (s *Snapshot) Close() { s.table.rows.frozen, s.table.candidates.frozen = nil, nil }

// Next yields about so many more bytes of the rows or the candidates, in no order, and reports whether any are left.
func (s *Snapshot) Next(candidates bool, bytes int, yield func(Entry)) (more bool) {
	all := s.table.recordsOf(candidates)
	f, words := all.frozen, max(bytes/4/all.words, 1)*all.words
	for ; len(f.copies) < words && f.next < f.count; f.next++ {
		all.preserveAt(f.next)
	}
	for ; words > 0 && len(f.copies) > 0; words -= all.words {
		rest := len(f.copies) - all.words
		r := record(f.copies[rest:])
		if age := uint32(s.Pushes) - r[stampAt]; s.evict == 0 || age < uint32(s.evict) {
			yield(Entry{r.id(), age, r[dataAt:]})
		}
		f.copies = f.copies[:rest]
	}
	return f.next < f.count || len(f.copies) > 0
}

// preserve must come before a record changes.
func (s *records) preserve(r record) {
	if s.frozen != nil {
		s.preserveFrozen(r)
	}
}

// preserveFrozen stays out of line, so that preserve does not.
//
//go:noinline
func (s *records) preserveFrozen(r record) { s.preserveAt(s.place(r.id())) }

func (s *records) preserveAt(i int) {
	if f := s.frozen; f != nil && i < f.count && f.copied[i/64]&(1<<(i%64)) == 0 {
		f.copied[i/64] |= 1 << (i % 64)
		f.copies = append(f.copies, s.at(i)...)
	}
}
