package coll

import (
	"slices"

	"github.com/tutti/tutti/internal/plan"
)

// A cachedPlan is a plan, the request that it is for, and what follows from the two.
type cachedPlan struct {
	*plan.Plan
	request  plan.Request
	sizes    [2]int // of an element, and of a wide one
	pairwise bool
	fusible  bool
}

// A cache keeps a team's plans, so that a repeated call allocates nothing. An uneven call has one entry, whatever its
// counts: they tend to change with each step, and must not push the others out.
type cache struct {
	plans map[uint64]*cachedPlan
	steps int
}

// maxCachedSteps holds the cache to a few MiB. When it is full, it starts afresh.
const maxCachedSteps = 1 << 15

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// get returns the plan for a call. If unfused, that is the one which gives a fusion's bits.
func (c *cache) get(r *Runner, call *plan.Request, unfused bool) *cachedPlan {
	key := uint64(call.Operation) | uint64(call.Type)<<4 | uint64(call.Op)<<9 |
		bit(call.Uneven)<<13 | bit(call.InPlace)<<14 | bit(unfused)<<15 | uint64(call.Root)<<16
	if !call.Uneven {
		key |= uint64(call.Count) << 34 // above any root; a count that does not fit is told apart below
	}
	p := c.plans[key]
	if p != nil && p.request.Count == call.Count &&
		(!call.Uneven || slices.Equal(call.Counts, p.request.Counts) && slices.Equal(call.RecvCounts, p.request.RecvCounts)) {
		return p
	}
	if p != nil {
		c.steps -= p.weight()
	}
	p = build(r, call, unfused)
	if c.steps += p.weight(); c.plans == nil || c.steps > maxCachedSteps {
		c.plans, c.steps = map[uint64]*cachedPlan{}, p.weight()
	}
	c.plans[key] = p
	return p
}

func (p *cachedPlan) weight() int { return len(p.Steps) + 4 }

func build(r *Runner, call *plan.Request, unfused bool) *cachedPlan {
	own := *call
	own.Counts, own.RecvCounts = slices.Clone(call.Counts), slices.Clone(call.RecvCounts)
	policy := r.Policy
	if unfused {
		policy.Force = plan.TwoShot
	}
	p := &cachedPlan{Plan: plan.Build(own, r.Layout, r.Rank, policy), request: own, pairwise: own.Pairwise()}
	p.sizes = [2]int{own.Type.Size(), own.Type.Partial(own.Op).Size()}
	p.fusible = !unfused && r.fuses(p)
	return p
}
