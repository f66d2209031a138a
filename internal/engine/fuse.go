package engine

import (
	"context"

	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A fusion is the task of an AllReduce in one pass: each rank reduces its share straight from all
// sources into all results. A round has two frames to each peer: an invitation to this rank's memory,
// and word that its share is done.
//
// A rank whose buffers are mapped invites the others to those. Any other invites them to a tray, or if
// that would not pay, just runs the plan, which sends to everybody at once. A rank fuses if it is invited
// by all, and runs the plan as soon as it sees a peer do so. Both ways add in rank order, and give the same bits.
//
// With no tray there is one round. With any, all ranks take a round for each piece of a share that fills a slot.
type fusion struct {
	comm     *Comm
	head     header   // its size is the round
	words    expected // the same
	spec     reduce.Spec
	dst, src []byte
	tray     tray // nil if dst and src are mapped
	phase    fusionPhase
	share    int // the bytes of each rank's, but for the last ones
	piece    int // how many of them a round is for,
	from     int // and from where on
	folded   int // the bytes of this rank's piece that are done
	parts    int // frames that have not left
	peers    []fusedPeer
	sources  []reduce.Source
	results  [][]byte
	encore   encore

	dstPin, srcPin shared.Pin
}

type fusionPhase uint8

const (
	fusionLinking fusionPhase = iota
	fusionInviting
	fusionFolding
	fusionLeaving
	fusionDone
	fusionDeclined
)

type fusedPeer struct {
	*contact
	rank    int
	own     attachment // the windows on this rank's source and destination, or only one on a slot
	mapped  attachment // the invitation that sources and results are of
	awaited bool       // its next frame is counted in its peer's replies
}

// An invitation is the latest frameInvite of a peer. The peer cannot send another before this rank has
// answered that one, by finishing its share or by running the plan.
type invitation struct {
	head header // size is the round
	attachment
}

func (i *invitation) toTray() bool { return i.second == transport.Window{} }

// result returns the window that the sum goes to.
func (i *invitation) result() transport.Window {
	if i.toTray() {
		return i.window
	}
	return i.second
}

// The sizes from which one pass repays its frames.
const (
	minFused = 8 << 10  // with two ranks on an AMD EPYC
	minTray  = 16 << 10 // with two ranks on an Ice Lake Xeon
)

func (c *Comm) isFusible(p *cachedPlan) bool {
	r := &p.request
	return r.Operation == plan.AllReduce && r.Count*r.Type.Size() >= minFused && c.group.oneHost && c.Size() > 1 &&
		(p.Algorithm == plan.OneShot || p.Algorithm == plan.TwoShot) && c.engine.copying.route == routeAny
}

// suitsTray reports whether a fusible plan is better fused on ordinary memory too.
func (c *Comm) suitsTray(p *cachedPlan) bool {
	return p.request.Count*p.request.Type.Size() >= minTray && c.Size() <= maxTrayRanks
}

// start reports whether this rank has the memory for a fusion, and begins one if so.
func (f *fusion) start(c *Comm, p *cachedPlan, dst, src []byte, large bool) bool {
	r := &p.request
	f.encore.plan = nil // it relies on what is overwritten here
	f.share, f.piece = p.share, p.share
	if shared.Find(dst) == nil || shared.Find(src) == nil {
		if p.trayed {
			f.tray = c.engine.trays.get(c.engine.log)
		}
		if f.tray == nil {
			return false
		}
		f.piece = slotSize(c.Size())
	}
	f.comm, f.dst, f.src, f.phase, f.parts, f.from, f.folded = c, dst, src, fusionLinking, 0, 0, 0
	// Field by field, and not by c.header: copying a struct that has just been built waits for those stores.
	f.spec.Type, f.spec.Op, f.spec.Divide = r.Type, r.Op, divisor(r.Op, c.Size())
	f.spec.Stream = large && !r.InPlace
	f.encore.tray, f.encore.upsets = f.tray, c.engine.upsets
	f.head.sig, f.head.comm = c.history.latest().sig, c.id
	f.words.count, f.words.form, f.words.comm = f.head.words()[wordCount], f.head.words()[wordForm], c.id
	if f.number(); f.peers == nil {
		f.gather()
	}
	for i := range f.peers {
		f.peers[i].own = attachment{}
	}
	f.reachable()
	return true
}

// number makes the frames those of the current call and round.
func (f *fusion) number() {
	h := &f.comm.history
	f.head.key, f.words.key, f.head.size, f.head.history = h.calls, h.calls, f.comm.rounds, h.latest().digest
}

// reachable reports whether no peer has closed, and fails the communicator if one has.
func (f *fusion) reachable() bool {
	for i := range f.peers {
		if k := f.peers[i].contact; k.closed() {
			f.comm.failClosed(k)
			return false
		}
	}
	return true
}

// gather makes what all fusions of a communicator use.
func (f *fusion) gather() {
	c := f.comm
	for rank := range c.Size() {
		if rank != c.Rank() {
			k := c.contact(rank)
			k.collective = true
			f.peers = append(f.peers, fusedPeer{contact: k, rank: rank})
		}
	}
	f.sources, f.results = make([]reduce.Source, c.Size()), make([][]byte, c.Size())
}

const page = 4 << 10

// shareOf returns how many of some bytes each rank reduces. Long shares are whole pages: a processor
// fetches ahead to the end of a page, and would take those lines from the next rank.
func shareOf(bytes, ranks int) int {
	share, unit := (bytes+ranks-1)/ranks, transport.Grain
	if share >= 8*page {
		unit = page
	}
	return (share + unit - 1) &^ (unit - 1)
}

// span returns where the current piece of a rank's share lies in the buffers.
func (f *fusion) span(rank int) (from, to int) {
	start := rank * f.share
	return min(start+f.from, len(f.dst)), min(start+min(f.from+f.piece, f.share), len(f.dst))
}

// express goes as far as the express path can, and reports whether that was to the end.
func (f *fusion) express(ctx context.Context) bool {
	if f.invite(); f.phase != fusionInviting || !f.hear(ctx, frameInvite) {
		return false
	}
	if f.accept(); !f.fold() || f.phase != fusionLeaving || !f.hear(ctx, frameShare) {
		return false
	}
	if f.endRound(); f.phase != fusionDone || f.parts > 0 {
		return false
	}
	f.release(false)
	return true
}

// hear takes a frame of a kind from each peer, as long as that is the next to come.
func (f *fusion) hear(ctx context.Context, kind frameKind) bool {
	f.words.tail = tail(kind, f.head.history, false)
	for i := range f.peers {
		k := &f.peers[i]
		if k.invitation.head.size == f.head.size { // the general path has been there first
			return false
		}
		attached, ok := k.peer.awaitSignal(ctx, &f.words, int(f.head.size))
		if !ok {
			return false
		}
		if kind == frameShare {
			k.shared = f.head.size
		} else if len(attached) > 0 {
			k.invitation.attachment = *attachmentAt(attached)
		}
		k.peer.skip()
		k.awaited = false
		k.peer.replies--
	}
	return true
}

func (f *fusion) advance() (moved, done bool) {
	phase, from := f.phase, f.from
	if f.phase == fusionLinking {
		f.invite()
	}
	if f.phase == fusionInviting {
		f.collect()
	}
	if f.phase == fusionFolding && f.comm.group.err() == nil {
		moved = f.fold()
	}
	if f.phase == fusionLeaving {
		f.leave()
	}
	if done = f.phase >= fusionDone && f.parts == 0; done {
		f.release(false)
	}
	return moved || f.phase != phase || f.from != from, done
}

func (f *fusion) invite() {
	for i := range f.peers {
		if f.peers[i].peer.mapper == nil {
			return
		}
	}
	for i := range f.peers {
		if !f.expose(&f.peers[i]) {
			f.phase = fusionDeclined
			return
		}
	}
	f.pin()
	f.beginRound()
}

// pin keeps the files that the peers have been given windows on. A tray is never renewed.
func (f *fusion) pin() {
	if f.tray == nil {
		f.dstPin, f.srcPin = shared.PinOf(f.dst), shared.PinOf(f.src)
	}
}

func (f *fusion) expose(k *fusedPeer) bool {
	m := k.peer.mapper
	if f.tray != nil {
		k.own.window = m.Expose(f.tray.slot(k.rank, f.piece), true)
		return k.own.window.Mappable()
	}
	k.own.window, k.own.second = m.Expose(f.src, false), m.Expose(f.dst, true)
	return k.own.window.Mappable() && k.own.second.Mappable()
}

func (f *fusion) beginRound() {
	f.fillTray()
	f.tell(frameInvite)
	f.phase = fusionInviting
}

// accept goes on when all peers have invited this rank.
func (f *fusion) accept() {
	f.spec.Reread = false
	for i := range f.peers {
		if f.peers[i].invitation.toTray() {
			f.piece, f.spec.Reread = slotSize(f.comm.Size()), true
		}
	}
	f.phase = fusionFolding
}

// endRound goes on when all peers have done their pieces.
func (f *fusion) endRound() {
	f.emptyTray()
	if f.from, f.folded = f.from+f.piece, 0; f.from >= f.share {
		f.phase = fusionDone
		return
	}
	f.comm.rounds++
	f.head.size = f.comm.rounds
	f.beginRound()
}

// tell sends all peers a frame, and awaits the same from each.
func (f *fusion) tell(kind frameKind) {
	f.head.kind, f.words.tail = kind, tail(kind, f.head.history, false)
	for i := range f.peers {
		k := &f.peers[i]
		if k.peer.express == nil || !k.peer.say(&f.words, int(f.head.size), k.own.bytes(kind)) {
			k.peer.outgoing = k.own
			f.parts++
			k.peer.signal(&f.head, &f.parts)
		}
		k.awaited = true
		k.peer.replies++
	}
}

func (p *peer) onFusion(h *header, a *attachment) {
	if p.fusing == nil || p.fusing.invitation.head.comm != h.comm {
		c := p.engine.find(h.comm)
		if c == nil {
			return
		}
		p.fusing = c.contactOf(p)
	}
	switch k := p.fusing; h.kind {
	case frameShare:
		k.shared = h.size
	case frameInvite:
		k.invitation = invitation{*h, *a}
	default:
		k.invitation.head = *h
	}
}

func (f *fusion) collect() {
	want, missing := &f.head, false
	for i := range f.peers {
		k := &f.peers[i]
		got := &k.invitation.head
		switch {
		case !k.awaited:
		case got.key != want.key || got.size != want.size:
			missing = true
			k.peer.activate()
			for in := k.peer.early.first; in != nil; in = in.next {
				if in.head.sameChannel(want) {
					f.phase = fusionDeclined
					return
				}
			}
		case got.sig != want.sig || got.history != want.history:
			f.comm.reject(k.peer, got, want)
			return
		default:
			k.awaited = false
			k.peer.replies--
		}
	}
	if !missing {
		f.accept()
	}
}

// fold does the next part of this rank's piece, and reports whether it could.
func (f *fusion) fold() bool {
	c := f.comm
	start, end := f.span(c.Rank())
	from := start + f.folded
	to := min(end, from+turn)
	f.sources[c.Rank()].Data, f.results[0] = f.src[from:to], f.dst[from:to]
	for i := range f.peers {
		k := &f.peers[i]
		src, dst, ok := k.mapBuffers(c, start, to)
		if !ok {
			return false
		}
		f.sources[k.rank].Data, f.results[1+i] = src[f.folded:], dst[f.folded:]
		k.mapped = k.invitation.attachment
	}
	reduce.Fold(f.spec, f.results, f.sources, (to-from)/f.spec.Type.Size())
	if !f.stillInvited() {
		return false
	}
	if f.folded = to - start; to == end {
		f.tell(frameShare)
		f.phase = fusionLeaving
	}
	return true
}

// stillInvited reports whether the sources that have just been read were valid, and fails the communicator if not.
func (f *fusion) stillInvited() bool {
	for i := range f.peers {
		if k := &f.peers[i]; !k.peer.mapper.Exposed(k.invitation.window) {
			k.peer.directFailed(f.comm, transport.ErrWithdrawn)
			return false
		}
	}
	return true
}

// mapBuffers returns the peer's source and destination for the start of this rank's piece, if it is still in the call.
func (k *fusedPeer) mapBuffers(c *Comm, from, to int) (src, dst []byte, ok bool) {
	m := k.peer.mapper
	if m == nil {
		return nil, nil, false
	}
	result := k.invitation.result()
	if k.invitation.toTray() {
		from, to = 0, to-from
	}
	src, err := m.Map(k.invitation.window, to)
	if err == nil {
		dst, err = m.Map(result, to)
	}
	if err == nil && !m.Exposed(result) {
		err = transport.ErrWithdrawn
	}
	if err != nil {
		k.peer.directFailed(c, err)
		return nil, nil, false
	}
	return src[from:], dst[from:], true
}

func (f *fusion) leave() {
	missing := false
	for i := range f.peers {
		k := &f.peers[i]
		if k.shared != f.head.size {
			missing = true
			k.peer.activate()
		} else if k.awaited {
			k.awaited = false
			k.peer.replies--
		}
	}
	if !missing {
		f.endRound()
	}
}

// release takes this rank's buffers back from the peers.
func (f *fusion) release(early bool) {
	for i := range f.peers {
		k := &f.peers[i]
		if k.awaited {
			k.awaited = false
			k.peer.replies--
		}
		if early {
			f.comm.group.noteExposed(k.peer, f.dst, k.own.second)
			k.peer.withdraw(&k.own.window, true)
			k.peer.withdraw(&k.own.second, true)
		}
	}
	if own := f.comm.Rank() * f.share; !early && f.phase == fusionDone {
		f.dstPin.Collect(f.dst[:min(own, len(f.dst))])
		f.dstPin.Collect(f.dst[min(own+f.share, len(f.dst)):])
	}
	f.dstPin.Release()
	f.srcPin.Release()
	if f.tray != nil {
		if f.comm.engine.trays.put(f.tray, early); early {
			f.comm.engine.upsets++ // the next one may have its address
		}
		f.sources[f.comm.Rank()].Data, f.results[0] = nil, nil // they may be the garbage collector's
	}
	f.dst, f.src, f.tray = nil, nil, nil
}

func (f *fusion) awaited(ranks []int) []int {
	for _, k := range f.peers {
		if k.awaited || k.peer.link == nil && (f.phase < fusionLeaving || f.parts > 0 && k.peer.queue.first != nil) {
			ranks = append(ranks, k.rank)
		}
	}
	return ranks
}

func (f *fusion) abandon()       { f.release(true) }
func (f *fusion) withdraw() bool { return false }
