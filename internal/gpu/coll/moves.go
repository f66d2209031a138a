package coll

import "github.com/tutti/tutti/internal/gpu/driver"

// An Operand is a local rank's buffer in a pass.
type Operand struct {
	Addr  driver.Ptr // zero for none
	Holds Window
}

// A batch takes moves, as kernels.Batch does.
type batch interface {
	Add(dsts, srcs []driver.Ptr, count int)
}

// AddMoves adds this worker's share of a piece of a pass, whose operands are in t, to a batch.
func (t *Layout) AddMoves(b batch, p *Pass, piece Window, workers RankSet) {
	dst, src := t.Dst[:len(t.LocalRanks)], t.Src[:len(t.LocalRanks)]
	if p.Rails == 0 {
		t.addWindow(b, p, piece, workers, dst, src)
	}
	for i := range p.Rails {
		rail := p.Rail(i)
		common := Window{max(rail.From, piece.From), min(rail.To, piece.To)}
		if common.Length() <= 0 {
			continue
		} else if p.Inward {
			dst[i].Holds = rail
			t.addWindow(b, p, common, workers, dst[i:i+1], src)
		} else {
			src[i].Holds = rail
			t.addWindow(b, p, common, workers, dst, src[i:i+1])
		}
	}
}

func (t *Layout) addWindow(b batch, p *Pass, w Window, workers RankSet, dst, src []Operand) {
	// A buffer with one block has it where one with many has its first.
	addresses := func(list []driver.Ptr, operands []Operand, block, size int) []driver.Ptr {
		for _, o := range operands {
			if o.Addr != 0 {
				list = append(list, o.Addr+driver.Ptr((p.Blocks.Before(block, o.Holds)+w.From-o.Holds.From)*size))
			}
		}
		return list
	}
	add := func(dst []Operand, dstBlock int, src []Operand, srcBlock, count int) {
		if srcs := addresses(t.space[1][:0], src, srcBlock, p.Spec.In.Size()); len(srcs) > 0 {
			b.Add(addresses(t.space[0][:0], dst, dstBlock, p.Spec.Out.Size()), srcs, w.Clip(count))
		}
	}
	switch p.Shape {
	case Whole:
		w = w.share(workers.Place(t.Me), workers.Size())
		add(dst, 0, src, 0, p.Blocks.Count)
	case Blockwise:
		for rank := workers.Place(t.Me); rank < p.Ranks; rank += workers.Size() {
			add(dst, rank, src, rank, p.Blocks.Of(rank))
		}
	}
	for i, m := range t.LocalRanks {
		if !t.serves(i, workers) {
			continue
		}
		switch count := p.Blocks.Of(m.Rank); p.Shape {
		case collect:
			add(dst, m.Rank, src[i:i+1], 0, count)
		case distribute:
			add(dst[i:i+1], 0, src, m.Rank, count)
		case Transpose:
			for j, to := range t.LocalRanks {
				add(dst[j:j+1], m.Rank, src[i:i+1], to.Rank, count)
			}
		}
	}
}

// serves reports whether this worker moves a local rank's block: the worker on that local rank's GPU does, if there is
// one.
func (t *Layout) serves(localRank int, workers RankSet) bool {
	if local := t.LocalRanks[localRank].GPU; workers.Has(local) {
		return local == t.Me
	}
	return localRank%workers.Size() == workers.Place(t.Me)
}

// Runs visits the runs of bytes that a piece has in one of this local rank's buffers, which holds a window, with their
// offsets there and in the staging buffer.
func (t *Layout) Runs(p *Pass, holds, piece Window, blocked bool, size int, visit func(at, staged driver.Ptr, bytes int)) {
	switch {
	case !blocked:
		visit(driver.Ptr((piece.From-holds.From)*size), 0, piece.Clip(p.Blocks.Of(t.LocalRanks[t.Me].Rank))*size)
	case piece.From == holds.From && piece.To >= min(holds.To, p.Blocks.Longest()):
		visit(0, 0, p.Blocks.Before(p.Ranks, piece)*size)
	default:
		for rank := range p.Ranks {
			at, staged := p.Blocks.Before(rank, holds)+piece.From-holds.From, p.Blocks.Before(rank, piece)
			visit(driver.Ptr(at*size), driver.Ptr(staged*size), piece.Clip(p.Blocks.Of(rank))*size)
		}
	}
}

// AddPulls adds the moves that give this local rank its results for a piece, out of a slot of all local ranks' buffers.
// A slot has room for a piece of each rail.
func (t *Layout) AddPulls(b batch, p *Pass, results driver.Ptr, buffers []driver.Ptr, slot driver.Ptr, room int, piece func(rail int) Window) {
	dst, src := t.Dst[:len(t.LocalRanks)], t.Src[:len(t.LocalRanks)]
	clear(dst)
	dst[t.Me] = Operand{results, Everything}
	if p.Outward() {
		for rail := range p.Rails {
			clear(src)
			src[rail] = Operand{buffers[rail] + slot, piece(rail)}
			t.addWindow(b, p, piece(rail), 1<<t.Me, dst, src)
		}
		return
	}
	rail := 0
	if p.Inward {
		rail, dst[t.Me].Holds = t.Me, p.Rail(t.Me)
	}
	for i, m := range t.LocalRanks {
		if src[i] = (Operand{}); !p.Rooted || m.Rank == p.Root {
			src[i] = Operand{buffers[i] + slot + driver.Ptr(rail*room), piece(rail)}
		}
	}
	t.addWindow(b, p, piece(rail), 1<<t.Me, dst, src)
}
