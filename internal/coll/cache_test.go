package coll

import (
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
)

func unlinkedRunner() *Runner {
	return NewRunner(Team{Layout: plan.NewLayout([]int{0, 1}, plan.TCP), Channel: func(int) *p2p.Channel { return new(p2p.Channel) }})
}

func TestACycleOfLengthsFindsItsPlans(t *testing.T) {
	for lengths, least := range map[int]int{4000: 4000, 6000: 3000} { // the second are more than fit
		r, plans, found := unlinkedRunner(), make([]*Plan, lengths), 0
		for range 3 {
			found = 0
			for n := range plans {
				p := r.planFor(&plan.Request{Operation: plan.AllGather, Type: elem.Float32, Count: n + 1}, false)
				if p.request.Count != n+1 {
					t.Fatalf("the plan for %d elements is one for %d", n+1, p.request.Count)
				} else if p == plans[n] {
					found++
				}
				plans[n] = p
			}
		}
		if found < least || r.cache.weight > maxWeight {
			t.Errorf("%d of %d calls found their plan, in a cache of weight %d", found, lengths, r.cache.weight)
		}
	}
}

func TestChangingCountsPushNoOtherPlanOut(t *testing.T) {
	r := unlinkedRunner()
	even := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Count: 5}
	first := r.planFor(&even, false)
	for n := range maxWeight {
		uneven := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Uneven: true, Counts: []int{n, 1}}
		if got := r.planFor(&uneven, false).request.Counts[0]; got != n {
			t.Fatalf("the plan for %d elements is one for %d", n, got)
		}
	}
	if r.planFor(&even, false) != first || r.cache.plans != 2 {
		t.Errorf("the cache has %d plans, or has lost the first", r.cache.plans)
	}
}
