// Package coll runs collectives on host memory: it has one cache of plans, one executor, and one fused all-reduce.
//
// All of it is guarded by the lock of the rank's progress.Engine.
package coll

import (
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A Team is the ranks that run collectives together, as one of them sees it.
type Team struct {
	Rank    int
	Layout  *plan.Layout
	Policy  plan.Policy
	Worker  *p2p.Worker
	Staging *StagingPool

	// Channel returns the one to a rank. It is asked once for each.
	Channel func(rank int) *p2p.Channel

	// Sign returns the signature of a block of a pairwise call.
	Sign func(count int, t elem.Type) p2p.Signature
}

// A Runner runs one collective of a team after another.
type Runner struct {
	Team

	// Envelope is that of the current call's messages. Set it before Start.
	Envelope p2p.Envelope

	size      int
	channels  []*p2p.Channel // by rank, as far as calls have used them
	cache     cache
	algorithm plan.Algorithm

	// The current call. It runs as a series of parts, each by the executor or the fusion.
	request  *progress.Request
	whole    plan.Request // if there are further parts
	dst, src []byte
	large    bool
	parts    []part
	unpack   *List // where a packed result belongs
	fusing   bool
	executor executor
	fusion   fusion
}

// A part is a range of the elements of a call that has no blocks.
type part struct {
	from, to int
	unfused  bool // a fusion has left it undone
}

// NewRunner returns a runner that has opened no link yet.
func NewRunner(t Team) *Runner {
	r := &Runner{Team: t, size: t.Layout.Ranks()}
	r.channels = make([]*p2p.Channel, r.size)
	r.executor.runner, r.fusion.runner = r, r
	return r
}

func (r *Runner) channel(rank int) *p2p.Channel {
	if r.channels[rank] == nil {
		r.channels[rank] = r.Channel(rank)
	}
	return r.channels[rank]
}

// Algorithm returns that of the latest plan.
func (r *Runner) Algorithm() plan.Algorithm { return r.algorithm }

// Start begins a call, whose messages wake request. Advance does the work, and End must follow.
func (r *Runner) Start(call *plan.Request, dst, src []byte, request *progress.Request) {
	r.request, r.large = request, r.Worker.Outgrows(len(dst)+len(src))
	if max(len(dst), len(src)) <= plan.Slice || call.Operation.HasBlocks() {
		r.startPart(r.cache.get(r, call, false), dst, src, 0)
		return
	}
	r.whole, r.dst, r.src = *call, dst, src
	step := plan.Slice / call.Type.Size()
	for from := (call.Count - 1) / step * step; from >= 0; from -= step {
		r.parts = append(r.parts, part{from: from, to: min(from+step, call.Count)})
	}
	r.startNext()
}

// startNext begins the last of parts.
func (r *Runner) startNext() {
	p, size := r.parts[len(r.parts)-1], r.whole.Type.Size()
	r.parts, r.whole.Count = r.parts[:len(r.parts)-1], p.to-p.from
	cut := func(b []byte) []byte { return b[min(p.from*size, len(b)):min(p.to*size, len(b))] }
	r.startPart(r.cache.get(r, &r.whole, p.unfused), cut(r.dst), cut(r.src), p.from)
}

// startPart begins a plan on buffers that lie so many elements into the call's.
func (r *Runner) startPart(p *cachedPlan, dst, src []byte, offset int) {
	if r.algorithm, r.fusing = p.Algorithm, p.fusible; !r.fusing {
		r.executor.start(p, dst, src)
		return
	}
	if r.dst == nil { // it may leave parts
		r.whole, r.dst, r.src = p.request, dst, src
	}
	r.fusion.start(p, dst, src, offset)
}

// Advance is that of a progress.Task.
func (r *Runner) Advance() (moved, done bool) {
	if r.fusing {
		moved, done = r.fusion.advance()
	} else {
		moved, done = r.executor.advance()
	}
	if done && len(r.parts) > 0 {
		r.startNext()
		return true, false
	}
	return moved, done
}

// Awaited is that of a progress.Task.
func (r *Runner) Awaited(ranks []int) []int {
	if r.fusing {
		return r.fusion.awaited(ranks)
	}
	return r.executor.awaited(ranks)
}

// End lets go of the call's buffers. If it has failed, its channels must have been purged.
func (r *Runner) End(failed bool) {
	if failed {
		if r.fusing {
			r.fusion.release(true)
		}
		r.executor.running, r.parts = nil, nil
	}
	r.endListed(failed)
	r.executor.spaces[plan.Src], r.executor.spaces[plan.Dst] = nil, nil
	if r.dst != nil || r.src != nil {
		r.dst, r.src = nil, nil
	}
}

func divisor(op elem.Op, ranks int) int {
	if op == elem.Avg {
		return ranks
	}
	return 0
}
