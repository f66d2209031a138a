package coll

import (
	"slices"

	"github.com/tutti/tutti/internal/plan"
)

// A cachedPlan is the plan for a request, ready to run.
type cachedPlan struct {
	key     uint64
	next    *cachedPlan // in its bucket
	request plan.Request

	algorithm plan.Algorithm
	steps     []step // none if it is fusible
	scratch   int
	pairwise  bool
	fusible   bool
}

// A cache keeps a team's plans, so that a repeated call allocates nothing. An uneven call has one entry, whatever its
// counts: they tend to change with each step, and must not push the others out.
//
// It is a hash table, since a lookup in a Go map would be a tenth of a short call.
type cache struct {
	buckets [64]*cachedPlan
	weight  int
}

// maxWeight holds the cache to a few MiB, and its buckets to a few plans. When it is full, it starts afresh.
const maxWeight = 1 << 14

func (p *cachedPlan) weight() int { return len(p.steps) + 32 }

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// planFor returns the plan for a call. If unfused, that is the one which gives a fusion's bits.
func (r *Runner) planFor(call *plan.Request, unfused bool) *cachedPlan {
	key := uint64(call.Operation) | uint64(call.Type)<<4 | uint64(call.Op)<<9 |
		bit(call.Uneven)<<13 | bit(call.InPlace)<<14 | bit(unfused)<<15 | uint64(call.Root)<<16
	if !call.Uneven {
		key |= uint64(call.Count) << 34 // above any root; a count that does not fit is told apart below
	}
	at := r.cache.bucket(key)
	for *at != nil && (*at).key != key {
		at = &(*at).next
	}
	if p := *at; p != nil {
		if p.request.Count == call.Count && (!call.Uneven || sameCounts(call, &p.request)) {
			return p
		}
		*at, r.cache.weight = p.next, r.cache.weight-p.weight()
		return r.cache.add(key, r.build(p, call, unfused))
	}
	return r.cache.add(key, r.build(new(cachedPlan), call, unfused))
}

func sameCounts(a, b *plan.Request) bool {
	return slices.Equal(a.Counts, b.Counts) && slices.Equal(a.RecvCounts, b.RecvCounts)
}

func (c *cache) bucket(key uint64) **cachedPlan { return &c.buckets[key*0x9e3779b97f4a7c15>>58] }

func (c *cache) add(key uint64, p *cachedPlan) *cachedPlan {
	if c.weight+p.weight() > maxWeight {
		*c = cache{}
	}
	first := c.bucket(key)
	p.key, p.next, *first = key, *first, p
	c.weight += p.weight()
	return p
}

// build makes p the plan for a call, in the memory of the one that it was.
func (r *Runner) build(p *cachedPlan, call *plan.Request, unfused bool) *cachedPlan {
	counts, recvCounts := append(p.request.Counts[:0], call.Counts...), append(p.request.RecvCounts[:0], call.RecvCounts...)
	*p = cachedPlan{request: *call, pairwise: call.Pairwise(), steps: p.steps[:0]}
	p.request.Counts, p.request.RecvCounts = counts, recvCounts
	policy := r.Policy
	if unfused {
		policy.Force = plan.TwoShot
	}
	built := plan.Build(p.request, r.Layout, r.Rank, policy)
	p.algorithm = built.Algorithm
	if p.fusible = !unfused && r.fuses(p); !p.fusible {
		p.steps, p.scratch = r.lower(p.steps, call, built.Steps), built.Scratch
	}
	return p
}
