package plan

import "slices"

// A span is the elements [from, to) of a buffer.
type span struct{ from, to int }

func (s span) len() int { return s.to - s.from }

// within returns s as counted from the start of outer.
func (s span) within(outer span) span { return span{s.from - outer.from, s.to - outer.from} }

// blocks is a span that is cut into n parts.
type blocks struct {
	whole  span
	n      int
	starts []int // n+1 offsets; or nil, and then
	each   int   // a part has so many elements,
	spare  int   // and so many parts, evenly spread,
	grain  int   // have this many more
}

// evenBlocks cuts whole into n parts that are as equal as multiples of grain allow.
func evenBlocks(whole span, n, grain int) blocks {
	if n == 1 {
		return blocks{whole: whole, n: 1, each: whole.len()}
	}
	grains := ceilDiv(whole.len(), grain)
	return blocks{whole: whole, n: n, each: grains / n * grain, spare: grains % n, grain: grain}
}

// listedBlocks returns parts with these counts. It keeps their offsets in room, which it grows if need be.
func listedBlocks(counts []int, room *[]int) blocks {
	starts := append(slices.Grow((*room)[:0], len(counts)+1), 0)
	for i, count := range counts {
		starts = append(starts, starts[i]+count)
	}
	*room = starts
	return blocks{whole: span{0, starts[len(counts)]}, n: len(counts), starts: starts}
}

func (p blocks) start(i int) int {
	if p.starts != nil {
		return p.starts[i]
	}
	start := p.whole.from + i*p.each
	if p.spare > 0 {
		start += ceilDiv(p.spare*i, p.n) * p.grain
	}
	return min(start, p.whole.to)
}

// at returns part i.
func (p blocks) at(i int) span { return p.between(i, i+1) }

// between returns the parts [from, to) together.
func (p blocks) between(from, to int) span { return span{p.start(from), p.start(to)} }

// around returns the count parts from part i on, where part 0 follows the last: those up to the
// end, and those after it.
func (p blocks) around(i, count int) [2]span {
	i = mod(i, p.n)
	return [2]span{p.between(i, min(i+count, p.n)), p.between(0, max(i+count-p.n, 0))}
}

// longest returns the elements of the longest part.
func (p blocks) longest() int {
	longest := p.at(0).len()
	for i := 1; i < len(p.starts); i++ {
		longest = max(longest, p.starts[i]-p.starts[i-1])
	}
	return longest
}

// A region is a run of elements in a rank's memory.
type region struct {
	Place
	count int
	size  int // bytes of an element
}

func (r region) bytes() int { return r.count * r.size }

// part returns the elements s of r.
func (r region) part(s span) region {
	r.Offset += s.from * r.size
	r.count = s.len()
	return r
}

// operand returns r as an input of a Fold.
func (r region) operand() Operand { return Operand{Peer: Local, Place: r.Place} }

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// mod returns a modulo n, which is never negative. Plans for many ranks would spend most of their
// time on a division here, and a is never far out.
func mod(a, n int) int {
	for a < 0 {
		a += n
	}
	for a >= n {
		a -= n
	}
	return a
}
