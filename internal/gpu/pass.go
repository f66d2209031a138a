package gpu

import (
	"time"

	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
)

// patience returns how long this local rank waits to become a worker: about what it would cost if it did not. On one GPU
// that is two switches between processes; on several, also the time for others to move its share. The first miss of
// a series is dearer, since the local rank that steps in may have to map every buffer.
//
// A paced call waits for the worker, so there the last to arrive had better be that, and never wait.
func (t *team) patience(st state, bytes int) time.Duration {
	const switches, longest, bytesPerNanosecond = 300 * time.Microsecond, 3 * time.Millisecond, 100
	switch {
	case t.LocalRanks[t.Me].GPU != t.Me:
		return 0
	case st.Paced():
		return switches / 6
	case !t.missed:
		return longest
	case t.severalGPUs:
		return min(switches+time.Duration(bytes/bytesPerNanosecond), longest)
	}
	return switches
}

// run queues this local rank's part of a pass, as the comment on control block lays out.
func (t *team) run(st state, sig coll.Signature, p *coll.Pass, dst, src mem.Region) {
	if t.serverGroup != nil {
		t.meet(st, sig, p, dst, src)
		return
	} else if t.pulls(st) {
		t.pull(st, sig, p, dst, src)
		return
	}
	defer st.Rewind(st.Used())
	overwritten := p.Operation == plan.AllToAll && dst.Addr == src.Addr // blocks would be, before they are read
	mine := descriptor{signature: sig, dst: t.exportBuffer(st, p, dst, false), src: t.exportBuffer(st, p, src, overwritten || st.Scales(src))}
	var workers coll.RankSet
	if st.IsCaptured() {
		workers = t.meetInCapture(st, &mine)
	} else {
		workers = t.arrive(st, &mine, t.patience(st, max(dst.Bytes, src.Bytes)))
		if t.missed = workers == 0; !t.missed {
			t.readDescriptors(st, true)
		}
	}
	length, pieces := max(p.Window.Length(), 1), 1
	if mine.dst.staged || mine.src.staged || workers != 0 && t.staged != [2]coll.RankSet{} {
		length = t.pieceLength(p)
		pieces = p.Window.Parts(length)
	}
	for i := 0; i < pieces && !st.Failed(); i++ {
		piece, step := p.Window.Part(i, length), t.passes<<pieceBits|uint64(i)
		if i == pieces-1 {
			step |= 1<<pieceBits - 1
		}
		dstBlocked, srcBlocked := p.Blocked()
		if mine.src.staged {
			t.Runs(p, coll.Everything, piece, srcBlocked, p.Spec.In.Size(), func(at, staged driver.Ptr, bytes int) {
				st.Load(mine.src.Addr+staged, src, int(at), bytes)
			})
		}
		if st.IsCaptured() {
			t.replayPiece(st, p, piece, workers)
		} else {
			t.runPiece(st, p, piece, workers, step)
		}
		if mine.dst.staged {
			t.Runs(p, coll.Everything, piece, dstBlocked, p.Spec.Out.Size(), func(at, staged driver.Ptr, bytes int) {
				st.Copy(dst.Addr+at, mine.dst.Addr+staged, bytes)
			})
		}
	}
}

// pieceLength returns the length of the windows that fit a staging buffer.
func (t *team) pieceLength(p *coll.Pass) int {
	return p.LengthFor(t.session.Device.StagingBytes, max(p.Spec.In.Size(), p.Spec.Out.Size()))
}

// exportBuffer returns how the workers reach a buffer: in place, or else piece by piece in a staging buffer.
func (t *team) exportBuffer(st state, p *coll.Pass, r mem.Region, stage bool) export {
	if direct, ok := st.Reachable(r, t.sameContext); ok && (!stage || r.Bytes == 0) {
		return export{Ref: direct}
	}
	bytes := t.pieceLength(p) * max(p.Spec.In.Size(), p.Spec.Out.Size()) * p.Blocks()
	return export{st.StagingBuffer(min(bytes, r.Bytes), t.sameContext), true}
}

// arrive posts for the next pass. It returns the workers if this local rank is one of them.
func (t *team) arrive(st state, mine *descriptor, patience time.Duration) coll.RankSet {
	b := t.controlBlock
	if t.passes++; !st.Await(func() bool { return b.complete.Load()+uint64(len(b.slots)) > t.passes }) {
		return 0
	}
	b.slot(t.passes).descriptors[t.Me] = *mine
	return b.arrive(t.passes, t.Me, len(t.LocalRanks), patience)
}

