package coll

import (
	"math/bits"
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
	buckets []*cachedPlan // a power of two of them, and no fewer than plans
	plans   int
	weight  int
	hand    uint64 // the bucket that is emptied next
}

// maxWeight holds the cache to a few MiB.
const maxWeight = 1 << 15

func (p *cachedPlan) weight() int { return len(p.steps) + 4 }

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
		r.cache.remove(at)
		return r.cache.add(key, r.build(p, call, unfused))
	}
	return r.cache.add(key, r.build(new(cachedPlan), call, unfused))
}

func sameCounts(a, b *plan.Request) bool {
	return slices.Equal(a.Counts, b.Counts) && slices.Equal(a.RecvCounts, b.RecvCounts)
}

func (c *cache) bucket(key uint64) **cachedPlan {
	hi, lo := bits.Mul64(key, 0x9e3779b97f4a7c15)
	return &c.buckets[(hi^lo)&uint64(len(c.buckets)-1)]
}

// add makes room for p a bucket at a time, so that a cycle of too many calls still finds most of its plans.
func (c *cache) add(key uint64, p *cachedPlan) *cachedPlan {
	for ; c.plans > 0 && c.weight+p.weight() > maxWeight; c.hand++ {
		for at := &c.buckets[c.hand%uint64(len(c.buckets))]; *at != nil; {
			c.remove(at)
		}
	}
	if c.plans == len(c.buckets) {
		old := c.buckets
		*c = cache{buckets: make([]*cachedPlan, 4*len(old))}
		for _, q := range old {
			for q != nil {
				next := q.next
				c.insert(q)
				q = next
			}
		}
	}
	p.key = key
	c.insert(p)
	return p
}

func (c *cache) insert(p *cachedPlan) {
	first := c.bucket(p.key)
	p.next, *first = *first, p
	c.plans, c.weight = c.plans+1, c.weight+p.weight()
}

func (c *cache) remove(at **cachedPlan) {
	c.plans, c.weight = c.plans-1, c.weight-(*at).weight()
	*at = (*at).next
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
