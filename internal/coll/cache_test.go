package coll

import (
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

func TestChangingCountsPushNoOtherPlanOut(t *testing.T) {
	r := NewRunner(Team{Layout: plan.NewLayout([]int{0, 1}, plan.TCP)})
	even := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Count: 5}
	first := r.cache.get(r, &even, false)
	for n := range maxCachedSteps {
		uneven := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Uneven: true, Counts: []int{n, 1}}
		if got := r.cache.get(r, &uneven, false).request.Counts[0]; got != n {
			t.Fatalf("the plan for %d elements is one for %d", n, got)
		}
	}
	if r.cache.get(r, &even, false) != first || len(r.cache.plans) != 2 {
		t.Errorf("the cache has %d plans, or has lost the first", len(r.cache.plans))
	}
}
