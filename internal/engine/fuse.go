package engine

import (
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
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
	head     header // its size is the round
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
	rank     int
	src, dst transport.Window // on this rank's buffers
	awaited  bool             // its next frame is counted in its peer's replies
}

// An invitation is the latest frameInvite of a peer. The peer cannot send another before this rank has
// answered that one, by finishing its share or by running the plan.
type invitation struct {
	head     header // size is the round
	src, dst transport.Window
}

// minFused is where one pass repays its two rounds of frames. Measured with two ranks on an AMD EPYC.
const minFused = 8 << 10

func (c *Comm) canFuse(p *cachedPlan, dst, src []byte) bool {
	return len(dst) >= minFused && p.request.Operation == plan.AllReduce && c.group.oneHost && c.Size() > 1 &&
		(p.Algorithm == plan.OneShot || p.Algorithm == plan.TwoShot) && c.engine.copying.route == routeAny &&
		shared.Find(dst) != nil && shared.Find(src) != nil
}

func (f *fusion) start(c *Comm, r *plan.Request, dst, src []byte, large bool) {
	f.comm, f.dst, f.src, f.phase, f.parts = c, dst, src, fusionLinking, 0
	f.spec = reduce.Spec{Type: r.Type, Op: r.Op, Divide: divisor(r.Op, c.Size()), Stream: large && !r.InPlace}
	share := (len(dst)/c.Size() + transport.Grain) &^ (transport.Grain - 1)
	f.pos, f.end = min(share*c.Rank(), len(dst)), min(share*(c.Rank()+1), len(dst))
	f.head = c.header()
	f.head.size = c.rounds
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
		k.src, k.dst = k.peer.mapper.Expose(f.src, false), k.peer.mapper.Expose(f.dst, true)
		if !k.peer.mapper.Mappable(k.src) || !k.peer.mapper.Mappable(k.dst) {
			f.phase = fusionDeclined
			return
		}
	}
	f.tell(frameInvite)
	f.phase = fusionInviting
}

// tell sends all peers a frame, and awaits the same from each.
func (f *fusion) tell(kind frameKind) {
	head := &f.head
	head.kind = kind
	for i := range f.peers {
		k := &f.peers[i]
		k.peer.outgoing = attachment{k.src, k.dst}
		f.parts++
		k.peer.signal(head, &f.parts)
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
		k.invitation = invitation{*h, a.window, a.second}
	}
}

func (f *fusion) collect() {
	want, missing := &f.head, false
	for i := range f.peers {
		k := &f.peers[i]
		got := &k.invitation.head
		for k.awaited && got.size != want.size && !missing && k.peer.hurry() {
		}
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
		if k := &f.peers[i]; !k.peer.mapper.Exposed(k.invitation.src) {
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
	src, err := m.Map(k.invitation.src, n)
	if err == nil {
		dst, err = m.Map(k.invitation.dst, n)
	}
	if err == nil && !m.Exposed(k.invitation.dst) {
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
		for k.shared != f.head.size && !missing && k.peer.hurry() {
		}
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
			f.comm.group.noteExposed(k.peer, f.dst, k.dst)
		}
		k.peer.withdraw(&k.src, early)
		k.peer.withdraw(&k.dst, early)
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
