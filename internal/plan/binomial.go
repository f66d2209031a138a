package plan

import "slices"

// A handover is an edge of the binomial tree that gathers and scatters: the blocks of ranks travel
// between the first of those ranks and its parent.
type handover struct {
	round  int
	parent int
	ranks  span
}

// handovers returns this rank's edges from the root downward, and the ranks whose blocks pass
// through it.
func (b *builder) handovers() (edges []handover, through span) {
	through = span{0, b.n}
	for round, s := range splits(b.n, b.rank) {
		holder := s.from
		if s.from <= b.Root && b.Root < s.to {
			holder = b.Root
		}
		_, other := s.halves(holder)
		if b.rank == other.from {
			through = other
		} else if b.rank != holder {
			continue
		}
		edges = append(edges, handover{round, holder, other})
	}
	return edges, through
}

// depot returns a function that says where the blocks of some ranks lie on their way through this
// rank: in all at the root, in own at a leaf, and in a temporary between.
func (b *builder) depot(parts blocks, through span, all, own region) func(ranks span) region {
	held, store := parts.between(through.from, through.to), own
	if b.rank == b.Root {
		store = all
	} else if through.len() > 1 {
		store = b.temp(held.len())
	}
	return func(ranks span) region { return store.part(parts.between(ranks.from, ranks.to).within(held)) }
}

// gatherUp brings each rank's own part into the root's Dst.
func (b *builder) gatherUp(parts blocks, own region) {
	edges, through := b.handovers()
	place := b.depot(parts, through, b.dst(parts.whole), own)
	b.copy(place(span{b.rank, b.rank + 1}), own)
	end := b.stage + rounds(b.n)
	for _, edge := range slices.Backward(edges) {
		b.stage = end - edge.round
		if edge.parent == b.rank {
			b.recv(edge.ranks.from, place(edge.ranks))
		} else {
			b.send(edge.parent, place(edge.ranks))
		}
	}
}

func treeGather(b *builder) { b.gatherUp(b.blocks, b.src(b.own())) }

func treeScatter(b *builder) {
	edges, through := b.handovers()
	place := b.depot(b.blocks, through, b.src(b.blocks.whole), b.dst(b.own()))
	for _, edge := range edges {
		b.stage = edge.round
		if edge.parent == b.rank {
			b.send(edge.ranks.from, place(edge.ranks))
		} else {
			b.recv(edge.parent, place(edge.ranks))
		}
	}
	b.stage++
	b.copy(b.dst(b.own()), place(span{b.rank, b.rank + 1}))
}
