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

	size     int
	channels []*p2p.Channel // by rank, as far as calls have used them
	cache    cache

	// The current call. It runs as a series of parts, each by the executor or the fusion.
	request  *progress.Request
	plan     *Plan        // of the current part, or the last
	whole    plan.Request // if there are further parts
	dst, src []byte
	large    bool
	parts    []part
	listed   listedCall
	executor executor
	fusion   fusion
}

// A part is a range of the elements of a call that has no blocks.
type part struct {
	from, to int
	unfused  bool // a fusion has left it undone
}

// ownSpaces is how many of the executor's spaces are a plan's.
const ownSpaces = int(plan.Scratch) + 1

// NewRunner returns a runner that has opened no link yet.
func NewRunner(t Team) *Runner {
	r := &Runner{Team: t, size: t.Layout.Ranks()}
	r.channels, r.executor.spaces = make([]*p2p.Channel, r.size), make([][]byte, ownSpaces)
	r.executor.runner, r.fusion.runner, r.plan, r.cache.buckets = r, r, new(Plan), make([]*Plan, 4)
	return r
}

func (r *Runner) channel(rank int) *p2p.Channel {
	if r.channels[rank] == nil {
		r.channels[rank] = r.Channel(rank)
	}
	return r.channels[rank]
}

// envelope returns that of a message to or from a peer.
func (r *Runner) envelope(peer *p2p.Channel, sending bool) *p2p.Envelope {
	if r.plan.pairwise {
		r.signBlock(peer, sending)
	}
	return &r.Envelope
}

// signBlock puts the length of a block into the signature, where only its two ends know it.
func (r *Runner) signBlock(peer *p2p.Channel, sending bool) {
	call := &r.plan.request
	r.Envelope.Signature = r.Sign(call.Between(r.Rank, peer.Rank, sending), call.Type)
}

// Algorithm returns that of the latest plan, if there has been one.
func (r *Runner) Algorithm() plan.Algorithm { return r.plan.algorithm }

// Start begins a call, whose messages wake request, and reports whether it is over already. Otherwise Advance does the
// rest, and End must follow.
func (r *Runner) Start(p *Plan, dst, src []byte, request *progress.Request) (over bool) {
	r.request, r.large = request, r.Worker.Outgrows(len(dst)+len(src))
	r.executor.bind(dst, src)
	if r.startPart(p, 0); p.fusible || p.sliced {
		return false
	}
	if _, over = r.executor.advance(); over {
		r.executor.bind(nil, nil)
	}
	return over
}

func (r *Runner) startSliced(call *plan.Request) {
	r.whole, r.dst, r.src = *call, r.executor.spaces[plan.Dst], r.executor.spaces[plan.Src]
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
	r.executor.bind(cut(r.dst), cut(r.src))
	r.startPart(r.planFor(&r.whole, p.unfused), p.from)
}

// startPart begins a plan on the executor's buffers, which lie so many elements into the call's.
func (r *Runner) startPart(p *Plan, offset int) {
	if r.plan, r.executor.steps, r.executor.next = p, p.steps, 0; !p.plain {
		r.equip(offset)
	}
}

// equip starts the current plan's first slice or its fusion, or gives it scratch memory.
func (r *Runner) equip(offset int) {
	switch p, spaces := r.plan, r.executor.spaces; {
	case p.sliced:
		r.startSliced(&p.request)
	case p.fusible:
		if r.dst == nil { // it may leave parts
			r.whole, r.dst, r.src = p.request, spaces[plan.Dst], spaces[plan.Src]
		}
		r.fusion.start(p, spaces[plan.Dst], spaces[plan.Src], offset)
	case len(spaces[plan.Scratch]) < p.scratch:
		spaces[plan.Scratch] = make([]byte, p.scratch)
	}
}

// Advance is that of a progress.Task.
func (r *Runner) Advance() (moved, done bool) {
	if r.plan.fusible {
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
	if r.plan.fusible {
		return r.fusion.awaited(ranks)
	}
	return r.executor.awaited(ranks)
}

// Passive is that of a progress.PassiveTask.
func (r *Runner) Passive() bool { return !r.plan.fusible && len(r.parts) == 0 && r.executor.passive() }

// End lets go of the call's buffers. If it has failed, its channels must have been purged.
func (r *Runner) End(failed bool) {
	if failed {
		if r.plan.fusible {
			r.fusion.release(true)
		}
		r.executor.running, r.parts = nil, nil
	}
	if r.listed.current {
		r.endListed(failed)
	}
	if r.executor.bind(nil, nil); r.dst != nil || r.src != nil {
		r.dst, r.src = nil, nil
	}
}

func divisor(op elem.Op, ranks int) int {
	if op == elem.Avg {
		return ranks
	}
	return 0
}
