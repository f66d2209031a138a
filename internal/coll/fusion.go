package coll

import (
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/p2p"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A fusion is an AllReduce of one host in one pass: each rank reduces its share straight from all sources into all
// results, in rank order, as the direct algorithms do. A round is two ordinary messages to each peer: the windows on
// this rank's memory, and then how much of its share is done.
//
// A rank exposes its own buffers if they are mapped, and otherwise a staging buffer. With none of those there is one
// round. With any, all ranks take a round for each piece of a share that fills a slot.
//
// What a fusion cannot do is left to the plan, and all ranks know what that is: everything, if one has no windows to
// give, or the rest of a share, if its rank cannot map them.
type fusion struct {
	runner   *Runner
	spec     reduce.Spec
	dst, src []byte
	offset   int           // elements of the call before those
	staging  stagingBuffer // nil if they are exposed themselves
	pins     [2]shared.Pin // of them, in that case

	phase  fusionPhase
	share  int    // the bytes of each rank's, but for the last ones
	piece  int    // how many of them a round is for,
	from   int    // and from where on
	folded [1]int // the bytes of this rank's share that are done

	peers   []fusedPeer
	sources []reduce.Source
	results [][]byte
}

type fusionPhase uint8

const (
	linking fusionPhase = iota
	exposing
	folding
	reporting
)

type fusedPeer struct {
	*p2p.Channel
	mine, theirs [1]windows
	folded       [1]int
	in, out      *p2p.Transfer // nil once complete
}

// windows are on a rank's source and its result. A staging slot is both.
type windows struct{ src, dst transport.Window }

func (w *windows) staged() bool { return w.src == w.dst }
func (w *windows) usable() bool { return w.src != transport.Window{} && w.dst != transport.Window{} }

// Both were measured with two ranks on an AMD EPYC.
const (
	// minFused is the size from which one pass repays its messages.
	minFused = 8 << 10

	// maxPreferStaged is the size up to which mapped buffers that are not in place are staged all the same. Their lines
	// would go between the cores twice as often as a slot's, which takes nearly three times as long between two chiplets.
	maxPreferStaged = 2 << 20
)

// fuses gives the same answer on all ranks.
func (r *Runner) fuses(p *Plan) bool {
	call := &p.request
	return call.Operation == plan.AllReduce && call.Count*call.Type.Size() >= minFused && r.size > 1 && r.Layout.Hosts() == 1 &&
		(p.algorithm == plan.OneShot || p.algorithm == plan.TwoShot) && !r.Worker.Forced()
}

const page = 4 << 10

// shareOf returns how many of some bytes each rank reduces. Long shares are whole pages: a processor fetches ahead to
// the end of a page, and would take those lines from the next rank.
func shareOf(bytes, ranks int) int {
	share, unit := (bytes+ranks-1)/ranks, transport.Grain
	if share >= 8*page {
		unit = page
	}
	return (share + unit - 1) &^ (unit - 1)
}

func (f *fusion) start(p *Plan, dst, src []byte, offset int) {
	r, call := f.runner, &p.request
	if f.peers == nil {
		for rank := range r.size {
			if rank != r.Rank {
				f.peers = append(f.peers, fusedPeer{Channel: r.channel(rank)})
			}
		}
		f.sources, f.results = make([]reduce.Source, r.size), make([][]byte, r.size)
	}
	f.spec = reduce.Spec{Type: call.Type, Op: call.Op, Divide: divisor(call.Op, r.size), Stream: r.large && !call.InPlace}
	f.dst, f.src, f.offset, f.phase, f.from, f.folded[0] = dst, src, offset, linking, 0, 0
	f.share = shareOf(len(dst), r.size)
	f.piece = f.share
	direct := (call.InPlace || r.Policy.Oversubscribed || len(dst) > maxPreferStaged) && shared.Find(dst) != nil && shared.Find(src) != nil
	if !direct && r.size <= maxStagingRanks {
		f.staging, f.piece = r.Staging.get(), slotSize(r.size)
	}
}

// span returns where the current piece of a rank's share lies in the buffers.
func (f *fusion) span(rank int) (from, to int) {
	start := rank * f.share
	return min(start+f.from, len(f.dst)), min(start+min(f.from+f.piece, f.share), len(f.dst))
}

// exchange sends each peer this rank's message of a phase, asks for the peer's, and enters the phase.
func (f *fusion) exchange(phase fusionPhase) {
	r := f.runner
	for i := range f.peers {
		k := &f.peers[i]
		out, _ := k.messages(phase, f.folded[:])
		k.out = k.Send(&r.Envelope, out, 0, r.request)
	}
	for i := range f.peers {
		k := &f.peers[i]
		if _, in := k.messages(phase, nil); !k.RecvInline(&r.Envelope, in, true) {
			k.in = k.Recv(&r.Envelope, in, len(in), 0, r.request)
		}
	}
	f.phase = phase
}

func (k *fusedPeer) messages(phase fusionPhase, folded []int) (out, in []byte) {
	if phase == exposing {
		return buffer.Raw(k.mine[:]), buffer.Raw(k.theirs[:])
	}
	return buffer.Raw(folded), buffer.Raw(k.folded[:])
}

// told reports whether the messages of the current phase are complete.
func (f *fusion) told() bool {
	for i := range f.peers {
		if k := &f.peers[i]; !settled(&k.in) || !settled(&k.out) {
			return false
		}
	}
	return true
}

func settled(t **p2p.Transfer) bool {
	if *t != nil && (*t).Done() {
		(*t).Release()
		*t = nil
	}
	return *t == nil
}

func (f *fusion) advance() (moved, done bool) {
	if f.phase == linking {
		if moved = f.expose(); !moved {
			return false, false
		}
	}
	if f.phase == exposing && f.told() && !f.accept() {
		f.leave(0, len(f.dst))
		f.release(false)
		return true, true
	}
	if f.phase == folding {
		moved = f.fold()
	}
	if f.phase != reporting || !f.told() {
		return moved, false
	}
	if f.collect(); f.from+f.piece < f.share {
		f.from += f.piece
		f.beginRound()
		return true, false
	}
	f.finish()
	return true, true
}

// expose begins the first round, once all links are open.
func (f *fusion) expose() bool {
	linked := true
	for i := range f.peers {
		linked = f.peers[i].Connect() && linked
	}
	if !linked {
		return false
	}
	if f.staging == nil {
		f.pins = [2]shared.Pin{shared.PinOf(f.dst), shared.PinOf(f.src)}
	}
	for i := range f.peers {
		k := &f.peers[i]
		if mine := &k.mine[0]; f.staging == nil {
			mine.src, mine.dst = k.Expose(f.src, false), k.Expose(f.dst, true)
		} else {
			mine.dst = k.Expose(f.staging.slot(k.Rank, f.piece), true)
			mine.src = mine.dst
		}
	}
	for i := range f.peers {
		if !f.peers[i].mine[0].usable() { // then no peer gets any, so that all decide alike
			f.forgetWindows()
		}
	}
	f.beginRound()
	return true
}

func (f *fusion) forgetWindows() {
	for i := range f.peers {
		f.peers[i].mine[0] = windows{}
	}
}

func (f *fusion) beginRound() {
	for i := 0; f.staging != nil && i < len(f.peers); i++ {
		rank := f.peers[i].Rank
		from, to := f.span(rank)
		reduce.Copy(f.staging.slot(rank, f.piece), f.src[from:to], false)
	}
	f.exchange(exposing)
}

// accept reports whether all ranks have given windows, and goes on if so.
func (f *fusion) accept() bool {
	f.spec.Reread = false
	for i := range f.peers {
		k := &f.peers[i]
		if !k.mine[0].usable() || !k.theirs[0].usable() {
			return false
		}
		if k.theirs[0].staged() {
			f.piece, f.spec.Reread = slotSize(f.runner.size), true
		}
	}
	f.phase = folding
	return true
}

// fold does the next turn of this rank's piece, and reports whether it could.
func (f *fusion) fold() bool {
	rank := f.runner.Rank
	start, end := f.span(rank)
	from := min(rank*f.share+f.folded[0], len(f.dst))
	to := min(end, from+p2p.Turn)
	refused := from < start // in an earlier round
	f.sources[rank].Data, f.results[0] = f.src[from:to], f.dst[from:to]
	for i := 0; i < len(f.peers) && !refused; i++ {
		k, ok := &f.peers[i], false
		skip := 0
		if k.theirs[0].staged() {
			skip = start
		}
		f.sources[k.Rank].Data, f.results[1+i], ok, refused = k.reach(from-skip, to-skip)
		if !ok && !refused {
			return false
		}
	}
	if !refused {
		reduce.Fold(f.spec, f.results, f.sources, (to-from)/f.spec.Type.Size())
		for i := range f.peers {
			if k := &f.peers[i]; !k.Valid(k.theirs[0].src) {
				return false
			}
		}
		f.folded[0] += to - from
	}
	if refused || to == end {
		f.exchange(reporting)
	}
	return true
}

// reach returns a range of the peer's source and of its result, if the peer is still in the call.
func (k *fusedPeer) reach(from, to int) (src, dst []byte, ok, refused bool) {
	if src, ok, refused = k.Map(k.theirs[0].src, to); ok {
		dst, ok, refused = k.Map(k.theirs[0].dst, to)
	}
	if !ok || !k.Valid(k.theirs[0].dst) {
		return nil, nil, false, refused
	}
	return src[from:], dst[from:], true, false
}

// reached returns where the part of a rank's share ends that it says is done.
func (f *fusion) reached(rank, folded int) int {
	return min(rank*f.share+min(max(folded, 0), f.share), len(f.dst))
}

// collect takes the peers' results of a round to where they belong.
func (f *fusion) collect() {
	for i := range f.peers {
		k := &f.peers[i]
		from, to := f.span(k.Rank)
		to = max(min(to, f.reached(k.Rank, k.folded[0])), from)
		if f.staging != nil {
			reduce.Copy(f.dst[from:to], f.staging.slot(k.Rank, f.piece)[:to-from], f.spec.Stream)
		} else {
			f.pins[0].Collect(f.dst[from:to])
		}
	}
}

// finish leaves the rest of each share to the plan, in the same order on all ranks.
func (f *fusion) finish() {
	for rank, i := 0, 0; rank < f.runner.size; rank++ {
		folded := f.folded[0]
		if rank != f.runner.Rank {
			folded = f.peers[i].folded[0]
			i++
		}
		f.leave(f.reached(rank, folded), f.reached(rank, f.share))
	}
	f.release(false)
}

// leave has the plan do a range of bytes next.
func (f *fusion) leave(from, to int) {
	if r, size := f.runner, f.spec.Type.Size(); from < to {
		r.parts = append(r.parts, part{f.offset + from/size, f.offset + to/size, true})
	}
}

// release takes this rank's memory back from the peers.
func (f *fusion) release(failed bool) {
	for i := 0; failed && i < len(f.peers); i++ {
		k := &f.peers[i]
		if k.in, k.out = nil, nil; f.staging != nil {
			k.Revoke(k.mine[0].dst, nil)
		} else {
			k.Revoke(k.mine[0].src, nil)
			k.Revoke(k.mine[0].dst, f.dst)
		}
	}
	if f.staging != nil {
		f.runner.Staging.put(f.staging, failed)
	}
	f.forgetWindows()
	f.pins[0].Release()
	f.pins[1].Release()
	f.dst, f.src, f.staging = nil, nil, nil
	f.sources[f.runner.Rank].Data, f.results[0] = nil, nil // they may be the garbage collector's
}

func (f *fusion) awaited(ranks []int) []int {
	for i := range f.peers {
		if k := &f.peers[i]; f.phase == linking && !k.Connect() || k.in != nil && k.in.Waiting() || k.out != nil && k.out.Waiting() {
			ranks = append(ranks, k.Rank)
		}
	}
	return ranks
}
