package gpu

import (
	"sync/atomic"
	"time"
)

// A board is the shared memory through which a team runs passes. In pass p:
//
//  1. Each mate posts its buffers and arrives. Its stream writes p to its ready flag, unless it is the only worker.
//  2. The workers are those that are waiting when the last mate arrives, or else that mate. They alone know all
//     addresses, so they alone launch: their streams wait for every ready flag, and run their shares.
//  3. The first worker's stream waits for the others' worked flags, and writes p to done. All streams wait for that.
//
// If any mate stages a buffer, it and the workers do steps 2 and 3 for each piece. The others notice nothing.
//
// The first mate on each GPU waits a moment, so that it is usually the GPU's one worker: processes take turns on a
// GPU, and a kernel from another costs a switch of 145 µs. No mate waits longer, or needs a background launch.
//
// Invariants:
//   - A mate arrives only after its post is complete, and the set of workers is fixed by the last arrival.
//   - Once all have arrived at pass p, all are through with the posts of p-1. The last to arrive clears that slot,
//     and then sets complete to p. So pass p may take its slot once complete exceeds p - len(slots).
type board struct {
	boardFlags
	complete cell
	posted   [maxMates]cell
	slots    [256]boardSlot
}

// boardFlags is the part of a board that GPUs see.
type boardFlags struct {
	done          cell
	ready, worked [maxMates]cell
}

type boardSlot struct {
	state atomic.Uint64 // the number of arrivals in the low half; the set of workers in the high half
	posts [maxMates]post
}

type post struct {
	signature signature
	dst, src  loan
	flags     flagsRef // of a captured pass, from the leader
}

// A loan is how workers reach a buffer.
type loan struct {
	ref
	staged bool // it holds one piece at a time
}

// pieceBits is the low bits of the flags, which number the pieces of a pass. They are all set in the last.
const pieceBits = 20

func (b *board) slot(pass uint64) *boardSlot { return &b.slots[pass%uint64(len(b.slots))] }

// arrive counts a mate in. With some patience, it waits that long to become a worker. It returns the workers if the
// mate is one of them, and else none.
func (b *board) arrive(pass uint64, me, mates int, patience time.Duration) crew {
	state, mine := &b.slot(pass).state, uint64(1)<<(32+me)
	var now uint64
	for old := state.Load(); ; old = state.Load() {
		if now = old + 1; patience > 0 || now == uint64(mates) {
			now |= mine
		}
		if state.CompareAndSwap(old, now) {
			break
		}
	}
	b.posted[me].Store(pass)
	if int(uint32(now)) == mates {
		b.slot(pass - 1).state.Store(0)
		b.complete.Store(pass)
	}
	if now&mine == 0 {
		return 0
	}
	for wait := (poller{}); int(uint32(now)) < mates; now = state.Load() {
		if wait.pause() > patience && state.CompareAndSwap(now, now&^mine) {
			return 0
		}
	}
	return crew(now >> 32)
}

// late returns the ranks of the mates that have not come as far as this one.
func (t *team) late() (ranks []int) {
	for i, m := range t.mates {
		if t.board.posted[i].Load() < t.board.posted[t.me].Load() {
			ranks = append(ranks, m.rank)
		}
	}
	return ranks
}

func (t *team) release(all bool) {
	for i := range t.mates {
		t.board.ready[i].Store(released)
		if all {
			t.board.worked[i].Store(released)
		}
	}
	if all {
		t.board.done.Store(released)
	}
}
