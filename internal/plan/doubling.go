package plan

import "math/bits"

// doublingAllReduce has pairs of teams swap all that they have, at distances 1, 2, 4 and so on.
// Both fold the lower team's value first, so they get the same bits. The teams beyond the greatest
// power of two hand their values in beforehand, and get the result afterward.
func doublingAllReduce(b *builder) {
	swaps := bits.Len(uint(b.count())) - 1
	pieces := b.pieces(b.pieceBytes)
	for k := range b.pipeline(pieces.n, 2*b.smallest, swaps+1) {
		b.rail = k % b.smallest
		piece, sibling := pieces.at(k), b.team^1<<swaps
		switch {
		case sibling < b.team:
			sum := b.contribution(piece)
			b.stage++
			b.sendTo(sibling, sum)
			b.stage += swaps + 1
			b.recvFrom(sibling, b.dst(piece))
			b.stage++
		case sibling < b.count():
			b.stage++
			sum := b.partial(piece.len())
			b.combine(sum, false, piece, b.fromTeam(sibling, true))
			b.swapAll(sum, b.dst(piece), swaps)
			b.sendTo(sibling, b.dst(piece))
		default:
			b.stage++
			b.swapAll(b.contribution(piece), b.dst(piece), swaps)
		}
		b.share(b.dst(piece), piece)
	}
}

// swapAll reduces the sums of the first 1<<swaps teams into each one's result. It begins in the
// next stage, and ends in a fresh one.
func (b *builder) swapAll(sum, result region, swaps int) {
	end := b.stage + swaps + 1
	for i := 0; i < swaps && b.leads(); i++ {
		b.stage++
		other := b.team ^ 1<<i
		b.sendTo(other, sum)
		operands := []Operand{sum.operand(), b.fromTeam(other, i == 0 && other+1<<swaps >= b.count())}
		if other < b.team {
			operands[0], operands[1] = operands[1], operands[0]
		}
		switch {
		case i < swaps-1:
			sum = b.partial(sum.count)
			b.fold(sum, false, operands...)
		case sum.Space == Src:
			b.foldOver(result, operands...)
		default:
			b.fold(result, true, operands...)
		}
	}
	b.stage = end
}
