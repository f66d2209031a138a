package plan

import "math/bits"

// The load of each algorithm. The simulator's tests hold these formulas against the real plans.

// changing returns what bytes weigh on a port whose peer keeps changing, so that streams start cold
// and overlap at the receiver. The teams of a host share the port.
func (s shape) changing(bytes int) int { return bytes * s.perHost * 9 / 8 }

// fanned returns what bytes weigh on a port that talks to all peers at once.
func (s shape) fanned(bytes int) int {
	if s.n == 2 {
		return bytes
	}
	return bytes * s.perHost * 5 / 4
}

// rest returns bytes without one team's share.
func (s shape) rest(bytes int) int { return bytes - bytes/s.count() }

// blockBytes returns the size of the longer buffer if all blocks were the longest, which is the one
// that all wait for.
func (s shape) blockBytes() int { return s.longest * s.size * s.blocks.n }

// exchange is the load of sending bytes to the others, and receiving as much, in one hop.
func (s shape) exchange(bytes, pieces int) load {
	return load{hops: 1, messages: 2 * (s.n - 1) * pieces, peers: s.n - 1, moved: 2 * bytes, wire: s.fanned(bytes)}
}

// star is the load of a root that sends bytes to the others, or receives them.
func (s shape) star(bytes, pieces int) load {
	return load{hops: 1, messages: (s.n-1)*pieces + 1, peers: s.n - 1, atRoot: bytes, wire: bytes}
}

func (l load) copying(bytes int) load {
	l.copied += bytes
	return l
}

func oneShotAllReduceLoad(s shape) load {
	return s.exchange((s.n-1)*s.bytes(), s.pieces(s.pieceBytes).n).copying(s.bytes())
}

func twoShotAllReduceLoad(s shape) load {
	half := s.exchange(s.rest(s.bytes()), s.pieces(s.n*s.pieceBytes).n)
	return half.then(half).copying(s.bytes() / s.n)
}

// blockExchange is the load of sending each rank a block, in so many pieces, and keeping one.
func (s shape) blockExchange(pieces int) load {
	return s.exchange(s.rest(s.blockBytes()), pieces).copying(s.longest * s.size)
}

func oneShotAllGatherLoad(s shape) load     { return s.blockExchange(1) }
func oneShotReduceScatterLoad(s shape) load { return s.blockExchange(s.piecesPerBlock(s.pieceBytes)) }
func pairwiseAllToAllLoad(s shape) load     { return s.blockExchange(s.piecesPerBlock(swapBytes)) }

func oneShotBroadcastLoad(s shape) load { return s.star((s.n-1)*s.bytes(), 1) }

// cachedBytes is the size past which each stream that a root folds after the first takes it half as
// long again. It lies between 1 and 16 MiB for four ranks on an AMD EPYC.
const cachedBytes = 4 << 20

func oneShotReduceLoad(s shape) load {
	l := s.star((s.n-1)*s.bytes(), s.pieces(s.pieceBytes).n)
	if l.atRoot += s.bytes(); s.bytes() > cachedBytes {
		l.atRoot += (s.n - 2) * s.bytes() / 2
	}
	return l
}

func twoShotBroadcastLoad(s shape) load {
	pieces, share := s.pieces((s.n-1)*s.pieceBytes).n, s.bytes()/(s.n-1)
	l := s.exchange(s.bytes()-share, pieces)
	l.hops, l.messages, l.moved, l.wire = 2, l.messages+s.n, l.moved+share, s.fanned(s.bytes())
	l.fill = s.bytes() / pieces
	return l
}

func twoShotReduceLoad(s shape) load {
	pieces := s.pieces(s.n * s.pieceBytes).n
	return s.exchange(s.rest(s.bytes()), pieces).then(s.star(s.rest(s.bytes()), pieces)).copying(s.bytes() / s.n)
}

func oneShotRootedLoad(s shape) load { return s.star(s.rest(s.bytes()), 1).copying(s.longest * s.size) }

func binomialLoad(s shape) load {
	depth, bytes := rounds(s.n), s.rest(s.bytes())
	return load{hops: depth, peers: depth, atRoot: bytes, wire: bytes, copied: s.longest * s.size, fill: bytes - bytes/depth}
}

// innerHops returns how many of the hops along a line of all teams are spared the network.
func (s shape) innerHops() int {
	if s.layout.Hosts() == 1 {
		return 0
	}
	return s.count() - s.visits
}

// ringPass is the load of one trip of bytes round the ring.
func (s shape) ringPass(bytes, slices int) load {
	hops := s.count() - 1
	return load{
		hops: hops, inner: s.innerHops(), messages: 2 * hops * slices, peers: 2, moved: 2 * s.rest(bytes), wire: s.rest(bytes),
		rails: min(s.smallest, slices), turns: s.count() * slices, trips: 1,
	}
}

func ringAllReduceLoad(s shape) load {
	slices := s.ringSlices(s.wideBytes() / s.count())
	return s.ringPass(s.wideBytes(), slices).then(s.ringPass(s.bytes(), slices)).copying(s.bytes())
}

func ringBlocksLoad(s shape) load {
	bytes := s.longest * s.wideSize * s.largest * s.count()
	l := s.ringPass(bytes, s.piecesPerBlock(s.pieceBytes)*s.largest)
	l.hops *= ceilDiv(s.largest, s.ringLanes())
	if s.Operation == ReduceScatter {
		return l.copying(s.bytes())
	}
	return l.copying(s.longest * s.size)
}