// readDescriptors checks the descriptors of a pass at which all have arrived, and notes who stages. A worker maps the
// buffers.
func (t *team) readDescriptors(st state, worker bool) {
	s, descriptors := t.session, t.controlBlock.slot(t.passes).descriptors[:len(t.LocalRanks)]
	for i, m := range t.LocalRanks {
		if !st.Failed() && descriptors[i].signature != descriptors[0].signature {
			st.Check(s.Mismatch(t.LocalRanks[0].Rank, descriptors[0].signature, m.Rank, descriptors[i].signature))
		}
	}
	t.staged = [2]coll.RankSet{}
	for i := 0; i < len(descriptors) && !st.Failed(); i++ {
		for side, exported := range [2]*export{&descriptors[i].dst, &descriptors[i].src} {
			if exported.staged {
				t.staged[side] |= 1 << i
			}
			if worker {
				addr, err := s.Device.Imports.Resolve(t.processes[i], &exported.Ref)
				t.operands(side)[i] = coll.Operand{Addr: addr, Holds: coll.Everything}
				st.Check(err)
			}
		}
	}
}

// operands returns the destinations for side 0, and the sources for side 1.
func (t *team) operands(side int) *[coll.MaxLocalRanks]coll.Operand {
	if side == 0 {
		return &t.Dst
	}
	return &t.Src
}

func (t *team) runPiece(st state, p *coll.Pass, piece coll.Window, workers coll.RankSet, step uint64) {
	b := t.controlBlock
	if workers != 1<<t.Me {
		st.Write(t.pages.Flag(&b.ready[t.Me]), step)
	}
	if workers != 0 {
		for i := range t.LocalRanks {
			if i != t.Me {
				st.Wait(t.pages.Flag(&b.ready[i]), step)
			}
		}
		if t.work(st, p, piece, workers); workers.First() != t.Me {
			st.Write(t.pages.Flag(&b.worked[t.Me]), step)
		}
	}
	switch done := t.pages.Flag(&b.done); {
	case workers.First() != t.Me:
		st.Wait(done, step)
	case len(t.LocalRanks) > 1:
		for i := range t.LocalRanks {
			if i != t.Me && workers.Has(i) {
				st.Wait(t.pages.Flag(&b.worked[i]), step)
			}
		}
		st.Write(done, step)
	}
}

// work queues this worker's share of a piece.
func (t *team) work(st state, p *coll.Pass, piece coll.Window, workers coll.RankSet) {
	for side, staged := range t.staged {
		for ; staged != 0; staged &= staged - 1 {
			t.operands(side)[staged.First()].Holds = piece
		}
	}
	if st.Flush() {
		batch := st.Folds(p.Spec, t.severalGPUs)
		t.AddMoves(batch, p, piece, workers)
		st.Check(batch.End())
	}
}

// meetInCapture is arrive and readDescriptors for a captured pass, whose workers are the first local ranks of all GPUs.
// It waits for all local ranks, and then until all have opened the leader's flags.
func (t *team) meetInCapture(st state, mine *descriptor) coll.RankSet {
	meet := func() {
		t.arrive(st, mine, 0)
		st.Await(func() bool { return t.controlBlock.complete.Load() >= t.passes })
	}
	workers := t.FirstOnGPUs()
	if t.Me == 0 {
		mine.flags = st.NewFlags(2 * workers.Size() * len(t.LocalRanks))
	}
	meet()
	t.readDescriptors(st, workers.Has(t.Me))
	t.flags = t.controlBlock.slot(t.passes).descriptors[0].flags
	st.Flag(t.flags, 0)
	meet()
	return workers
}

// replayPiece is runPiece for a graph, which has a ready flag and a done flag between each worker and each local rank.
func (t *team) replayPiece(st state, p *coll.Pass, piece coll.Window, workers coll.RankSet) {
	const ready, done = 0, 1
	between := func(worker, localRank, kind int) mem.Flag {
		return st.Flag(t.flags, 2*(workers.Place(worker)*len(t.LocalRanks)+localRank)+kind)
	}
	others := func(among coll.RankSet, do func(int)) {
		for i := range t.LocalRanks {
			if i != t.Me && among.Has(i) {
				do(i)
			}
		}
	}
	others(workers, func(w int) { st.Write(between(w, t.Me, ready), stream.Raised) })
	if workers.Has(t.Me) {
		others(^coll.RankSet(0), func(i int) { st.Consume(between(t.Me, i, ready)) })
		t.work(st, p, piece, workers)
		others(^coll.RankSet(0), func(i int) { st.Write(between(t.Me, i, done), stream.Raised) })
	}
	others(workers, func(w int) { st.Consume(between(w, t.Me, done)) })
}
