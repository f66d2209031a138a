package verify

import (
	"errors"
	"slices"
	"sort"
)

// A run is count symbolic elements: term, evaluated at the input elements index, index+1 and so on.
type run struct {
	count int
	term  int
	index int
	final bool // a Final fold has made it
}

// skip returns r without its first count elements.
func (r run) skip(count int) run {
	r.count, r.index = r.count-count, r.index+count
	return r
}

// extend appends r to runs, as part of the last if it continues that.
func extend(runs []run, r run) []run {
	if n := len(runs); n > 0 {
		if last := &runs[n-1]; last.term == r.term && last.final == r.final && last.index+last.count == r.index {
			last.count += r.count
			return runs
		}
	}
	return append(runs, r)
}

// A cell is a run in memory.
type cell struct {
	run
	from, width int // bytes
}

func (c cell) to() int { return c.from + c.count*c.width }

// memory is the cells that have been written, sorted and disjoint.
type memory []cell

// find returns the first cell that ends after the byte at.
func (m memory) find(at int) int {
	return sort.Search(len(m), func(i int) bool { return m[i].to() > at })
}

func (m memory) read(from, width, count int) ([]run, error) {
	var runs []run
	for i := m.find(from); count > 0; i++ {
		if i == len(m) || m[i].from > from {
			return nil, errors.New("reads memory that nothing has written")
		}
		if m[i].width != width || (from-m[i].from)%width != 0 {
			return nil, errors.New("reads elements at another width than they were written")
		}
		r := m[i].skip((from - m[i].from) / width)
		r.count = min(r.count, count)
		runs = extend(runs, r)
		from, count = from+r.count*width, count-r.count
	}
	return runs, nil
}

func (m *memory) write(from, width int, runs []run) {
	var cells []cell
	to := from
	for _, r := range runs {
		cells = append(cells, cell{r, to, width})
		to += r.count * width
	}
	if to == from {
		return
	}
	first, end := m.find(from), m.find(to)
	if first < len(*m) {
		head := (*m)[first]
		if head.count = (from - head.from) / head.width; head.count > 0 {
			cells = slices.Insert(cells, 0, head)
		}
	}
	if end < len(*m) && (*m)[end].from < to {
		tail := (*m)[end]
		lost := (to - tail.from + tail.width - 1) / tail.width
		if tail.run, tail.from = tail.skip(lost), tail.from+lost*tail.width; tail.count > 0 {
			cells = append(cells, tail)
		}
		end++
	}
	*m = slices.Replace(*m, first, end, cells...)
}
