package gpu

import (
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// patience returns how long this mate waits to become a worker: about what it would cost if it did not. On one GPU
// that is two switches between processes; on several, also the time for others to move its share. The first miss of
// a series is dearer, since the mate that steps in may have to map every buffer.
//
// A paced call waits for the worker, so there the last to arrive had better be that, and never wait.
func (t *team) patience(l *lane, bytes int) time.Duration {
	const switches, longest, bytesPerNanosecond = 300 * time.Microsecond, 3 * time.Millisecond, 100
	switch {
	case t.mates[t.me].gpu != t.me:
		return 0
	case l.pacing.on:
		return switches / 6
	case !t.missed:
		return longest
	case t.severalGPUs:
		return min(switches+time.Duration(bytes/bytesPerNanosecond), longest)
	}
	return switches
}

// run queues this mate's part of a pass, as the comment on board lays out.
func (t *team) run(l *lane, sig signature, p *pass, dst, src region) {
	if t.party != nil {
		t.meet(l, sig, p, dst, src)
		return
	} else if t.pulls(l) {
		t.pull(l, sig, p, dst, src)
		return
	}
	defer l.scratch.rewind(l.scratch.cursor)
	overwritten := p.shape == transpose && dst.addr == src.addr // blocks would be, before they are read
	mine := post{signature: sig, dst: t.lend(l, p, dst, false), src: t.lend(l, p, src, overwritten)}
	var workers crew
	if l.graph != nil {
		workers = t.meetInCapture(l, &mine)
	} else {
		workers = t.arrive(l, &mine, t.patience(l, max(dst.bytes, src.bytes)))
		if t.missed = workers == 0; !t.missed {
			t.readPosts(l, true)
		}
	}
	length, pieces := max(p.window.length(), 1), 1
	if mine.dst.staged || mine.src.staged || workers != 0 && t.staged != [2]crew{} {
		length = t.pieceLength(p)
		pieces = p.window.parts(length)
	}
	for i := 0; i < pieces && l.err == nil; i++ {
		piece, step := p.window.part(i, length), t.passes<<pieceBits|uint64(i)
		if i == pieces-1 {
			step |= 1<<pieceBits - 1
		}
		dstBlocked, srcBlocked := p.shape.blocked()
		if mine.src.staged {
			t.runs(p, everything, piece, srcBlocked, p.spec.In.Size(), func(at, staged driver.Ptr, bytes int) { l.copy(mine.src.addr+staged, src.addr+at, bytes) })
		}
		if l.graph != nil {
			t.replayPiece(l, p, piece, workers)
		} else {
			t.runPiece(l, p, piece, workers, step)
		}
		if mine.dst.staged {
			t.runs(p, everything, piece, dstBlocked, p.spec.Out.Size(), func(at, staged driver.Ptr, bytes int) { l.copy(dst.addr+at, mine.dst.addr+staged, bytes) })
		}
	}
}

// pieceLength returns the length of the windows that fit a staging buffer.
func (t *team) pieceLength(p *pass) int {
	return p.lengthFor(t.session.device.StagingBytes, max(p.spec.In.Size(), p.spec.Out.Size()))
}

// lend returns how the workers reach a buffer: in place, or else piece by piece in a staging buffer.
func (t *team) lend(l *lane, p *pass, r region, stage bool) loan {
	if direct, ok := l.reachable(r, t.sameContext); ok && (!stage || r.bytes == 0) {
		return loan{ref: direct}
	}
	bytes := t.pieceLength(p) * max(p.spec.In.Size(), p.spec.Out.Size())
	if p.shape != whole {
		bytes *= p.ranks
	}
	return loan{l.stagingBuffer(min(bytes, r.bytes), t.sameContext), true}
}

// arrive posts for the next pass. It returns the workers if this mate is one of them.
func (t *team) arrive(l *lane, mine *post, patience time.Duration) crew {
	b := t.board
	if t.passes++; !l.await(func() bool { return b.complete.Load()+uint64(len(b.slots)) > t.passes }) {
		return 0
	}
	b.slot(t.passes).posts[t.me] = *mine
	return b.arrive(t.passes, t.me, len(t.mates), patience)
}

// readPosts checks the posts of a pass at which all have arrived, and notes who stages. A worker maps the buffers.
func (t *team) readPosts(l *lane, worker bool) {
	s, posts := t.session, t.board.slot(t.passes).posts[:len(t.mates)]
	for i, m := range t.mates {
		if l.err == nil && posts[i].signature != posts[0].signature {
			l.check(s.mismatch(t.mates[0].rank, posts[0].signature, m.rank, posts[i].signature))
		}
	}
	t.staged = [2]crew{}
	for i := 0; i < len(posts) && l.err == nil; i++ {
		for side, lent := range [2]*loan{&posts[i].dst, &posts[i].src} {
			if lent.staged {
				t.staged[side] |= 1 << i
			}
			if worker {
				addr, err := s.device.imports.resolve(t.processes[i], &lent.ref)
				t.operands(side)[i] = operand{addr, everything}
				l.check(err)
			}
		}
	}
}

// operands returns the destinations for side 0, and the sources for side 1.
func (t *team) operands(side int) *[maxMates]operand {
	if side == 0 {
		return &t.dst
	}
	return &t.src
}

func (t *team) runPiece(l *lane, p *pass, piece window, workers crew, step uint64) {
	b := t.board
	if workers != 1<<t.me {
		l.write(t.pages.flag(&b.ready[t.me]), step)
	}
	if workers != 0 {
		for i := range t.mates {
			if i != t.me {
				l.wait(t.pages.flag(&b.ready[i]), step)
			}
		}
		if t.work(l, p, piece, workers); workers.first() != t.me {
			l.write(t.pages.flag(&b.worked[t.me]), step)
		}
	}
	switch done := t.pages.flag(&b.done); {
	case workers.first() != t.me:
		l.wait(done, step)
	case len(t.mates) > 1:
		for i := range t.mates {
			if i != t.me && workers.has(i) {
				l.wait(t.pages.flag(&b.worked[i]), step)
			}
		}
		l.write(done, step)
	}
}

// work queues this worker's share of a piece.
func (t *team) work(l *lane, p *pass, piece window, workers crew) {
	for side, staged := range t.staged {
		for ; staged != 0; staged &= staged - 1 {
			t.operands(side)[staged.first()].holds = piece
		}
	}
	if l.flush() {
		batch := l.folds(p.spec, t.severalGPUs)
		t.addMoves(batch, p, piece, workers)
		l.check(batch.End())
	}
}

// meetInCapture is arrive and readPosts for a captured pass, whose workers are the first mates of all GPUs. It waits
// for all mates, and then until all have opened the leader's flags.
func (t *team) meetInCapture(l *lane, mine *post) crew {
	meet := func() {
		t.arrive(l, mine, 0)
		l.await(func() bool { return t.board.complete.Load() >= t.passes })
	}
	workers := t.firstOnGPUs()
	if t.me == 0 {
		mine.flags = l.newFlags(2 * workers.size() * len(t.mates))
	}
	meet()
	t.readPosts(l, workers.has(t.me))
	t.flags = t.board.slot(t.passes).posts[0].flags
	l.flag(t.flags, 0)
	meet()
	return workers
}

// replayPiece is runPiece for a graph, which has a ready flag and a done flag between each worker and each mate.
func (t *team) replayPiece(l *lane, p *pass, piece window, workers crew) {
	const ready, done = 0, 1
	between := func(worker, mate, kind int) flag {
		return l.flag(t.flags, 2*(workers.place(worker)*len(t.mates)+mate)+kind)
	}
	others := func(among crew, do func(int)) {
		for i := range t.mates {
			if i != t.me && among.has(i) {
				do(i)
			}
		}
	}
	others(workers, func(w int) { l.write(between(w, t.me, ready), raised) })
	if workers.has(t.me) {
		others(^crew(0), func(i int) { l.consume(between(t.me, i, ready)) })
		t.work(l, p, piece, workers)
		others(^crew(0), func(i int) { l.write(between(t.me, i, done), raised) })
	}
	others(workers, func(w int) { l.consume(between(w, t.me, done)) })
}
