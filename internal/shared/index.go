package shared

import "slices"

// An index finds segments by address. It is a B-tree whose nodes are replaced and never changed, so readers need no
// lock, and a change copies one node of each level. Up to maxEntries segments, it is one sorted list.
//
// Nodes are not merged, but an empty one goes.
type index []entry

// An entry has a segment in a leaf, and a node otherwise.
type entry struct {
	start   uintptr // the lowest address in either
	segment *Segment
	below   *index
}

const maxEntries = 32

// after returns the place of the first entry that starts after addr.
func (x index) after(addr uintptr) int {
	low, high := 0, len(x) // sort.Search would cost a call for each probe
	for low < high {
		if middle := int(uint(low+high) / 2); x[middle].start > addr {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low
}

// find returns the last segment that starts at or before addr, or nil.
func (x *index) find(addr uintptr) *Segment {
	for x != nil {
		i := x.after(addr)
		if i == 0 {
			break
		}
		e := &(*x)[i-1]
		if x = e.below; x == nil {
			return e.segment
		}
	}
	return nil
}

// with returns an index that also has s. The empty index is nil.
func (x *index) with(s *Segment) *index {
	if x == nil {
		return &index{{start: s.start, segment: s}}
	}
	return x.insert(s).above().root()
}

// without returns one that lacks s, which x has.
func (x *index) without(s *Segment) *index { return x.remove(s).root() }

func (x index) insert(s *Segment) index {
	i := x.after(s.start)
	if x[0].below == nil {
		return slices.Concat(x[:i], index{{start: s.start, segment: s}}, x[i:])
	}
	i = max(i-1, 0)
	return slices.Concat(x[:i], x[i].below.insert(s).above(), x[i+1:])
}

func (x index) remove(s *Segment) index {
	i := x.after(s.start) - 1
	if x[i].below == nil {
		return slices.Concat(x[:i], x[i+1:])
	}
	return slices.Concat(x[:i], x[i].below.remove(s).above(), x[i+1:])
}

// above returns the entries for a node in its parent: none if it is empty, and two if it has to be split.
func (x index) above() index {
	switch half := len(x) / 2; {
	case len(x) == 0:
		return nil
	case len(x) > maxEntries:
		return append(x[:half].above(), x[half:].above()...)
	}
	return index{{start: x[0].start, below: &x}}
}

// root drops the levels at the top that offer no choice.
func (x index) root() *index {
	switch {
	case len(x) == 0:
		return nil
	case len(x) == 1 && x[0].below != nil:
		return x[0].below.root()
	}
	return &x
}
