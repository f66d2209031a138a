package plan

// In a ring each team sends only to the next, so a link carries one steady stream. The data goes
// round in slices of one chunk for each team.

// ringLanes returns how many slices go round at once: two on each rail, so that one is on the wire
// while the other is being folded.
func (s shape) ringLanes() int { return 2 * s.smallest }

// ringSlices returns into how many slices to cut bytes for each team. It fills up the last wave, as
// far as the chunks stay worth a message.
func (s shape) ringSlices(bytes int) int {
	needed := max(ceilDiv(bytes, s.pieceBytes), 1)
	full := ceilDiv(needed, s.ringLanes()) * s.ringLanes()
	return max(needed, min(full, bytes/(nearPieceBytes/2)))
}

// ringReduce passes partial results round, until each team's leader has its own chunk in result.
// It takes a stage for each team.
func (b *builder) ringReduce(chunk func(team int) span, result region) {
	next, previous := b.beside(+1), b.beside(-1)
	sum := b.contribution(chunk(previous))
	for hop := 1; hop < b.count(); hop++ {
		b.stage++
		b.sendTo(next, sum)
		s, last := chunk(b.beside(-1-hop)), hop == b.count()-1
		if sum = result; !last {
			sum = b.partial(s.len())
		}
		b.combine(sum, last, s, b.fromTeam(previous, hop == 1))
	}
	b.stage++
}

// ringGather passes each team's chunk round, starting with own. It takes a stage for each team.
func (b *builder) ringGather(chunk func(team int) span, own region) {
	next, previous := b.beside(+1), b.beside(-1)
	held, s := own, chunk(b.team)
	for hop := 1; hop < b.count(); hop++ {
		incoming := chunk(b.beside(-hop))
		b.sendTo(next, held)
		b.recvFrom(previous, b.dst(incoming))
		b.share(held, s)
		held, s = b.dst(incoming), incoming
		b.stage++
	}
	b.share(held, s)
}

func ringAllReduce(b *builder) {
	slices := b.cut(b.blocks.whole, b.ringSlices(b.wideBytes()/b.count()))
	for k := range b.pipeline(slices.n, b.ringLanes(), 2*b.count()-2) {
		b.rail = k % b.smallest
		chunks := b.cut(slices.at(k), b.count())
		result := b.dst(chunks.at(b.team))
		b.ringReduce(chunks.at, result)
		b.ringGather(chunks.at, result)
	}
}

// eachBlockRing calls run for each slice of an operation with a block for each rank. On rail i the
// chunks are pieces of the blocks of each team's i-th rank, who leads; own is this rank's piece, as
// counted in the shorter buffer. A team that has no such rank has an empty chunk.
func (b *builder) eachBlockRing(run func(chunk func(team int) span, own span)) {
	pieces := b.ringSlices(b.longest * b.wideSize * b.smallest) // on all rails together
	pieces = ceilDiv(pieces, b.smallest)
	for k := range b.pipeline(pieces*b.largest, b.ringLanes(), b.count()-1) {
		b.rail = k % b.largest
		chunk := func(team int) span {
			if members := b.members(team); b.rail < len(members) {
				return b.cut(b.blocks.at(members[b.rail]), pieces).at(k / b.largest)
			}
			return span{}
		}
		var own span
		if s := chunk(b.team); b.leads() && s.len() > 0 {
			own = b.inOwn(s)
		}
		run(chunk, own)
	}
}

func ringReduceScatter(b *builder) {
	b.eachBlockRing(func(chunk func(int) span, own span) { b.ringReduce(chunk, b.dst(own)) })
}

func ringAllGather(b *builder) {
	b.eachBlockRing(func(chunk func(int) span, own span) { b.ringGather(chunk, b.src(own)) })
}
