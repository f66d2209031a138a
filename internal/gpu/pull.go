package gpu

import (
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// inKernelCopyBytes is the most that one block stages in less time than another launch takes.
const inKernelCopyBytes = 32 << 10

// pulls reports whether the team's passes on a lane go through its peer buffers. Those of a graph do not, since a
// replay may run beside any other call.
func (t *team) pulls(l *lane) bool { return t.peers != nil && l.graph == nil }

// pull is run for a team with peer buffers. For each piece, every mate copies its source into its buffer, and one
// kernel then meets the others and folds this mate's own results out of all buffers. So no host waits for another,
// and no kernel touches a peer's memory outside those buffers.
func (t *team) pull(l *lane, sig signature, p *pass, dst, src region) {
	if t.arrive(l, &post{signature: sig}, 0) != 0 { // no kernel passes its barrier before the last mate has launched
		t.readPosts(l, false)
	}
	defer l.scratch.rewind(l.scratch.cursor)
	if src.in.Foreign {
		src = l.clone(src)
	}
	results := dst
	if dst.in.Foreign {
		results = l.takeScratch(dst.bytes)
		defer l.copy(dst.addr, results.addr, dst.bytes)
	}
	room := t.peers.slotBytes
	if p.inward { // a slot has a part of each rail, so that all their owners have work
		room = room / p.rails / unit * unit
	}
	length := room / p.spec.In.Size()
	if _, blocked := p.shape.blocked(); blocked {
		length /= p.ranks
	}
	if length > unit {
		length -= length % unit
	}
	pieces := p.rail(0).parts(length)
	for i := 0; i < pieces && l.flush(); i++ {
		barrier, slot := t.peers.next(t.session.hold)
		t.stage(l, p, src, slot, room, func(rail int) window { return p.rail(rail).part(i, length) }, &barrier)
		batch := l.folds(p.spec, true)
		batch.After(barrier)
		t.addPulls(batch, p, results.addr, t.peers.bases, slot, room, func(rail int) window { return p.rail(rail).part(i, length) })
		ends := p.last && i == pieces-1 && !dst.in.Foreign
		if ends {
			batch.Then(l.kernelEnding(t.peers.counter()))
		}
		l.noteWait(l.finished, l.issued.Load())
		if l.err == nil && l.check(batch.End()) && ends {
			l.endInKernel()
		}
	}
}

// stage copies this mate's source for a piece into its slot, or leaves that to the barrier.
func (t *team) stage(l *lane, p *pass, src region, slot driver.Ptr, room int, piece func(rail int) window, barrier *kernels.Barrier) {
	if src.bytes == 0 {
		return
	}
	_, blocked := p.shape.blocked()
	batch := l.folds(kernels.Spec{In: elem.Uint8, Out: elem.Uint8}, true)
	stage := func(holds, piece window, to driver.Ptr) {
		t.runs(p, holds, piece, blocked, p.spec.In.Size(), func(at, staged driver.Ptr, bytes int) {
			if bytes <= inKernelCopyBytes && barrier.Bytes == 0 {
				barrier.Dst, barrier.Src, barrier.Bytes = to+staged, src.addr+at, uint32(bytes)
			} else {
				batch.Add([]driver.Ptr{to + staged}, []driver.Ptr{src.addr + at}, bytes)
			}
		})
	}
	if own := t.peers.bases[t.me] + slot; p.outward() {
		stage(p.rail(t.me), piece(t.me), own)
	} else {
		for rail := range max(p.rails, 1) {
			stage(everything, piece(rail), own+driver.Ptr(rail*room))
		}
	}
	l.check(batch.End())
}

// leastSharedBytes is about what NVLink carries in the time of a second barrier. It has not been tuned on real peers.
const leastSharedBytes = 1 << 20

// sharesOut reports whether a pass is better made in two, since each mate would otherwise pull all of every source.
func (t *team) sharesOut(p *pass) bool {
	return p.shape == whole && p.blocks.count*p.spec.In.Size()*(len(t.mates)-2) > leastSharedBytes
}

// pullInTwo has each mate fold a share of the sources, and then pull the others' shares.
func (t *team) pullInTwo(l *lane, sig signature, all *pass, op *collective) {
	all.rails = len(t.mates)
	inward, outward := *all, *all
	inward.inward, inward.last, outward.spec = true, false, kernels.Spec{In: op.Type, Out: op.Type}
	length := all.lengthFor(t.peers.slotBytes, op.Type.Size()) * all.rails
	t.inWindows(l, sig, op, &inward, &outward, length, func(window, region) {})
}
