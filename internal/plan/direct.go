package plan

// In the direct algorithms data goes straight to the rank that needs it, and each element is
// reduced in one Fold, in rank order.

func (b *builder) everybody() []int { return b.layout.teams[inRankOrder].ranks }

// alone is every operation on one rank.
func alone(b *builder) {
	all := b.blocks.whole
	switch b.Operation {
	case Barrier, Broadcast:
	case AllReduce, Reduce, ReduceScatter:
		b.fold(b.dst(all), true, b.src(all).operand())
	default:
		b.copy(b.dst(all), b.src(all))
	}
}

// directReduceScatter sends each rank its share of Src, and reduces this rank's into result.
func (b *builder) directReduceScatter(share func(rank int) span, result region) {
	for peer := range b.others(+1) {
		b.send(peer, b.src(share(peer)))
	}
	b.fold(result, true, b.inputs(nil, b.everybody(), share(b.rank))...)
}

// directAllGather sends own to each rank, and receives their blocks of Dst.
func (b *builder) directAllGather(parts blocks, own region) {
	for peer := range b.others(+1) {
		b.send(peer, own)
	}
	for peer := range b.others(-1) {
		b.recv(peer, b.dst(parts.at(peer)))
	}
	b.copy(b.dst(parts.at(b.rank)), own)
}

// oneShotAllGather is also a barrier, whose blocks are empty.
func oneShotAllGather(b *builder) { b.directAllGather(b.blocks, b.src(b.own())) }

func oneShotReduceScatter(b *builder) {
	pieces := b.piecesPerBlock(b.pieceBytes)
	for k := range b.pipeline(pieces, 1, 1) {
		share := func(rank int) span { return b.cut(b.blocks.at(rank), pieces).at(k) }
		b.directReduceScatter(share, b.dst(b.inOwn(share(b.rank))))
	}
}

func oneShotAllReduce(b *builder) {
	pieces := b.pieces(b.pieceBytes)
	for k := range b.pipeline(pieces.n, 1, 1) {
		piece := pieces.at(k)
		for peer := range b.others(+1) {
			b.send(peer, b.src(piece))
		}
		b.foldOver(b.dst(piece), b.inputs(nil, b.everybody(), piece)...)
	}
}

func twoShotAllReduce(b *builder) {
	pieces := b.pieces(b.n * b.pieceBytes)
	for k := range b.pipeline(pieces.n, 1, 1) {
		shares := b.cut(pieces.at(k), b.n)
		result := b.dst(shares.at(b.rank))
		b.directReduceScatter(shares.at, result)
		b.stage++
		b.directAllGather(shares, result)
	}
}

func oneShotReduce(b *builder) {
	pieces := b.pieces(b.pieceBytes)
	for k := range b.pipeline(pieces.n, 1, 1) {
		piece := pieces.at(k)
		if b.rank == b.Root {
			b.fold(b.dst(piece), true, b.inputs(nil, b.everybody(), piece)...)
		} else {
			b.send(b.Root, b.src(piece))
		}
	}
}

func twoShotReduce(b *builder) {
	pieces := b.pieces(b.n * b.pieceBytes)
	for k := range b.pipeline(pieces.n, 1, 1) {
		shares := b.cut(pieces.at(k), b.n)
		result := b.result(shares.at(b.rank))
		b.directReduceScatter(shares.at, result)
		b.stage++
		if b.rank != b.Root {
			b.send(b.Root, result)
			continue
		}
		for peer := range b.others(-1) {
			b.recv(peer, b.dst(shares.at(peer)))
		}
	}
}

func oneShotBroadcast(b *builder) {
	all := b.dst(b.blocks.whole)
	if b.rank != b.Root {
		b.recv(b.Root, all)
		return
	}
	for peer := range b.others(+1) {
		b.send(peer, all)
	}
}

// twoShotBroadcast deals the data out to the other ranks, which exchange their shares.
func twoShotBroadcast(b *builder) {
	pieces := b.pieces((b.n - 1) * b.pieceBytes)
	for k := range b.pipeline(pieces.n, 1, 1) {
		shares := b.cut(pieces.at(k), b.n-1)
		share := func(rank int) region { return b.dst(shares.at(mod(rank-b.Root, b.n) - 1)) }
		if b.rank == b.Root {
			for peer := range b.others(+1) {
				b.send(peer, share(peer))
			}
			continue
		}
		b.recv(b.Root, share(b.rank))
		b.stage++
		for peer := range b.others(+1) {
			if peer != b.Root {
				b.send(peer, share(b.rank))
			}
		}
		for peer := range b.others(-1) {
			if peer != b.Root {
				b.recv(peer, share(peer))
			}
		}
	}
}

func oneShotGather(b *builder) {
	if b.rank != b.Root {
		b.send(b.Root, b.src(b.own()))
		return
	}
	for peer := range b.others(+1) {
		b.recv(peer, b.dst(b.blocks.at(peer)))
		b.stage++
	}
	b.copy(b.dst(b.blocks.at(b.rank)), b.src(b.own()))
}

func oneShotScatter(b *builder) {
	if b.rank != b.Root {
		b.recv(b.Root, b.dst(b.own()))
		return
	}
	for peer := range b.others(+1) {
		b.send(peer, b.src(b.blocks.at(peer)))
		b.stage++
	}
	b.copy(b.dst(b.own()), b.src(b.blocks.at(b.rank)))
}
