package gpu

import "github.com/tutti/tutti/internal/gpu/driver"

// An operand is a mate's buffer in a pass.
type operand struct {
	addr  driver.Ptr // zero for none
	holds window
}

// A batch takes moves, as kernels.Batch does.
type batch interface {
	Add(dsts, srcs []driver.Ptr, count int)
}

// addMoves adds this worker's share of a piece of a pass, whose operands are in t, to a batch.
func (t *layout) addMoves(b batch, p *pass, piece window, workers crew) {
	dst, src := t.dst[:len(t.mates)], t.src[:len(t.mates)]
	if p.rails == 0 {
		t.addWindow(b, p, piece, workers, dst, src)
	}
	for i := range p.rails {
		rail := p.rail(i)
		common := window{max(rail.from, piece.from), min(rail.to, piece.to)}
		if common.length() <= 0 {
			continue
		} else if p.inward {
			dst[i].holds = rail
			t.addWindow(b, p, common, workers, dst[i:i+1], src)
		} else {
			src[i].holds = rail
			t.addWindow(b, p, common, workers, dst, src[i:i+1])
		}
	}
}

func (t *layout) addWindow(b batch, p *pass, w window, workers crew, dst, src []operand) {
	// A buffer with one block has it where one with many has its first.
	addresses := func(list []driver.Ptr, operands []operand, block, size int) []driver.Ptr {
		for _, o := range operands {
			if o.addr != 0 {
				list = append(list, o.addr+driver.Ptr((p.blocks.before(block, o.holds)+w.from-o.holds.from)*size))
			}
		}
		return list
	}
	add := func(dst []operand, dstBlock int, src []operand, srcBlock, count int) {
		if srcs := addresses(t.space[1][:0], src, srcBlock, p.spec.In.Size()); len(srcs) > 0 {
			b.Add(addresses(t.space[0][:0], dst, dstBlock, p.spec.Out.Size()), srcs, w.clip(count))
		}
	}
	switch p.shape {
	case whole:
		w = w.share(workers.place(t.me), workers.size())
		add(dst, 0, src, 0, p.blocks.count)
	case blockwise:
		for rank := workers.place(t.me); rank < p.ranks; rank += workers.size() {
			add(dst, rank, src, rank, p.blocks.of(rank))
		}
	}
	for i, m := range t.mates {
		if !t.serves(i, workers) {
			continue
		}
		switch count := p.blocks.of(m.rank); p.shape {
		case collect:
			add(dst, m.rank, src[i:i+1], 0, count)
		case distribute:
			add(dst[i:i+1], 0, src, m.rank, count)
		case transpose:
			for j, to := range t.mates {
				add(dst[j:j+1], m.rank, src[i:i+1], to.rank, count)
			}
		}
	}
}

// serves reports whether this worker moves a mate's block: the worker on that mate's GPU does, if there is one.
func (t *layout) serves(mate int, workers crew) bool {
	if local := t.mates[mate].gpu; workers.has(local) {
		return local == t.me
	}
	return mate%workers.size() == workers.place(t.me)
}

// runs visits the runs of bytes that a piece has in one of this mate's buffers, which holds a window, with their
// offsets there and in the staging buffer.
func (t *layout) runs(p *pass, holds, piece window, blocked bool, size int, visit func(at, staged driver.Ptr, bytes int)) {
	switch {
	case !blocked:
		visit(driver.Ptr((piece.from-holds.from)*size), 0, piece.clip(p.blocks.of(t.mates[t.me].rank))*size)
	case piece.from == holds.from && piece.to >= min(holds.to, p.blocks.longest()):
		visit(0, 0, p.blocks.before(p.ranks, piece)*size)
	default:
		for rank := range p.ranks {
			at, staged := p.blocks.before(rank, holds)+piece.from-holds.from, p.blocks.before(rank, piece)
			visit(driver.Ptr(at*size), driver.Ptr(staged*size), piece.clip(p.blocks.of(rank))*size)
		}
	}
}

// addPulls adds the moves that give this mate its results for a piece, out of a slot of all mates' buffers. A slot
// has room for a piece of each rail.
func (t *layout) addPulls(b batch, p *pass, results driver.Ptr, buffers []driver.Ptr, slot driver.Ptr, room int, piece func(rail int) window) {
	dst, src := t.dst[:len(t.mates)], t.src[:len(t.mates)]
	clear(dst)
	dst[t.me] = operand{results, everything}
	if p.outward() {
		for rail := range p.rails {
			clear(src)
			src[rail] = operand{buffers[rail] + slot, piece(rail)}
			t.addWindow(b, p, piece(rail), 1<<t.me, dst, src)
		}
		return
	}
	rail := 0
	if p.inward {
		rail, dst[t.me].holds = t.me, p.rail(t.me)
	}
	for i, m := range t.mates {
		if src[i] = (operand{}); !p.rooted || m.rank == p.root {
			src[i] = operand{buffers[i] + slot + driver.Ptr(rail*room), piece(rail)}
		}
	}
	t.addWindow(b, p, piece(rail), 1<<t.me, dst, src)
}
