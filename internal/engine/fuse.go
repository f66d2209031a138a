package engine

import (
	"context"

	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// A fusion is the task of an AllReduce in one pass: each rank reduces its share straight from all
// sources into all results. That needs every rank's buffers to be mapped, which no rank knows at first.
//
// A rank whose buffers qualify invites all others. One whose buffers do not just runs the plan, which
// sends to everybody at once, and so costs nothing extra. A rank fuses if it is invited by all, and runs
// the plan as soon as it sees a peer do so. Both ways add in rank order, and give the same bits.
type fusion struct {
	comm     *Comm
	head     header   // its size is the round
	words    expected // the same
	spec     reduce.Spec
	dst, src []byte
	phase    fusionPhase
	pos, end int // bytes of this rank's share
	parts    int // frames that have not left
	peers    []fusedPeer
	sources  []reduce.Source
	results  [][]byte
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
	own     attachment // the windows on this rank's source and destination
	awaited bool       // its next frame is counted in its peer's replies
}

// An invitation is the latest frameInvite of a peer. The peer cannot send another before this rank has
// answered that one, by finishing its share or by running the plan.
type invitation struct {
	head header // size is the round
	attachment
}

// minFused is where one pass repays its two rounds of frames. Measured with two ranks on an AMD EPYC.
const minFused = 8 << 10

func (c *Comm) isFusible(p *cachedPlan) bool {
	r := &p.request
	return r.Operation == plan.AllReduce && r.Count*r.Type.Size() >= minFused && c.group.oneHost && c.Size() > 1 &&
		(p.Algorithm == plan.OneShot || p.Algorithm == plan.TwoShot) && c.engine.copying.route == routeAny
}

func (f *fusion) start(c *Comm, r *plan.Request, dst, src []byte, large bool) {
	f.comm, f.dst, f.src, f.phase, f.parts = c, dst, src, fusionLinking, 0
	f.spec = reduce.Spec{Type: r.Type, Op: r.Op, Divide: divisor(r.Op, c.Size()), Stream: large && !r.InPlace}
	share := shareOf(len(dst), c.Size())
	f.pos, f.end = min(share*c.Rank(), len(dst)), min(share*(c.Rank()+1), len(dst))
	f.head = c.header()
	f.head.size = c.rounds
	sig := f.head.sig.words()
	f.words.count, f.words.form, f.words.comm, f.words.key = sig[wordCount], sig[wordForm], c.id, c.history.calls
	f.peers = f.peers[:0]
	for rank := range c.Size() {
		if rank != c.Rank() {
			k := c.contact(rank)
			if k.collective = true; k.closed() {
				c.failClosed(k)
			}
			f.peers = append(f.peers, fusedPeer{contact: k, rank: rank})
		}
	}
}

// shareOf returns how many of some bytes each rank reduces. Long shares are whole pages: a processor
// fetches ahead to the end of a page, and would take those lines from the next rank.
func shareOf(bytes, ranks int) int {
	const page = 4 << 10
	share, unit := (bytes+ranks-1)/ranks, transport.Grain
	if share >= 8*page {
		unit = page
	}
	return (share + unit - 1) &^ (unit - 1)
}

// express goes as far as the express path can, and reports whether that was to the end.
func (f *fusion) express(ctx context.Context) bool {
	if f.invite(); f.phase != fusionInviting || !f.hear(ctx, frameInvite) {
		return false
	}
	f.phase = fusionFolding
	if !f.fold() || f.phase != fusionLeaving || !f.hear(ctx, frameShare) || f.parts > 0 {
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
		attached, ok := k.peer.await(ctx, &f.words, int(f.head.size), kind.attachmentSize())
		if !ok {
			return false
		}
		if kind == frameInvite {
			k.invitation.attachment = *attachmentAt(attached)
		} else {
			k.shared = f.head.size
		}
		k.peer.skip()
		k.awaited = false
		k.peer.replies--
	}
	return true
}

func (f *fusion) advance() (moved, done bool) {
	before := f.phase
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
	return moved || f.phase != before, done
}

func (f *fusion) invite() {
	for i := range f.peers {
		if f.peers[i].peer.mapper == nil {
			return
		}
	}
	for i := range f.peers {
		k := &f.peers[i]
		k.own.window, k.own.second = k.peer.mapper.Expose(f.src, false), k.peer.mapper.Expose(f.dst, true)
		if !k.peer.mapper.Mappable(k.own.window) || !k.peer.mapper.Mappable(k.own.second) {
			f.phase = fusionDeclined
			return
		}
	}
	f.tell(frameInvite)
	f.phase = fusionInviting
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
	if k := p.fusing; h.kind == frameShare {
		k.shared = h.size
	} else {
		k.invitation = invitation{*h, *a}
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
		f.phase = fusionFolding
	}
}

// fold does the next part of this rank's share, and reports whether it could.
func (f *fusion) fold() bool {
	c := f.comm
	to := min(f.end, f.pos+turn)
	f.sources, f.results = f.sources[:0], append(f.results[:0], f.dst[f.pos:to])
	for i := range f.peers {
		k := &f.peers[i]
		src, dst, ok := k.mapBuffers(c, to)
		if !ok {
			return false
		}
		if i == c.Rank() {
			f.sources = append(f.sources, reduce.Source{Data: f.src[f.pos:to]})
		}
		f.sources, f.results = append(f.sources, reduce.Source{Data: src[f.pos:]}), append(f.results, dst[f.pos:])
	}
	if c.Rank() == len(f.peers) {
		f.sources = append(f.sources, reduce.Source{Data: f.src[f.pos:to]})
	}
	reduce.Fold(f.spec, f.results, f.sources, (to-f.pos)/f.spec.Type.Size())
	for i := range f.peers {
		if k := &f.peers[i]; !k.peer.mapper.Exposed(k.invitation.window) {
			k.peer.directFailed(c, transport.ErrWithdrawn)
			return false
		}
	}
	if f.pos = to; to == f.end {
		f.tell(frameShare)
		f.phase = fusionLeaving
	}
	return true
}

// mapBuffers returns the first n bytes of the peer's buffers, if it is still in the call.
func (k *fusedPeer) mapBuffers(c *Comm, n int) (src, dst []byte, ok bool) {
	m := k.peer.mapper
	if m == nil {
		return nil, nil, false
	}
	src, err := m.Map(k.invitation.window, n)
	if err == nil {
		dst, err = m.Map(k.invitation.second, n)
	}
	if err == nil && !m.Exposed(k.invitation.second) {
		err = transport.ErrWithdrawn
	}
	if err != nil {
		k.peer.directFailed(c, err)
	}
	return src, dst, err == nil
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
		f.phase = fusionDone
	}
}

// release takes this rank's buffers back from the peers.
func (f *fusion) release(early bool) {
	for i := range f.peers {
		k := &f.peers[i]
		if k.awaited {
			k.peer.replies--
		}
		if early {
			f.comm.group.noteExposed(k.peer, f.dst, k.own.second)
		}
		k.peer.withdraw(&k.own.window, early)
		k.peer.withdraw(&k.own.second, early)
	}
	f.peers, f.dst, f.src = f.peers[:0], nil, nil
}

func (f *fusion) awaited(ranks []int) []int {
	for _, k := range f.peers {
		if k.awaited || k.peer.link == nil {
			ranks = append(ranks, k.rank)
		}
	}
	return ranks
}

func (f *fusion) abandon()       { f.release(true) }
func (f *fusion) withdraw() bool { return false }
