// Package verify proves that the plans of all ranks make a correct collective.
//
// It trusts nothing of how they were built. First it checks each list alone: every step stays inside
// its buffers, and waits for each earlier step that it conflicts with, so all schedules that the
// engine may take have one outcome. Then it runs one schedule, with nothing buffered, on symbols in
// place of numbers, and compares what each rank ends with to the operation's definition.
package verify

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/plan"
)

// Plans returns the first fault of plans, where plans[i] is rank i's part of requests[i]. If ordered,
// a reduction must be the left-to-right chain from rank 0 to the last.
func Plans(requests []plan.Request, plans []*plan.Plan, ordered bool) error {
	j := &job{terms: newTerms(len(plans))}
	return j.verify(requests, plans, ordered)
}

// SameOrder verifies two sets of plans for the same requests, and that they combine the operands of each
// element in the same order, so that their results have the same bits.
func SameOrder(requests []plan.Request, first, second []*plan.Plan) error {
	terms := newTerms(len(requests))
	a, b := &job{terms: terms}, &job{terms: terms}
	if err := cmp.Or(a.verify(requests, first, false), b.verify(requests, second, false)); err != nil {
		return err
	}
	for id, r := range a.ranks {
		if !slices.Equal(r.result, b.ranks[id].result) {
			return fmt.Errorf("rank %d: %s and %s reduce in different orders", id, first[0].Algorithm, second[0].Algorithm)
		}
	}
	return nil
}

func (j *job) verify(requests []plan.Request, plans []*plan.Plan, ordered bool) error {
	for id, p := range plans {
		r := newRank(id, len(plans), requests[id], p)
		j.ranks = append(j.ranks, r)
		if p.Algorithm != plans[0].Algorithm {
			return fmt.Errorf("rank %d runs %s, and rank 0 runs %s", id, p.Algorithm, plans[0].Algorithm)
		}
		if err := r.checkList(); err != nil {
			return err
		}
	}
	if err := j.match(); err != nil {
		return err
	}
	if err := j.run(); err != nil {
		return err
	}
	return j.checkResults(ordered)
}

// A job is the state of all ranks.
type job struct {
	ranks []*rank
	terms *terms
}

// A rank is one plan, and its memory.
type rank struct {
	plan.Request
	*plan.Plan
	id, n int

	buffers [plan.Scratch + 1]extent // where each space lies in memory
	memory  memory
	result  []run // what Dst holds in the end

	states            []state // for each step
	started, complete int     // lengths of prefixes of the list
}

// An extent is the bytes [from, to) of a rank's memory.
type extent struct{ from, to int }

func (e extent) overlaps(o extent) bool { return max(e.from, o.from) < min(e.to, o.to) }

func newRank(id, n int, request plan.Request, p *plan.Plan) *rank {
	r := &rank{Request: request, Plan: p, id: id, n: n, states: make([]state, len(p.Steps))}
	size := r.width(false)
	src, dst := r.lengths()
	srcAt, dstAt := 0, src
	if r.InPlace && src > 0 && dst > 0 {
		dstAt = 0
		switch r.Operation {
		case plan.AllGather, plan.Gather:
			srcAt = r.offset(r.Counts, id)
		case plan.ReduceScatter, plan.Scatter:
			dstAt = r.offset(r.Counts, id)
		}
	}
	r.buffers[plan.Src] = extent{srcAt * size, (srcAt + src) * size}
	r.buffers[plan.Dst] = extent{dstAt * size, (dstAt + dst) * size}
	r.buffers[plan.Scratch] = extent{(src + dst) * size, (src+dst)*size + p.Scratch}

	input := r.buffers[plan.Src]
	if r.Operation == plan.Broadcast && id == r.Root {
		input = r.buffers[plan.Dst]
	}
	r.memory.write(input.from, size, []run{{count: (input.to - input.from) / size, term: id}})
	return r
}

// width returns the bytes of an element.
func (r *rank) width(wide bool) int {
	if wide {
		return r.Type.Partial(r.Op).Size()
	}
	return max(r.Type.Size(), 1)
}

// offset returns where the block of a rank starts, if the blocks have these counts.
func (r *rank) offset(counts []int, rank int) int {
	if len(counts) == 0 {
		return rank * r.Count
	}
	sum := 0
	for _, count := range counts[:rank] {
		sum += count
	}
	return sum
}

func (r *rank) block(counts []int, rank int) int {
	if len(counts) == 0 {
		return r.Count
	}
	return counts[rank]
}

// lengths returns the elements of Src and Dst.
func (r *rank) lengths() (src, dst int) {
	own, all := r.block(r.Counts, r.id), r.offset(r.Counts, r.n)
	atRoot := func(count int) int {
		if r.id == r.Root {
			return count
		}
		return 0
	}
	switch r.Operation {
	case plan.Broadcast:
		return 0, r.Count
	case plan.AllReduce:
		return r.Count, r.Count
	case plan.Reduce:
		return r.Count, atRoot(r.Count)
	case plan.ReduceScatter:
		return all, own
	case plan.AllGather:
		return own, all
	case plan.AllToAll:
		return all, r.offset(r.RecvCounts, r.n)
	case plan.Gather:
		return own, atRoot(all)
	case plan.Scatter:
		return atRoot(all), own
	}
	return 0, 0
}

// extent returns the memory of count elements at p.
func (r *rank) extent(p plan.Place, count int) extent {
	from := r.buffers[p.Space].from + p.Offset
	return extent{from, from + count*r.width(p.Wide)}
}

func (r *rank) faultf(step int, format string, args ...any) error {
	return fmt.Errorf("rank %d, step %d: %w", r.id, step, fmt.Errorf(format, args...))
}
