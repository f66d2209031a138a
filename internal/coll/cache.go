package coll

import (
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
)

// A Plan is that of a request, ready to run.
type Plan struct {
	key  Key
	next *Plan // in its bucket

	// What the owner has worked out for calls with its key.
	Signature          p2p.Signature
	DstBytes, SrcBytes int

	steps    []step // none if it is fusible or sliced
	scratch  int
	pairwise bool
	fusible  bool
	sliced   bool // each slice has a plan of its own
	plain    bool // it is neither, and needs no scratch

	algorithm plan.Algorithm
	request   plan.Request
}

// A Key stands for all calls that have one plan. Its owner may fill it as it likes, but for the top bit of Form.
type Key struct {
	Form             uint64
	Dst, Src, Offset int
}

// ownKey marks the keys that are made here.
const ownKey = 1 << 63

// A cache keeps a team's plans, so that a repeated call allocates nothing. An uneven call has one entry, whatever its
// counts: they tend to change with each step, and must not push the others out.
//
// It is a hash table, since a lookup in a Go map would be a tenth of a short call.
type cache struct {
	buckets []*Plan // a power of two of them, and no fewer than plans
	plans   int
	weight  int
	hand    uint64 // the bucket that is emptied next
}

// maxWeight holds the cache to a few MiB.
const maxWeight = 1 << 15

func (p *Plan) weight() int { return len(p.steps) + 4 }

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// Find returns the plan that Add has stored under a key, unless it has had to make room.
func (r *Runner) Find(key Key) *Plan {
	p := *r.cache.bucket(key)
	for p != nil && (p.key.Form != key.Form || p.key.Dst != key.Dst || p.key.Src != key.Src || p.key.Offset != key.Offset) {
		p = p.next
	}
	return p
}

// Add returns the plan for a call, and stores it under a key that Find does not know. No call may be running.
func (r *Runner) Add(key Key, call *plan.Request) *Plan {
	if call.Uneven { // no key tells of its counts
		return r.Plan(call)
	}
	return r.cache.add(key, r.build(new(Plan), call, false))
}

// Plan returns the plan for a call that has no key. No call may be running.
func (r *Runner) Plan(call *plan.Request) *Plan { return r.planFor(call, false) }

// planFor returns, if unfused, the plan which gives a fusion's bits.
func (r *Runner) planFor(call *plan.Request, unfused bool) *Plan {
	key := Key{Form: ownKey | uint64(call.Operation) | uint64(call.Type)<<8 | uint64(call.Op)<<16 |
		bit(call.Uneven)<<24 | bit(call.InPlace)<<25 | bit(unfused)<<26, Src: call.Root}
	if !call.Uneven {
		key.Dst = call.Count
	}
	p := r.Find(key)
	switch {
	case p == nil:
		p = new(Plan)
	case call.Uneven && !sameCounts(call, &p.request):
		r.cache.remove(p)
	default:
		return p
	}
	return r.cache.add(key, r.build(p, call, unfused))
}

func sameCounts(a, b *plan.Request) bool {
	return a.Count == b.Count && slices.Equal(a.Counts, b.Counts) && slices.Equal(a.RecvCounts, b.RecvCounts)
}

func (c *cache) bucket(key Key) **Plan {
	hi, lo := bits.Mul64(key.Form+uint64(key.Dst<<27+key.Src<<11+key.Offset), 0x9e3779b97f4a7c15)
	return &c.buckets[(hi^lo)&uint64(len(c.buckets)-1)]
}

// add makes room for p a bucket at a time, so that a cycle of too many calls still finds most of its plans.
func (c *cache) add(key Key, p *Plan) *Plan {
	for ; c.plans > 0 && c.weight+p.weight() > maxWeight; c.hand++ {
		for at := &c.buckets[c.hand%uint64(len(c.buckets))]; *at != nil; {
			c.remove(*at)
		}
	}
	if c.plans == len(c.buckets) {
		old := c.buckets
		*c = cache{buckets: make([]*Plan, 4*len(old))}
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

func (c *cache) insert(p *Plan) {
	first := c.bucket(p.key)
	p.next, *first = *first, p
	c.plans, c.weight = c.plans+1, c.weight+p.weight()
}

func (c *cache) remove(p *Plan) {
	at := c.bucket(p.key)
	for *at != p {
		at = &(*at).next
	}
	*at, c.plans, c.weight = p.next, c.plans-1, c.weight-p.weight()
}

// build makes p the plan for a call, in the memory of the one that it was.
func (r *Runner) build(p *Plan, call *plan.Request, unfused bool) *Plan {
	counts, recvCounts := append(p.request.Counts[:0], call.Counts...), append(p.request.RecvCounts[:0], call.RecvCounts...)
	*p = Plan{request: *call, pairwise: call.Pairwise(), steps: p.steps[:0]}
	p.request.Counts, p.request.RecvCounts = counts, recvCounts
	if p.sliced = call.Count*call.Type.Size() > plan.Slice && !call.Operation.HasBlocks(); p.sliced {
		return p
	}
	policy := r.Policy
	if unfused {
		policy.Force = plan.TwoShot
	}
	built := plan.Build(p.request, r.Layout, r.Rank, policy)
	p.algorithm = built.Algorithm
	if p.fusible = !unfused && r.fuses(p); !p.fusible {
		p.steps, p.scratch = r.lower(p.steps, call, built.Steps), built.Scratch
		p.plain = p.scratch == 0
	}
	return p
}
