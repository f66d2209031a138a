package plan

import "math/bits"

// A split cuts the teams [from, to) in two halves, of which the first may have one more. Splitting
// again and again serves any number of teams, and keeps the blocks of each half together.
type split struct{ from, middle, to int }

// splits returns the splits that lead from n teams down to team alone.
func splits(n, team int) []split {
	path := make([]split, 0, rounds(n))
	for from, to := 0, n; to-from > 1; {
		s := split{from, (from + to + 1) / 2, to}
		path = append(path, s)
		own, _ := s.halves(team)
		from, to = own.from, own.to
	}
	return path
}

// rounds returns the most splits that any of n teams has.
func rounds(n int) int { return bits.Len(uint(n - 1)) }

// halves returns the teams on team's side, and those on the other.
func (s split) halves(team int) (own, other span) {
	if team < s.middle {
		return span{s.from, s.middle}, span{s.middle, s.to}
	}
	return span{s.middle, s.to}, span{s.from, s.middle}
}

// partners returns the team that takes over the other half's blocks from team, and those from which
// team takes over its own half's. A team with no opposite leans on the last of the other half.
func (s split) partners(team int) (taker int, givers span) {
	distance := s.middle - s.from
	switch opposite := team - distance; {
	case team < s.middle && team+distance < s.to:
		return team + distance, span{team + distance, team + distance + 1}
	case team < s.middle:
		return s.to - 1, span{}
	case team == s.to-1: // the first half may have one more
		return opposite, span{opposite, s.middle}
	default:
		return opposite, span{opposite, opposite + 1}
	}
}

// halve reduces parts, until each team's leader has its own in result.
func (b *builder) halve(parts blocks, result region) {
	end := b.stage + 1 + rounds(b.count())
	sum, held := b.contribution(parts.whole), parts.whole
	path := splits(b.count(), b.team)
	for round := 0; round < len(path) && b.leads(); round++ {
		b.stage++
		own, other := path[round].halves(b.team)
		taker, givers := path[round].partners(b.team)
		b.sendTo(taker, sum.part(parts.between(other.from, other.to).within(held)))

		kept := parts.between(own.from, own.to)
		sum, held = sum.part(kept.within(held)), kept
		operands := []Operand{sum.operand()}
		for giver := givers.from; giver < givers.to; giver++ {
			operands = append(operands, b.fromTeam(giver, round == 0))
		}
		last := round == len(path)-1
		if last {
			sum = result
		} else if sum.Space == Src {
			sum = b.partial(kept.len())
		}
		b.fold(sum, last, operands...)
	}
	b.stage = end
}

// double is halve backward: it spreads each leader's part of Dst to all ranks.
func (b *builder) double(parts blocks) {
	end := b.stage + rounds(b.count())
	path := splits(b.count(), b.team)
	for round := len(path) - 1; round >= 0; round-- {
		b.stage = end - 1 - round
		own, other := path[round].halves(b.team)
		taker, givers := path[round].partners(b.team)
		for giver := givers.from; giver < givers.to; giver++ {
			b.sendTo(giver, b.dst(parts.between(own.from, own.to)))
		}
		b.recvFrom(taker, b.dst(parts.between(other.from, other.to)))
	}
	b.stage = end
	b.share(b.dst(parts.whole), parts.whole)
}

// halvingBytes is the slice of an all-reduce that is halved and doubled as one. A leader may keep
// two of them in scratch memory.
const halvingBytes = MaxFold

func halvingAllReduce(b *builder) {
	slices := b.pieces(halvingBytes)
	for k := range b.pipeline(slices.n, 2*b.smallest, 2*rounds(b.count())) {
		b.rail = k % b.smallest
		parts := b.cut(slices.at(k), b.count())
		b.halve(parts, b.dst(parts.at(b.team)))
		b.double(parts)
	}
}

func halvingReduceScatter(b *builder) {
	parts, members := b.teamBlocks(), b.members(b.team)
	if len(members) == 1 {
		b.halve(parts, b.dst(b.own()))
		return
	}
	ours := parts.at(b.team)
	result := b.temp(ours.len())
	b.halve(parts, result)
	if !b.leads() {
		b.recv(b.leader(b.team), b.dst(b.own()))
		return
	}
	for _, rank := range members[1:] {
		b.send(rank, result.part(b.blocks.at(rank).within(ours)))
	}
	b.copy(b.dst(b.own()), result.part(b.own()))
}

func doublingAllGather(b *builder) {
	b.collect()
	b.double(b.teamBlocks())
}
