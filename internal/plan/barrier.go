package plan

import "slices"

// disseminationBarrier has each team's leader tell the one 1, 2, 4, … places before it. Within a team the news
// goes up and down a binomial tree, so no rank has more than a few peers for each doubling of the ranks.
func disseminationBarrier(b *builder) {
	members, nothing := b.members(b.team), b.dst(span{})
	place := slices.Index(members, b.rank)
	level := func(distance int, toParent, toChild func(int, region)) {
		switch offset := place % (2 * distance); {
		case offset == distance:
			toParent(members[place-distance], nothing)
		case offset == 0 && place+distance < len(members):
			toChild(members[place+distance], nothing)
		}
		b.stage++
	}
	depth := rounds(b.largest)
	for k := range depth {
		level(1<<k, b.send, b.recv)
	}
	for distance := 1; distance < b.count(); distance *= 2 {
		b.sendTo(b.beside(-distance), nothing)
		b.recvFrom(b.beside(distance), nothing)
		b.stage++
	}
	for k := range depth {
		level(1<<(depth-1-k), b.recv, b.send)
	}
}

func disseminationBarrierLoad(s shape) load {
	between, within := rounds(s.count()), 2*rounds(s.largest)
	return load{hops: between + within, inner: within, messages: 2 * between, peers: min(2*between, s.count()-1)}
}

// handful admits the calls in which dissemination, too, would link all pairs of ranks.
func handful(s shape) bool { return s.n <= 4 }
