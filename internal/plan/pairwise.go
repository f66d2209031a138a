package plan

const (
	// swapBytes is the piece in which two ranks swap their blocks. Only a rank that works in place
	// needs pieces, but its peer cannot know that it does.
	swapBytes = 512 << 10

	// swapsAtOnce is how many short swaps make a moment, in which all sends come first. That halves the
	// time of 1 KiB among four ranks on two cores of an AMD EPYC. Ranks may group their swaps
	// differently: all order them alike, and none waits for a later one.
	swapsAtOnce = window / 4
)

// partner returns whom rank meets in one of n rounds. It meets each rank once, itself too.
func partner(rank, round, n int) int {
	if n&(n-1) == 0 {
		return rank ^ round
	}
	return mod(round-rank, n)
}

// pairwiseAllToAll has the ranks swap blocks in pairs, which also works in place.
func pairwiseAllToAll(b *builder) {
	out, in := b.blocks, b.blocks
	if b.Uneven {
		in = listedBlocks(b.RecvCounts, &b.recvStarts)
	}
	s := swapper{builder: b}
	for round := range b.n {
		peer := partner(b.rank, round, b.n)
		if peer == b.rank {
			continue
		}
		for k := 0; ; k++ {
			sent, sending := b.swapPiece(out.at(peer), k)
			received, receiving := b.swapPiece(in.at(peer), k)
			if !sending && !receiving {
				break
			}
			if sending {
				b.send(peer, b.src(sent))
			}
			if receiving {
				s.expected = append(s.expected, arrival{peer: peer, dst: b.dst(received)})
			}
			s.swaps, s.moved = s.swaps+1, s.moved+max(sent.len(), received.len())*b.size
			if s.swaps == swapsAtOnce || s.moved >= swapBytes {
				s.endMoment()
			}
		}
	}
	s.endMoment()
	s.endMoment() // for what that one received
	b.copy(b.dst(in.at(b.rank)), b.src(out.at(b.rank)))
}

// swapPiece returns piece k of a block, if there is one. In an uneven call the last piece is short,
// if need be empty, so that two ranks that disagree on a count disagree on a message's length.
func (b *builder) swapPiece(block span, k int) (piece span, ok bool) {
	length := swapBytes / b.size
	from := block.from + k*length
	ok = from < block.to || from == block.to && (k == 0 || b.Uneven)
	return span{from, min(from+length, block.to)}, ok
}

// A swapper is the state of a pairwise all-to-all.
type swapper struct {
	*builder
	swaps, moved int // in this moment; moved is in bytes
}

// An arrival is a piece from peer. In place it waits in a temporary until dst has been sent.
type arrival struct {
	peer      int
	dst, temp region
}

// endMoment receives this moment's pieces, and then moves the last one's to their places.
func (s *swapper) endMoment() {
	for i := range s.expected {
		a := &s.expected[i]
		if a.temp = a.dst; s.InPlace {
			a.temp = s.temp(a.dst.count)
		}
		s.recv(a.peer, a.temp)
	}
	s.stage++
	for _, a := range s.held {
		s.copy(a.dst, a.temp)
	}
	s.held, s.expected = s.expected, s.held[:0]
	s.swaps, s.moved = 0, 0
}
