package gpu

import (
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// inKernelCopyBytes is the most that one block stages in less time than another launch takes.
const inKernelCopyBytes = 32 << 10

// pulls reports whether the team's passes on a stream state go through its peer buffers. Those of a graph do not, since
// a replay may run beside any other call.
func (t *team) pulls(st state) bool { return t.peers != nil && !st.IsCaptured() }

// pull is run for a team with peer buffers. For each piece, every local rank copies its source into its buffer, and one
// kernel then meets the others and folds this local rank's own results out of all buffers. So no host waits for another,
// and no kernel touches a peer's memory outside those buffers.
func (t *team) pull(st state, sig coll.Signature, p *coll.Pass, dst, src mem.Region) {
	t.compare(st, sig)
	defer st.Rewind(st.Used())
	room := t.peers.slotBytes
	if p.Inward { // a slot has a part of each rail, so that all their owners have work
		room = room / p.Rails / coll.Unit * coll.Unit
	}
	length := room / p.Spec.In.Size()
	if _, blocked := p.Blocked(); blocked {
		length /= p.Ranks
	}
	if length > coll.Unit {
		length -= length % coll.Unit
	}
	pieces := p.Rail(0).Parts(length)
	for i := 0; i < pieces && st.Flush(); i++ {
		barrier, slot := t.peers.next(t.session.Hold)
		piece := func(rail int) coll.Window { return p.Rail(rail).Part(i, length) }
		t.stage(st, p, src, slot, room, piece, &barrier)
		batch := st.Folds(p.Spec, true)
		batch.After(barrier)
		if dst.In.Foreign {
			st.EndFold(batch, false, 0)
			t.pullStaged(st, p, dst, slot, room, piece)
			continue
		}
		t.AddPulls(batch, p, coll.Operand{Addr: dst.Addr, Holds: coll.Everything}, t.peers.bases, slot, room, piece)
		st.EndFold(batch, p.Last && i == pieces-1, t.peers.counter())
	}
}

// pullStaged gets a piece's results, once its barrier is passed, to memory that only copies reach.
func (t *team) pullStaged(st state, p *coll.Pass, dst mem.Region, slot driver.Ptr, room int, piece func(rail int) coll.Window) {
	defer st.Rewind(st.Used())
	blocked, _ := p.Blocked()
	length := t.pieceLength(p)
	staging := st.TakeScratch(min(length*p.Spec.Out.Size()*p.Blocks(), dst.Bytes))
	for rail := range max(p.Rails, 1) {
		for i := 0; i < piece(rail).Parts(length) && st.Flush(); i++ {
			part, batch := piece(rail).Part(i, length), st.Folds(p.Spec, true)
			t.AddPulls(batch, p, coll.Operand{Addr: staging.Addr, Holds: part}, t.peers.bases, slot, room, piece)
			st.Check(batch.End())
			t.Runs(p, coll.Everything, part, blocked, p.Spec.Out.Size(), func(at, staged driver.Ptr, bytes int) {
				st.Copy(dst.Addr+at, staging.Addr+staged, bytes)
			})
		}
	}
}

// compare has the last local rank to arrive check the signatures. No kernel that needs that rank ends before it has
// launched its own.
func (t *team) compare(st state, sig coll.Signature) {
	if t.arrive(st, &descriptor{signature: sig}, 0) != 0 {
		t.readDescriptors(st, false)
	}
}

// stage copies this local rank's source for a piece into its slot, or leaves that to the barrier.
func (t *team) stage(st state, p *coll.Pass, src mem.Region, slot driver.Ptr, room int,
	piece func(rail int) coll.Window, barrier *kernels.Barrier,
) {
	if src.Bytes == 0 {
		return
	}
	_, blocked := p.Blocked()
	defer st.Rewind(st.Used())
	batch := st.Folds(kernels.Bytes, true)
	stage := func(holds, piece coll.Window, to driver.Ptr) {
		t.Runs(p, holds, piece, blocked, p.Spec.In.Size(), func(at, staged driver.Ptr, bytes int) {
			from := src.Slice(int(at), bytes)
			if src.In.Foreign || st.Scales(src) {
				from = st.Clone(from)
			}
			if st.Failed() {
				return
			} else if bytes <= inKernelCopyBytes && barrier.Bytes == 0 {
				barrier.Dst, barrier.Src, barrier.Bytes = to+staged, from.Addr, uint32(bytes)
			} else {
				batch.Add([]driver.Ptr{to + staged}, []driver.Ptr{from.Addr}, bytes)
			}
		})
	}
	if own := t.peers.bases[t.Me] + slot; p.Outward() {
		stage(p.Rail(t.Me), piece(t.Me), own)
	} else {
		for rail := range max(p.Rails, 1) {
			stage(coll.Everything, piece(rail), own+driver.Ptr(rail*room))
		}
	}
	st.Check(batch.End())
}

// leastSharedBytes is about what NVLink carries in the time of a second barrier. It has not been tuned on real peers.
const leastSharedBytes = 1 << 20

// sharesOut reports whether a pass is better made in two, since each local rank would otherwise pull all of every
// source.
func (t *team) sharesOut(p *coll.Pass) bool {
	return !p.Operation.HasBlocks() && p.Count*p.Spec.In.Size()*(len(t.LocalRanks)-2) > leastSharedBytes
}

// pullInTwo has each local rank fold a share of the sources, and then pull the others' shares.
func (t *team) pullInTwo(st state, sig coll.Signature, all *coll.Pass, op *coll.Call) {
	all.Rails = len(t.LocalRanks)
	inward, outward := *all, *all
	inward.Inward, inward.Last, outward.Spec = true, false, kernels.Spec{In: op.Type, Out: op.Type}
	length := all.LengthFor(t.peers.slotBytes, op.Type.Size()) * all.Rails
	t.inWindows(st, sig, op, &inward, &outward, length, func(coll.Window, mem.Region) {})
}
