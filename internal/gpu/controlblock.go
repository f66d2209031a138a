package gpu

import (
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A controlBlock is the shared memory through which a team runs passes. In pass p:
//
//  1. Each local rank posts its buffers and arrives. Its stream writes p to its ready flag, unless it is the only
//     worker.
//  2. The workers are those that are waiting when the last local rank arrives, or else that local rank. They alone know
//     all addresses, so they alone launch: their streams wait for every ready flag, and run their shares.
//  3. The first worker's stream waits for the others' worked flags, and writes p to done. All streams wait for that.
//
// If any local rank stages a buffer, it and the workers do steps 2 and 3 for each piece. The others notice nothing.
//
// The first local rank on each GPU waits a moment, so that it is usually the GPU's one worker: processes take turns on a
// GPU, and a kernel from another costs a switch of 145 µs. No local rank waits longer, or needs a background launch.
//
// Invariants:
//   - A local rank arrives only after its descriptor is complete, and the set of workers is fixed by the last arrival.
//   - Once all have arrived at pass p, all are through with the descriptors of p-1. The last to arrive clears that slot,
//     and then sets complete to p. So pass p may take its slot once complete exceeds p - len(slots).
type controlBlock struct {
	controlBlockFlags
	complete mem.Cell
	posted   [coll.MaxLocalRanks]mem.Cell
	slots    [256]controlBlockSlot
}

// controlBlockFlags is the part of a control block that GPUs see.
type controlBlockFlags struct {
	done          mem.Cell
	ready, worked [coll.MaxLocalRanks]mem.Cell
}

type controlBlockSlot struct {
	state       atomic.Uint64 // the number of arrivals in the low half; the set of workers in the high half
	descriptors [coll.MaxLocalRanks]descriptor
}

type descriptor struct {
	signature coll.Signature
	dst, src  export
	flags     stream.FlagsRef // of a captured pass, from the leader
}

// An export is how workers reach a buffer.
type export struct {
	ipc.Ref
	staged bool // it holds one piece at a time
}

// pieceBits is the low bits of the flags, which number the pieces of a pass. They are all set in the last.
const pieceBits = 20

func (b *controlBlock) slot(pass uint64) *controlBlockSlot {
	return &b.slots[pass%uint64(len(b.slots))]
}

// arrive counts a local rank in. With some patience, it waits that long to become a worker. It returns the workers if
// the local rank is one of them, and else none.
func (b *controlBlock) arrive(pass uint64, me, localRanks int, patience time.Duration) coll.RankSet {
	state, mine := &b.slot(pass).state, uint64(1)<<(32+me)
	var now uint64
	for old := state.Load(); ; old = state.Load() {
		if now = old + 1; patience > 0 || now == uint64(localRanks) {
			now |= mine
		}
		if state.CompareAndSwap(old, now) {
			break
		}
	}
	b.posted[me].Store(pass)
	if int(uint32(now)) == localRanks {
		b.slot(pass - 1).state.Store(0)
		b.complete.Store(pass)
	}
	if now&mine == 0 {
		return 0
	}
	for wait := (mem.Poller{}); int(uint32(now)) < localRanks; now = state.Load() {
		if wait.Pause() > patience && state.CompareAndSwap(now, now&^mine) {
			return 0
		}
	}
	return coll.RankSet(now >> 32)
}

// late returns the ranks of the local ranks that have not come as far as this one.
func (t *team) late() (ranks []int) {
	for i, m := range t.LocalRanks {
		if t.controlBlock.posted[i].Load() < t.controlBlock.posted[t.Me].Load() {
			ranks = append(ranks, m.Rank)
		}
	}
	return ranks
}

func (t *team) release(all bool) {
	for i := range t.LocalRanks {
		t.controlBlock.ready[i].Store(mem.Released)
		if all {
			t.controlBlock.worked[i].Store(mem.Released)
		}
	}
	if all {
		t.controlBlock.done.Store(mem.Released)
	}
}
