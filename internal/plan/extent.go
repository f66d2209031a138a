package plan

// An Extent says how much of a call one of a rank's buffers holds.
type Extent uint8

// The extents.
const (
	Unused    Extent = iota // the buffer does not matter on this rank
	OneBlock                // this rank's block, or all there is of an operation that has no blocks
	AllBlocks               // a block for each rank
)

// Extents returns what the two buffers of an operation hold, on its root or on another rank. An operation without a
// root gives the same for both. A Broadcast's root may have one buffer as both.
func (o Operation) Extents(root bool) (dst, src Extent) {
	at := &extents[o][0]
	if root {
		at = &extents[o][1]
	}
	return at.dst, at.src
}

var extents = [Scatter + 1][2]struct{ dst, src Extent }{
	Broadcast:     {{OneBlock, Unused}, {OneBlock, OneBlock}},
	AllReduce:     {{OneBlock, OneBlock}, {OneBlock, OneBlock}},
	Reduce:        {{Unused, OneBlock}, {OneBlock, OneBlock}},
	ReduceScatter: {{OneBlock, AllBlocks}, {OneBlock, AllBlocks}},
	AllGather:     {{AllBlocks, OneBlock}, {AllBlocks, OneBlock}},
	AllToAll:      {{AllBlocks, AllBlocks}, {AllBlocks, AllBlocks}},
	Gather:        {{Unused, OneBlock}, {AllBlocks, OneBlock}},
	Scatter:       {{OneBlock, Unused}, {OneBlock, AllBlocks}},
}

// Blocks returns how many blocks that is, among so many ranks.
func (e Extent) Blocks(ranks int) int {
	if e == AllBlocks {
		return ranks
	}
	return int(e)
}

// Rooted reports whether the operation has a root.
func (o Operation) Rooted() bool { return o <= Scatter && extents[o][0] != extents[o][1] }

// HasBlocks reports whether some buffer of the operation has a block for each rank.
func (o Operation) HasBlocks() bool {
	dst, src := o.Extents(true)
	return dst == AllBlocks || src == AllBlocks
}

// Reduces reports whether the operation takes a reduction.
func (o Operation) Reduces() bool { return o == AllReduce || o == Reduce || o == ReduceScatter }

// Pairwise reports whether only the two ends of each block know its length.
func (r *Request) Pairwise() bool {
	return r.Uneven && (r.Operation == AllToAll || r.Operation.Rooted())
}

// Between returns the elements of the block that rank sends to a peer, or receives from it, in a pairwise call.
func (r *Request) Between(rank, peer int, sending bool) int {
	switch {
	case r.Operation == AllToAll && !sending:
		return r.RecvCounts[peer]
	case r.Operation == AllToAll || rank == r.Root:
		return r.Counts[peer]
	}
	return r.Count
}
