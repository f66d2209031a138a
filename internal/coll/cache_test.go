package coll

import (
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
)

func TestChangingCountsPushNoOtherPlanOut(t *testing.T) {
	r := NewRunner(Team{Layout: plan.NewLayout([]int{0, 1}, plan.TCP), Channel: func(int) *p2p.Channel { return new(p2p.Channel) }})
	even := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Count: 5}
	first := r.planFor(&even, false)
	for n := range maxWeight {
		uneven := plan.Request{Operation: plan.AllGather, Type: elem.Float32, Uneven: true, Counts: []int{n, 1}}
		if got := r.planFor(&uneven, false).request.Counts[0]; got != n {
			t.Fatalf("the plan for %d elements is one for %d", n, got)
		}
	}
	if r.planFor(&even, false) != first || r.cache.weight > 3*first.weight() {
		t.Errorf("the cache has grown to a weight of %d, or has lost the first plan", r.cache.weight)
	}
}
