package plan

// Bruck's algorithms take ⌈log₂ n⌉ rounds for any n. In each, all send over the same distance.

// bruckGather spreads each leader's part of Dst to all ranks. The parts stay where they belong, so
// a run of them that passes the end of the buffer travels as two messages.
func (b *builder) bruckGather(parts blocks) {
	for distance := 1; distance < b.count(); distance *= 2 {
		count := min(distance, b.count()-distance)
		for i, s := range parts.around(b.team, count) {
			if i == 0 || s.len() > 0 {
				b.sendTo(b.beside(-distance), b.dst(s))
			}
		}
		for i, s := range parts.around(b.team+distance, count) {
			if i == 0 || s.len() > 0 {
				b.recvFrom(b.beside(distance), b.dst(s))
			}
		}
		b.stage++
	}
	b.share(b.dst(parts.whole), parts.whole)
}

func bruckAllGather(b *builder) {
	b.collect()
	b.bruckGather(b.teamBlocks())
}

// transpose sends each rank its part of Src. It returns where this rank's part of each rank's Src
// lies: entry s is that of the rank s places before this one.
//
// The distances shrink from round to round. Row s is what came from that rank: its parts for this
// rank and the following ones. Each round passes on the far half of each row, so the rows double in
// number, and all rounds together copy only n runs.
func (b *builder) transpose(parts blocks) []region {
	length := func(first, count int) int {
		runs := parts.around(b.rank+first, count)
		return runs[0].len() + runs[1].len()
	}
	rows := make([]region, b.n)
	var out []region
	for distance := 1 << (rounds(b.n) - 1); distance > 0; distance /= 2 {
		moving := ceilDiv(b.n-distance, 2*distance) // rows that have a far half
		short := min(distance, b.n-distance-(moving-1)*2*distance)
		near, far := length(0, distance), length(distance, min(distance, b.n-distance))
		in := b.temp((moving-1)*near + length(0, short))

		first := parts.around(b.rank+distance, min(distance, b.n-distance))
		out = append(out[:0], b.src(first[0]), b.src(first[1]))
		for i := range moving {
			s, arriving := 2*distance*i, near
			if i == moving-1 {
				arriving, far = length(0, short), length(distance, short)
			}
			if s > 0 {
				out = append(out, rows[s].part(span{near, near + far}))
			}
			rows[s+distance] = in.part(span{i * near, i*near + arriving})
		}
		b.send(b.beside(+distance), b.pack(out))
		b.recv(b.beside(-distance), in)
		b.stage++
	}
	rows[0] = b.src(parts.at(b.rank))
	for s := range rows {
		rows[s].count = rows[0].count
	}
	return rows
}

// pack takes a stage to put runs back to back.
func (b *builder) pack(runs []region) region {
	total := 0
	for _, run := range runs {
		total += run.count
	}
	packed := runs[0]
	if total > packed.count {
		packed = b.temp(total)
		at := 0
		for _, run := range runs {
			b.copy(packed.part(span{at, at + run.count}), run)
			at += run.count
		}
	}
	b.stage++
	return packed
}

func bruckAllToAll(b *builder) {
	for s, row := range b.transpose(b.blocks) {
		b.copy(b.dst(b.blocks.at(b.beside(-s))), row)
	}
}

// bruckFold brings this rank's part of all contributions here unreduced, and folds them in rank
// order.
func (b *builder) bruckFold(parts blocks, result region) {
	operands := make([]Operand, b.n)
	for s, row := range b.transpose(parts) {
		operands[b.beside(-s)] = row.operand()
	}
	b.fold(result, true, operands...)
	b.stage++
}

// bruckParts returns a part for each rank. Every rank gets n copies of its part, so they are as
// equal as can be.
func (s shape) bruckParts() blocks {
	if s.blocks.n == s.n {
		return s.blocks
	}
	return evenBlocks(s.blocks.whole, s.n, 1)
}

// bruckScratch returns the most bytes that a rank receives in transpose.
func (s shape) bruckScratch() int {
	longest, total := s.bruckParts().longest(), 0
	for distance := 1; distance < s.n; distance *= 2 {
		total += ceilDiv(s.n-distance, 2*distance) * min(distance*longest, s.blocks.whole.len())
	}
	return total * s.size
}

func bruckReduceScatter(b *builder) { b.bruckFold(b.blocks, b.dst(b.own())) }

func bruckAllReduce(b *builder) {
	parts := b.bruckParts()
	b.bruckFold(parts, b.dst(parts.at(b.rank)))
	b.bruckGather(parts)
}

func bruckReduce(b *builder) {
	parts := b.bruckParts()
	result := b.result(parts.at(b.rank))
	b.bruckFold(parts, result)
	b.gatherUp(parts, result)
}
