package plan

// A chain reduces in rank order with a fixed number of peers: partial results flow along the line
// from rank 0 to the last rank, and each team folds its ranks in behind what it received.

func chainAllReduce(b *builder) {
	last := b.count() - 1
	trees := [2]node{b.binaryTree(last, 0), b.binaryTree(last, 1)}
	line, pieces := b.line(last, -1), b.linePieces()
	for k := range b.pipeline(pieces.n, 2, 1) {
		b.rail = k / 2 % b.smallest
		b.reduceToRoot(line, pieces.at(k))
		b.spreadDown(trees[k%2], pieces.at(k))
	}
}

func chainReduce(b *builder) {
	b.eachLinePiece(b.count()-1, -1, func(line node, piece span) {
		b.chainTo(b.Root, b.dst(piece), line, piece)
	})
}

func chainReduceScatter(b *builder) {
	line := b.line(b.count()-1, -1)
	pieces := b.piecesPerBlock(b.pipelinePiece(b.count()))
	for k := range b.pipeline(b.n*pieces, 1, 1) {
		b.rail = k % b.smallest
		owner := k / pieces
		piece := b.cut(b.blocks.at(owner), pieces).at(k % pieces)
		b.chainTo(owner, b.dst(b.inOwn(piece)), line, piece)
	}
}

// chainTo reduces the elements s along the line, whose end hands them to owner, who has them in dst.
func (b *builder) chainTo(owner int, dst region, line node, s span) {
	end := b.leader(b.count() - 1)
	result := dst
	if b.rank == end && owner != end {
		result = b.temp(s.len())
	}
	b.reduceUp(line, s, result)
	switch {
	case owner == end:
	case b.rank == end:
		b.send(owner, result)
	case b.rank == owner:
		b.recv(end, dst)
	}
}
