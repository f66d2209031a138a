package coll

import (
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/plan"
)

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
	for rail := range max(p.Rails, 1) {
		holds := p.Rail(rail)
		if p.Inward {
			t.Dst[rail].Holds = holds
		} else if p.Outward() {
			t.Src[rail].Holds = holds
		}
		if common := piece.within(holds); common.Length() > 0 {
			t.addWindow(b, p, common, workers, rail)
		}
	}
}

// addWindow lowers the part that each move has in a window of a rail.
func (t *Layout) addWindow(b batch, p *Pass, w Window, workers RankSet, rail int) {
	addresses := func(list []driver.Ptr, operands []Operand, block, size int) []driver.Ptr {
		for _, o := range operands {
			if o.Addr != 0 {
				list = append(list, o.Addr+driver.Ptr((p.Before(block, o.Holds)+w.From-o.Holds.From)*size))
			}
		}
		return list
	}
	moves := p.Moves(p.Ranks)
	if moves == 1 {
		w = w.share(workers.Place(t.Me), workers.Size())
	}
	for i := range moves {
		m := p.Move(p.Ranks, i)
		if moves > 1 && !t.serves(i*p.Ranks/moves, workers) {
			continue
		}
		dst, src := t.of(&t.Dst, m.To), t.of(&t.Src, m.From)
		if p.Inward {
			dst, m.DstBlock = t.Dst[rail:][:1], m.Block()
		} else if p.Outward() {
			src, m.SrcBlock = t.Src[rail:][:1], m.Block()
		}
		if srcs := addresses(t.space[1][:0], src, m.SrcBlock, p.Spec.In.Size()); len(srcs) > 0 {
			b.Add(addresses(t.space[0][:0], dst, m.DstBlock, p.Spec.Out.Size()), srcs, w.Clip(m.Count))
		}
	}
}

// of returns the operands that the team has at one end of a move.
func (t *Layout) of(operands *[MaxLocalRanks]Operand, rank int) []Operand {
	if rank == plan.Every {
		return operands[:len(t.LocalRanks)]
	} else if i, ok := t.find(rank); ok {
		return operands[i:][:1]
	}
	return nil
}

func (t *Layout) find(rank int) (localRank int, ok bool) {
	return slices.BinarySearchFunc(t.LocalRanks, rank, func(m LocalRank, rank int) int { return m.Rank - rank })
}

// serves reports whether this worker moves a rank's block: the worker on that rank's GPU does, if there is one.
func (t *Layout) serves(rank int, workers RankSet) bool {
	if i, ok := t.find(rank); ok && workers.Has(t.LocalRanks[i].GPU) {
		return t.LocalRanks[i].GPU == t.Me
	}
	return rank%workers.Size() == workers.Place(t.Me)
}

// Runs visits the runs of bytes that a piece has in one of this local rank's buffers, which holds a window, with their
// offsets there and in the staging buffer.
func (t *Layout) Runs(p *Pass, holds, piece Window, blocked bool, size int, visit func(at, staged driver.Ptr, bytes int)) {
	switch {
	case !blocked:
		visit(driver.Ptr((piece.From-holds.From)*size), 0, piece.Clip(p.CountOf(t.LocalRanks[t.Me].Rank))*size)
	case piece.From == holds.From && p.Elements(piece) == p.Elements(holds):
		visit(0, 0, p.Before(p.Ranks, piece)*size)
	default:
		for rank := range p.Ranks {
			at, staged := p.Before(rank, holds)+piece.From-holds.From, p.Before(rank, piece)
			visit(driver.Ptr(at*size), driver.Ptr(staged*size), piece.Clip(p.CountOf(rank))*size)
		}
	}
}

// AddPulls adds the moves that give this local rank those of a piece's results that its buffer holds, out of a slot of
// all local ranks' buffers. A slot has room for a piece of each rail.
func (t *Layout) AddPulls(b batch, p *Pass, results Operand, buffers []driver.Ptr, slot driver.Ptr, room int, piece func(rail int) Window) {
	clear(t.Dst[:len(t.LocalRanks)])
	t.Dst[t.Me] = results
	if p.Outward() {
		for rail := range p.Rails {
			t.Src[rail] = Operand{buffers[rail] + slot, piece(rail)}
			t.addWindow(b, p, piece(rail).within(results.Holds), 1<<t.Me, rail)
		}
		return
	}
	rail := 0
	if p.Inward {
		rail, t.Dst[t.Me].Holds = t.Me, p.Rail(t.Me)
	}
	for i := range t.LocalRanks {
		t.Src[i] = Operand{buffers[i] + slot + driver.Ptr(rail*room), piece(rail)}
	}
	t.addWindow(b, p, piece(rail).within(results.Holds), 1<<t.Me, rail)
}
