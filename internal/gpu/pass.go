package gpu

import (
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A pass is one fused step of a team. Mates that have no source or no destination in it post none.
type pass struct {
	shape  shape
	spec   kernels.Spec
	blocks blocks // for the shape whole, only count
}

// A shape says which sources go to which destinations.
type shape uint8

const (
	whole      shape = iota // all sources, folded, to all destinations
	collect                 // each mate's source to its rank's block of all destinations
	distribute              // each mate's block of all sources, folded, to its destination
	transpose               // block j of mate i's source to block i of mate j's destination
)

// blocks gives the elements of each rank's block: count, unless there is a list.
type blocks struct {
	count  int
	counts []int
}

func (b blocks) of(rank int) int {
	if b.counts == nil {
		return b.count
	}
	return b.counts[rank]
}

// before returns the elements in the blocks of all lower ranks.
func (b blocks) before(rank int) (sum int) {
	if b.counts == nil {
		return b.count * rank
	}
	for _, n := range b.counts[:rank] {
		sum += n
	}
	return sum
}

// patience returns how long this mate waits to become a worker: about what it would cost if it did not. On one GPU
// that is two switches between processes; on several, also the time for others to move its share. The first miss of
// a series is dearer, since the mate that steps in may have to map every buffer.
func (t *team) patience(bytes int) time.Duration {
	const switches, longest, bytesPerNanosecond = 300 * time.Microsecond, 3 * time.Millisecond, 100
	switch {
	case t.mates[t.me].gpu != t.me:
		return 0
	case !t.missed:
		return longest
	case t.severalGPUs:
		return min(switches+time.Duration(bytes/bytesPerNanosecond), longest)
	}
	return switches
}

// run queues this mate's part of a pass, as the comment on board lays out.
func (t *team) run(l *lane, sig signature, p pass, dst, src region) {
	b := t.board
	if t.passes++; t.party != nil {
		t.meet(l, sig, p, dst, src)
		return
	}
	mine := post{sig, l.lend(dst, true, t.sameContext), l.lend(src, false, t.sameContext)}
	if !l.await(func() bool { return b.complete.Load()+uint64(len(b.slots)) > t.passes }) {
		return
	}
	b.slot(t.passes).posts[t.me] = mine
	workers := b.arrive(t.passes, t.me, len(t.mates), t.patience(max(dst.bytes, src.bytes)))
	t.missed = workers == 0
	if workers != 1<<t.me {
		l.write(t.pages.flag(&b.ready[t.me]), t.passes)
	}
	if workers != 0 {
		t.work(l, p, workers)
	}
	switch done := t.pages.flag(&b.done); {
	case workers.first() != t.me:
		l.wait(done, t.passes)
	case len(t.mates) > 1:
		for i := range t.mates {
			if i != t.me && workers.has(i) {
				l.wait(t.pages.flag(&b.worked[i]), t.passes)
			}
		}
		l.write(done, t.passes)
	}
	l.copyBack()
}

// work checks the posts, and queues this worker's share.
func (t *team) work(l *lane, p pass, workers crew) {
	s, posts := t.session, t.board.slot(t.passes).posts[:len(t.mates)]
	for i, m := range t.mates {
		if posts[i].signature != posts[0].signature {
			l.check(s.mismatch(t.mates[0].rank, posts[0].signature, m.rank, posts[i].signature))
			return
		}
	}
	for i, m := range t.mates {
		var err1, err2 error
		t.dst[i], err1 = s.device.resolve(m.process, &posts[i].dst)
		t.src[i], err2 = s.device.resolve(m.process, &posts[i].src)
		if !l.check(err1) || !l.check(err2) {
			return
		}
	}
	for i := range t.mates {
		if i != t.me {
			l.wait(t.pages.flag(&t.board.ready[i]), t.passes)
		}
	}
	if l.flush() {
		batch := l.folds(p.spec)
		t.addMoves(batch, p, workers)
		l.check(batch.End())
	}
	if workers.first() != t.me {
		l.write(t.pages.flag(&t.board.worked[t.me]), t.passes)
	}
}

// addMoves adds this worker's share of a pass to a batch.
func (t *team) addMoves(batch interface {
	Add(dsts, srcs []driver.Ptr, count int)
}, p pass, workers crew) {
	dstSpace, srcSpace := &t.space[0], &t.space[1]
	add := func(dsts []driver.Ptr, dstAt int, srcs []driver.Ptr, srcAt, count int) {
		if srcs = present(srcSpace[:0], srcs, srcAt*p.spec.In.Size()); len(srcs) > 0 {
			batch.Add(present(dstSpace[:0], dsts, dstAt*p.spec.Out.Size()), srcs, count)
		}
	}
	dst, src := t.dst[:len(t.mates)], t.src[:len(t.mates)]
	if p.shape == whole {
		const unit = 256 // elements, so that every share is as well aligned as the whole
		share := (p.blocks.count + workers.size()*unit - 1) / (workers.size() * unit) * unit
		from := min(share*workers.place(t.me), p.blocks.count)
		add(dst, from, src, from, min(share, p.blocks.count-from))
		return
	}
	for i, m := range t.mates {
		if !t.serves(i, workers) {
			continue
		}
		switch at, count := p.blocks.before(m.rank), p.blocks.of(m.rank); p.shape {
		case collect:
			add(dst, at, src[i:i+1], 0, count)
		case distribute:
			add(dst[i:i+1], 0, src, at, count)
		case transpose:
			for j, to := range t.mates {
				add(dst[j:j+1], at, src[i:i+1], p.blocks.before(to.rank), count)
			}
		}
	}
}

// present appends the addresses that are not zero, moved by offset.
func present(to, addrs []driver.Ptr, offset int) []driver.Ptr {
	for _, p := range addrs {
		if p != 0 {
			to = append(to, p+driver.Ptr(offset))
		}
	}
	return to
}

// serves reports whether this worker moves a mate's block: the worker on that mate's GPU does, if there is one.
func (t *team) serves(mate int, workers crew) bool {
	if local := t.mates[mate].gpu; workers.has(local) {
		return local == t.me
	}
	return mate%workers.size() == workers.place(t.me)
}
