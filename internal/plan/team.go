package plan

// The algorithms that scale run between teams. In the flat form of an algorithm each rank is a team,
// and in the two-level form the ranks of a host are one. For each piece of the data one rank leads
// the team: it folds the others' contributions in as they are needed, talks to the other leaders,
// and hands results on. The pieces take turns at who leads, which spreads that work.
//
// All ranks of a team run the same code, and the methods here give each its part.

// A shape is a call, and the teams between which an algorithm would run it.
type shape struct {
	*call
	*teams
}

// A teamPosition is a rank's team, and who leads the teams.
type teamPosition struct {
	team   int
	rail   int  // which rank of each team leads the current piece
	rooted bool // the root leads its team on every rail
}

func (b *builder) leader(team int) int {
	if b.rooted && b.of[b.Root] == team {
		return b.Root
	}
	members := b.members(team)
	return members[mod(b.rail, len(members))]
}

func (b *builder) leads() bool { return b.leader(b.team) == b.rank }

// beside returns the team that is distance after this one, going round.
func (b *builder) beside(distance int) int { return mod(b.team+distance, b.count()) }

func (b *builder) sendTo(team int, r region) {
	if b.leads() {
		b.send(b.leader(team), r)
	}
}

func (b *builder) recvFrom(team int, r region) {
	if b.leads() {
		b.recv(b.leader(team), r)
	}
}

// fromTeam returns the next message from team as an operand. If fresh, it is that team's
// [builder.contribution], and otherwise the result of a Fold.
func (b *builder) fromTeam(team int, fresh bool) Operand {
	return b.from(b.leader(team), !fresh || len(b.members(team)) > 1)
}

// combine has the leader fold the given operands, and then the team's elements s of Src, into dst.
func (b *builder) combine(dst region, final bool, s span, operands ...Operand) {
	if b.leads() {
		b.fold(dst, final, b.inputs(operands, b.members(b.team), s)...)
	} else {
		b.send(b.leader(b.team), b.src(s))
	}
}

// contribution returns where, after this stage, the leader has the team's reduction of s.
func (b *builder) contribution(s span) region {
	if len(b.members(b.team)) == 1 {
		return b.src(s)
	}
	sum := b.partial(s.len())
	b.combine(sum, false, s)
	return sum
}

// share puts what the leader has in r into the elements s of each rank's Dst.
func (b *builder) share(r region, s span) {
	if !b.leads() {
		b.recv(b.leader(b.team), b.dst(s))
		return
	}
	for _, rank := range b.members(b.team) {
		if rank != b.rank {
			b.send(rank, r)
		}
	}
	b.copy(b.dst(s), r)
}

// collect takes a stage to bring the team's blocks into the leader's Dst.
func (b *builder) collect() {
	if b.leads() {
		b.copy(b.dst(b.blocks.at(b.rank)), b.src(b.own()))
		for _, rank := range b.members(b.team) {
			if rank != b.rank {
				b.recv(rank, b.dst(b.blocks.at(rank)))
			}
		}
	} else {
		b.send(b.leader(b.team), b.src(b.own()))
	}
	b.stage++
}

// teamBlocks returns a block for each team, made of its ranks' blocks. The teams are in rank order.
func (b *builder) teamBlocks() blocks {
	if b.largest == 1 {
		return b.blocks
	}
	starts := make([]int, len(b.starts))
	for i, rank := range b.starts {
		starts[i] = b.blocks.start(rank)
	}
	return blocks{whole: b.blocks.whole, n: b.count(), starts: starts}
}
