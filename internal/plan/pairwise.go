package plan

const (
	// swapBytes is the piece in which two ranks swap their blocks. Only a rank that works in place
	// needs pieces, but its peer cannot know that it does.
	swapBytes = 512 << 10

	// In place, so many received pieces, or so many bytes of them, wait in scratch memory for the
	// sends that free their places.
	heldPieces = window / 4
	heldBytes  = swapBytes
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
		in = listedBlocks(b.RecvCounts)
	}
	var held holding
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
				b.recv(peer, held.landing(b, b.dst(received)))
			}
			b.stage++
			held.release(b, heldPieces, heldBytes)
		}
	}
	held.release(b, 0, 0)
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

// holding is the pieces that an in-place all-to-all has received into temporaries.
type holding struct {
	pieces [][2]region // where each belongs, and where it is
	bytes  int
}

// landing returns where to receive dst.
func (h *holding) landing(b *builder, dst region) region {
	if !b.InPlace {
		return dst
	}
	temp := b.temp(dst.count)
	h.pieces = append(h.pieces, [2]region{dst, temp})
	h.bytes += dst.bytes()
	return temp
}

// release moves the oldest pieces to their places, until no more than the given amounts are held.
func (h *holding) release(b *builder, pieces, bytes int) {
	for len(h.pieces) > pieces || h.bytes > bytes {
		dst, temp := h.pieces[0][0], h.pieces[0][1]
		b.copy(dst, temp)
		h.pieces = h.pieces[1:]
		h.bytes -= dst.bytes()
	}
}