// linePass is the load of bytes flowing along a line of all teams.
func (s shape) linePass(bytes, pieces int) load {
	hops := s.count() - 1
	return load{
		hops: hops, inner: s.innerHops(), messages: 2 * pieces, peers: 2, moved: min(hops, 2) * bytes, wire: bytes,
		fill: (hops - 1 - s.innerHops()*3/4) * bytes / pieces, rails: min(s.smallest, pieces), turns: pieces, trips: 1,
	}
}

// treePass is the load of bytes flowing through the two binary trees.
func (s shape) treePass(bytes, pieces int) load {
	hops, piece := s.treeDepth(), bytes/pieces
	return load{
		hops: hops, messages: 3*hops + 2*(pieces-1), peers: min(s.count()-1, 4),
		moved: min(hops, 2) * bytes, wire: s.changing(bytes), fill: 2 * (hops - 1) * piece,
		rails: min(s.smallest, ceilDiv(pieces, 2)), turns: pieces, trips: 1,
	}
}

func ringBroadcastLoad(s shape) load { return s.linePass(s.bytes(), s.linePieces().n) }
func treeBroadcastLoad(s shape) load { return s.treePass(s.bytes(), s.treePieces().n) }

func ringReduceLoad(s shape) load {
	return s.linePass(s.wideBytes(), s.linePieces().n).copying(s.bytes())
}

func treeReduceLoad(s shape) load {
	return s.treePass(s.wideBytes(), s.treePieces().n).copying(s.bytes())
}

func treeAllReduceLoad(s shape) load { return treeReduceLoad(s).then(treeBroadcastLoad(s)) }

// chainPass is a line in rank order, which may enter a host more than once.
func (s shape) chainPass(pieces int) load {
	l := s.linePass(s.wideBytes(), pieces).copying(s.bytes())
	l.wire *= s.layout.teams[byRun].perHost
	return l
}

func chainAllReduceLoad(s shape) load {
	pieces := s.linePieces().n
	return s.chainPass(pieces).then(s.treePass(s.bytes(), pieces))
}

func chainReduceLoad(s shape) load {
	pieces := s.linePieces().n
	return s.chainPass(pieces).then(load{hops: 1, fill: s.bytes() / pieces})
}

func chainReduceScatterLoad(s shape) load {
	return s.chainPass(s.n * s.piecesPerBlock(s.pipelinePiece(s.count()))).then(load{hops: 1, peers: s.n - 1})
}

func doublingAllReduceLoad(s shape) load {
	swaps, pieces := bits.Len(uint(s.count()))-1, s.pieces(s.pieceBytes).n
	hops := swaps
	if s.count() > 1<<swaps {
		hops += 2
	}
	bytes := hops * s.wideBytes()
	return load{
		hops: hops, messages: 2 * hops * pieces, peers: rounds(s.count()), moved: 2 * bytes, copied: bytes,
		wire: s.changing(bytes), rails: min(s.smallest, pieces), turns: 2 * pieces, trips: 2,
	}
}

// logarithmicPass is the load of halving or doubling bytes, in Bruck's way or by splits.
func (s shape) logarithmicPass(bytes, slices int) load {
	hops := rounds(s.count())
	return load{
		hops: hops, messages: 2 * hops * slices, peers: hops, moved: 2 * s.rest(bytes),
		wire: s.changing(s.rest(bytes)), rails: min(s.smallest, slices), turns: slices, trips: 1,
	}
}

// splitPass adds that a team without an opposite doubles its partner's work.
func (s shape) splitPass(bytes, slices int) load {
	l := s.logarithmicPass(bytes, slices)
	if n := s.count(); n&(n-1) != 0 {
		extra := 2 * bytes >> (bits.TrailingZeros(uint(n)) + 1)
		l.messages, l.moved, l.wire = l.messages+l.hops*slices, l.moved+extra, l.wire+extra
	}
	return l
}

func halvingAllReduceLoad(s shape) load {
	slices := s.pieces(halvingBytes).n
	return s.splitPass(s.wideBytes(), slices).then(s.splitPass(s.bytes(), slices)).copying(s.wideBytes())
}

func halvingReduceScatterLoad(s shape) load {
	return s.splitPass(s.wideBytes(), 1).copying(s.wideBytes())
}
func doublingAllGatherLoad(s shape) load {
	return s.splitPass(s.bytes(), 1).copying(s.longest * s.size)
}

func bruckAllGatherLoad(s shape) load {
	l := s.logarithmicPass(s.bytes(), 1).copying(s.longest * s.size)
	l.peers = min(2*l.hops, s.count()-1)
	if s.bytes() > 0 {
		l.messages += l.hops - 1
		if l.hops > rounds(s.count()-1) && l.hops > 1 {
			l.hops-- // the last round sends only the team's own block, so it need not wait
		}
	}
	return l
}

// stepBytes is what a step costs by itself, in bytes copied.
const stepBytes = 128

func transposeLoad(s shape) load {
	hops, bytes := rounds(s.n), s.bruckScratch()
	return load{
		hops: hops, peers: min(2*hops, s.n-1), moved: 2 * bytes, wire: s.changing(bytes),
		copied: bytes + s.bruckParts().longest()*s.size*s.n + 2*s.n*stepBytes,
	}
}

func bruckAllReduceLoad(s shape) load { return transposeLoad(s).then(s.logarithmicPass(s.bytes(), 1)) }
func bruckReduceLoad(s shape) load    { return transposeLoad(s).then(binomialLoad(s)) }
