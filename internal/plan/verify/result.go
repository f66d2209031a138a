package verify

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/plan"
)

// checkResults compares each rank's Dst with the definition of the operation.
func (j *job) checkResults(ordered bool) error {
	for _, r := range j.ranks {
		_, count := r.lengths()
		got, err := r.read(plan.Place{Space: plan.Dst}, count)
		switch {
		case err != nil:
			err = errors.New("a part of its result is never written")
		case r.Operation == plan.Barrier:
			if missing := j.terms.firstMissing(r.heardAfter(len(r.Steps))); missing < r.n {
				err = fmt.Errorf("it may leave before rank %d has come", missing)
			}
		case r.Op != 0:
			err = j.checkReduced(r, got, ordered)
		case !slices.Equal(got, j.wanted(r)):
			err = errors.New("its result has the wrong elements")
		}
		r.result = got
		if err == nil && r.Operation == plan.AllReduce && !slices.Equal(got, j.ranks[0].result) {
			err = errors.New("it reduces in another order than rank 0, so their bits may differ")
		}
		if err != nil {
			return fmt.Errorf("rank %d: %w", r.id, err)
		}
	}
	return nil
}

func (j *job) checkReduced(r *rank, got []run, ordered bool) error {
	index := 0
	if r.Operation == plan.ReduceScatter {
		index = r.offset(r.Counts, r.id)
	}
	for _, part := range got {
		switch {
		case !part.final:
			return fmt.Errorf("element %d of its result has had no final fold", index)
		case part.index != index:
			return fmt.Errorf("its result has element %d in place of %d", part.index, index)
		case ordered && !j.terms.all[part.term].chain:
			return fmt.Errorf("element %d of its result is not reduced in rank order", index)
		}
		index += part.count
	}
	return nil
}

// wanted returns what r must end with, in an operation that only moves elements.
func (j *job) wanted(r *rank) []run {
	var runs []run
	add := func(from *rank, index, count int) {
		if count > 0 {
			runs = append(runs, run{count: count, term: from.id, index: index})
		}
	}
	for _, from := range j.ranks {
		switch op := r.Operation; {
		case op == plan.Broadcast && from.id == r.Root:
			add(from, 0, r.Count)
		case op == plan.AllGather, op == plan.Gather && r.id == r.Root:
			add(from, 0, from.block(from.Counts, from.id))
		case op == plan.AllToAll, op == plan.Scatter && from.id == r.Root:
			add(from, from.offset(from.Counts, r.id), from.block(from.Counts, r.id))
		}
	}
	return runs
}
