package plan

import (
	"iter"
	"slices"
	"sync"
)

// A builder collects one rank's steps.
//
// An algorithm says what happens to one piece of the data, stage by stage, and [builder.pipeline]
// overlaps the pieces. A stage of a piece is a moment, and the finished list is sorted by moments.
// Algorithms keep three rules:
//
//   - All ranks order the moments alike.
//   - A message is sent and received in the same moment.
//   - No step touches memory that a Send, Recv or Fold of its moment writes, or writes memory that
//     one reads.
//
// So no step waits for a message of its own moment or a later one, and by induction over the
// moments no plan deadlocks, even if nothing is buffered. Algorithms never set After or Reread, nor
// place anything in Scratch: schedule.go does.
type builder struct {
	shape
	rank int
	teamPosition

	stage int    // of the current piece; algorithms advance it
	piece moment // the current piece's stage 0

	steps   []Step
	batches []batch
	temps   []int     // the bytes of each temporary
	arena   []Operand // where the next folds keep their operands
	draft   []Operand // of the fold being written

	ownCall        call      // what shape points to
	reads, writes  []access  // the scheduler's
	expected, held []arrival // a swapper's: those of this moment, and of the last
}

// builders keeps the lists of past builds, so that a short plan allocates only what it keeps. For many
// ranks the lists take longer to grow than to fill.
var builders = sync.Pool{New: func() any { return new(builder) }}

func (b *builder) begin(s shape, rank int) {
	b.shape, b.rank, b.teamPosition = s, rank, teamPosition{team: s.of[rank]}
	b.stage, b.piece = 0, moment{}
	b.batches, b.temps, b.reads, b.writes = b.batches[:0], b.temps[:0], b.reads[:0], b.writes[:0]
	b.expected, b.held = b.expected[:0], b.held[:0]
}

// recycle lets go of all that belongs to the caller or the plan.
func (b *builder) recycle() {
	clear(b.steps)
	b.steps, b.arena, b.shape = b.steps[:0], nil, shape{}
	b.ownCall.Counts, b.ownCall.RecvCounts, b.ownCall.layout = nil, nil, nil
	builders.Put(b)
}

// A moment is ordered by its tick, and then by its turn.
type moment struct{ tick, turn int }

// A batch is steps[from:to], which belong to one moment.
type batch struct {
	moment
	from, to int
}

// pipeline yields the numbers of the pieces. They start in waves of lanes pieces, a wave every
// stride ticks, and each takes a tick for a stage. Within a tick the newest wave goes first, so that
// it is under way while the older ones wait for their last stage.
func (b *builder) pipeline(pieces, lanes, stride int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for k := range pieces {
			wave, lane := k/lanes, k%lanes
			b.piece, b.stage = moment{tick: wave * stride, turn: lane - wave*lanes}, 0
			if !yield(k) {
				return
			}
		}
	}
}

func (b *builder) add(s Step) {
	now := moment{b.piece.tick + b.stage, b.piece.turn}
	if len(b.batches) == 0 || b.batches[len(b.batches)-1].moment != now {
		b.batches = append(roomy(b.batches, b.n+longList), batch{moment: now, from: len(b.steps)})
	}
	b.steps = append(roomy(b.steps, 2*b.n+longList), s)
	b.batches[len(b.batches)-1].to = len(b.steps)
}

// longList is the length from which a plan is taken to have steps for every rank.
const longList = 256

// roomy makes room in a full list: for twice as much, or for its likely length. Append alone would copy a long
// one five times over.
func roomy[T any](list []T, likely int) []T {
	if len(list) < cap(list) || len(list) < longList {
		return list
	}
	return slices.Grow(list, max(len(list), likely-len(list)))
}

func (b *builder) send(to int, r region) {
	b.add(Step{Kind: Send, Peer: to, Count: r.count, Src: r.Place})
}

func (b *builder) recv(from int, r region) {
	b.add(Step{Kind: Recv, Peer: from, Count: r.count, Dst: r.Place})
}

