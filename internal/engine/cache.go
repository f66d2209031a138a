package engine

import (
	"slices"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// A cachedPlan is a plan, the request that it is for, and what the engine derives from it.
type cachedPlan struct {
	*plan.Plan
	request plan.Request
	busy    bool        // it does more than send to, or receive from, one peer
	fusible bool        // it may be done in one pass, if all buffers are mapped
	trayed  bool        // or else by way of a tray
	share   int         // and each rank then reduces so many bytes
	quick   []quickStep // nil unless it can run express
	longest int         // its longest message, in bytes
}

// planKey is a request without its lists.
type planKey struct {
	count, root     int
	operation       plan.Operation
	typ             elem.Type
	op              elem.Op
	uneven, inPlace bool
}

// planCache keeps a communicator's plans, so that a repeated call allocates nothing.
type planCache struct {
	plans   map[planKey]*cachedPlan
	steps   int
	lastKey planKey
	last    *cachedPlan
}

// maxCachedSteps holds the cache to a few MiB. When it is full, it starts afresh.
const maxCachedSteps = 1 << 15

func (cache *planCache) get(c *Comm, r *plan.Request) *cachedPlan {
	key := planKey{r.Count, r.Root, r.Operation, r.Type, r.Op, r.Uneven, r.InPlace}
	p := cache.last
	if key != cache.lastKey {
		p = cache.plans[key]
	}
	if p == nil || r.Uneven && !(slices.Equal(r.Counts, p.request.Counts) && slices.Equal(r.RecvCounts, p.request.RecvCounts)) {
		p = c.build(r)
		if cache.steps += len(p.Steps) + 4; cache.plans == nil || cache.steps > maxCachedSteps {
			cache.plans, cache.steps = map[planKey]*cachedPlan{}, len(p.Steps)
		}
		cache.plans[key] = p
	}
	cache.lastKey, cache.last = key, p
	return p
}

func (c *Comm) build(r *plan.Request) *cachedPlan {
	own := plan.Request{
		Operation: r.Operation, Type: r.Type, Op: r.Op, Root: r.Root, Count: r.Count, InPlace: r.InPlace,
		Uneven: r.Uneven, Counts: slices.Clone(r.Counts), RecvCounts: slices.Clone(r.RecvCounts),
	}
	policy := c.engine.policy
	policy.Crowded = c.engine.crowding.anywhere
	p := &cachedPlan{Plan: plan.Build(own, c.group.layout, c.group.rank, policy), request: own}
	p.busy = slices.ContainsFunc(p.Steps, func(s plan.Step) bool {
		return s.Kind > plan.Recv || s.Kind != p.Steps[0].Kind || s.Peer != p.Steps[0].Peer
	})
	p.fusible = c.isFusible(p)
	p.trayed = p.fusible && c.suitsTray(p)
	p.share = shareOf(r.Count*r.Type.Size(), c.Size())
	p.quick, p.longest = c.compile(p)
	if len(c.scratch) < p.Scratch {
		c.scratch = make([]byte, p.Scratch)
	}
	return p
}
