package verify

import (
	"errors"
	"fmt"
	"math/big"
)

// terms numbers expression trees, such that equal trees, and so equal bits, have equal numbers.
// Term i, for i below the number of ranks, is rank i's input.
type terms struct {
	ranks int
	all   []term
	sums  map[[2]int]int
}

type term struct {
	ranks *big.Int // the set of contributions
	count int
	chain bool // it is ((0 + 1) + 2) + ...
}

func newTerms(ranks int) *terms {
	t := &terms{ranks: ranks, sums: map[[2]int]int{}}
	for rank := range ranks {
		t.all = append(t.all, term{only(rank), 1, rank == 0})
	}
	return t
}

func only(rank int) *big.Int { return new(big.Int).SetBit(new(big.Int), rank, 1) }

// sum returns the term left + right.
func (t *terms) sum(left, right int) (int, error) {
	if known, ok := t.sums[[2]int{left, right}]; ok {
		return known, nil
	}
	a, b := t.all[left], t.all[right]
	if both := new(big.Int).And(a.ranks, b.ranks); both.Sign() != 0 {
		return 0, fmt.Errorf("counts rank %d twice", both.TrailingZeroBits())
	}
	isNext := right == a.count && right < t.ranks
	t.all = append(t.all, term{new(big.Int).Or(a.ranks, b.ranks), a.count + b.count, a.chain && isNext})
	t.sums[[2]int{left, right}] = len(t.all) - 1
	return len(t.all) - 1, nil
}

// fold reduces equally long operands from left to right. It uses them up.
func (t *terms) fold(operands [][]run, final bool) ([]run, error) {
	var result []run
	for len(operands[0]) > 0 {
		out := operands[0][0]
		for _, runs := range operands {
			out.count = min(out.count, runs[0].count)
		}
		for i, runs := range operands {
			in := runs[0]
			var err error
			switch {
			case in.final:
				err = errors.New("folds a result that was final already")
			case in.index != out.index:
				err = fmt.Errorf("combines element %d with element %d", out.index, in.index)
			case i > 0:
				out.term, err = t.sum(out.term, in.term)
			}
			if err != nil {
				return nil, err
			}
			if runs[0] = in.skip(out.count); runs[0].count == 0 {
				operands[i] = runs[1:]
			}
		}
		if out.final = final; final && t.all[out.term].count < t.ranks {
			return nil, fmt.Errorf("is final, but lacks rank %d", t.firstMissing(t.all[out.term].ranks))
		}
		result = extend(result, out)
	}
	return result, nil
}

func (t *terms) firstMissing(ranks *big.Int) int {
	rank := 0
	for ranks.Bit(rank) == 1 {
		rank++
	}
	return rank
}