// copy does nothing if dst is src already.
func (b *builder) copy(dst, src region) {
	if src.count > 0 && b.address(dst.Place) != b.address(src.Place) {
		b.add(Step{Kind: Copy, Count: src.count, Dst: dst.Place, Src: src.Place})
	}
}

func (b *builder) fold(dst region, final bool, operands ...Operand) {
	if cap(b.arena)-len(b.arena) < len(operands) {
		b.arena = make([]Operand, 0, max(2*cap(b.arena), len(operands)))
	}
	from, to := len(b.arena), len(b.arena)+len(operands)
	b.arena = append(b.arena, operands...)
	b.add(Step{Kind: Fold, Final: final, Count: dst.count, Dst: dst.Place, Operands: b.arena[from:to:to]})
}

// foldOver is a final fold into a part of Dst whose part of Src is being sent in this moment. In
// place it goes through a temporary.
func (b *builder) foldOver(dst region, operands ...Operand) {
	if !b.InPlace {
		b.fold(dst, true, operands...)
		return
	}
	result := b.temp(dst.count)
	b.fold(result, true, operands...)
	b.stage++
	b.copy(dst, result)
	b.stage--
}

// from returns the next message from peer as an operand. It is partial if a Fold has made it.
func (b *builder) from(peer int, partial bool) Operand {
	return Operand{Peer: peer, Place: Place{Wide: partial && b.wideSize > b.size}}
}

// inputs returns first, and then the contributions of ranks to the elements s. The list is valid
// until the next call.
func (b *builder) inputs(first []Operand, ranks []int, s span) []Operand {
	operands := append(b.draft[:0], first...)
	for _, rank := range ranks {
		if rank == b.rank {
			operands = append(operands, b.src(s).operand())
		} else {
			operands = append(operands, b.from(rank, false))
		}
	}
	b.draft = operands
	return operands
}

func (b *builder) src(s span) region { return region{Place{Space: Src}, 0, b.size}.part(s) }
func (b *builder) dst(s span) region { return region{Place{Space: Dst}, 0, b.size}.part(s) }

// own returns this rank's block, as counted in the shorter buffer.
func (b *builder) own() span { return b.inOwn(b.blocks.at(b.rank)) }

// inOwn returns a part of this rank's block, as counted in the shorter buffer.
func (b *builder) inOwn(s span) span { return s.within(b.blocks.at(b.rank)) }

// tempShift is where the number of a temporary lies in its offsets, until it has a place.
const tempShift = 40

// temp returns fresh scratch memory. It is free again after its last use.
func (b *builder) temp(count int) region {
	b.temps = append(b.temps, count*b.size)
	return region{Place{Space: Scratch, Offset: (len(b.temps) - 1) << tempShift}, count, b.size}
}

// partial returns a temporary for an unfinished reduction.
func (b *builder) partial(count int) region {
	r := b.temp(count)
	r.Wide, r.size = b.wideSize > b.size, b.wideSize
	b.temps[len(b.temps)-1] = r.bytes()
	return r
}

// result returns where this rank puts the finished elements s of a Reduce.
func (b *builder) result(s span) region {
	if b.rank == b.Root {
		return b.dst(s)
	}
	return b.temp(s.len())
}

// address numbers the bytes of all buffers, such that those that are one in memory get one number.
func (b *builder) address(p Place) int {
	const spaceShift = 61
	switch {
	case !b.InPlace || p.Space == Scratch:
		return int(p.Space)<<spaceShift + p.Offset
	case p.Space == Src && (b.Operation == AllGather || b.Operation == Gather),
		p.Space == Dst && (b.Operation == ReduceScatter || b.Operation == Scatter):
		return b.blocks.start(b.rank)*b.size + p.Offset
	default:
		return p.Offset
	}
}

// others yields the other ranks, going up (+1) or down (-1) from this one. When all ranks send
// upward and receive downward, no rank is everybody's first peer.
func (b *builder) others(direction int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := 1; i < b.n && yield(mod(b.rank+direction*i, b.n)); i++ {
		}
	}
}
