package plan

// Every stands for all ranks at one end of a Move.
const Every = -1

// A Move is a part of a collective among ranks that reach each other's memory, where no message is needed. It folds a
// block of the Src of one rank, or of every rank in their order, into a block of the Dst of one rank or of every rank.
// A buffer with one block has only block 0.
type Move struct {
	From, To           int
	SrcBlock, DstBlock int
	Count              int
}

// Block returns the move's block in the one buffer that has many, or else 0.
func (m Move) Block() int { return max(m.SrcBlock, m.DstBlock) }

// Moves returns how many moves make up the call among so many ranks. They may run in any order, unless they are those of
// an AllToAll in place.
func (r *Request) Moves(ranks int) int {
	dst, src := r.Operation.Extents(true)
	return dst.Blocks(ranks) * src.Blocks(ranks)
}

// Move returns one of them. It has no Count if the call is pairwise.
func (r *Request) Move(ranks, i int) Move {
	m := Move{From: Every, To: Every, Count: r.Count}
	if dst, src := r.Operation.Extents(false); src == Unused {
		m.From = r.Root
	} else if dst == Unused {
		m.To = r.Root
	}
	dst, src := r.Operation.Extents(true)
	if src == AllBlocks {
		m.SrcBlock, m.To, i = i%ranks, i%ranks, i/ranks
	}
	if dst == AllBlocks {
		m.DstBlock, m.From = i, i
	}
	if r.Pairwise() {
		m.Count = 0
	} else if r.Uneven {
		m.Count = r.Counts[m.Block()]
	}
	return m
}

// Sends reports whether one rank has a block for another in a pairwise call.
func (r *Request) Sends(from, to int) bool {
	_, src := r.Operation.Extents(from == r.Root)
	dst, _ := r.Operation.Extents(to == r.Root)
	return src != Unused && dst != Unused
}
