package engine

import (
	"context"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
)

// An encore is a fusion of one round on the same mapped memory as the one before, as when each layer of a model reduces the
// same activations. That memory is the rank's buffers, or its tray. What the last call worked out still stands: the windows
// of both sides, and where they are mapped. Each rank decides by itself, and a peer that has other memory now only costs
// it the short cut.
//
// So an encore takes all the fields of its fusion as the last call left them, and sets only those that number the call
// and say how far it has got. Whatever else changes one, as start does, must end the encore first.
type encore struct {
	plan     *cachedPlan // nil if there can be none
	tray     tray
	dst, src shared.Mark // if there is no tray
	upsets   uint64      // of the engine, when the windows were made
	count    int         // the elements of this rank's share
}

// expectEncore is for a fusion that has just ended well.
func (f *fusion) expectEncore(p *cachedPlan, dst, src []byte) {
	if f.share > min(f.piece, turn) {
		return
	}
	next, start := &f.encore, f.comm.Rank()*f.share
	next.plan, f.from = p, 0
	next.count = min(max(len(dst)-start, 0), f.share) / f.spec.Type.Size()
	if next.dst, next.src = (shared.Mark{}), (shared.Mark{}); next.tray == nil {
		next.dst, next.src = shared.Find(dst).Mark(dst), shared.Find(src).Mark(src)
	}
}

// holdAgain holds the memory for a call with the encore's plan, if that is the encore's too. The signature has to
// agree as well, since the plan may last have run as a part of another call.
func (f *fusion) holdAgain(s *shape, args *Args) bool {
	c, last := f.comm, &f.encore
	switch {
	case !c.group.express || last.upsets != c.engine.upsets || s.sig != f.head.sig:
		return false
	case last.tray != nil:
		return f.takeTrayAgain(args.Dst.Prefix(s.dstSize), args.Src.Prefix(s.srcSize))
	case !last.dst.Hold(args.Dst.Addr()):
		return false
	case !last.src.Hold(args.Src.Addr()):
		last.dst.Release()
		return false
	}
	return true
}

// takeTrayAgain is holdAgain for ordinary buffers, which may be any.
func (f *fusion) takeTrayAgain(dst, src []byte) bool {
	e, rank := f.comm.engine, f.comm.Rank()
	if shared.Find(dst) != nil || shared.Find(src) != nil || !e.trays.isNext(f.encore.tray) {
		return false
	}
	f.tray, f.dst, f.src = e.trays.get(e.log), dst, src
	from, to := f.span(rank)
	f.sources[rank].Data, f.results[0] = src[from:to], dst[from:to]
	return true
}

// runEncore runs the current call after holdAgain.
func (c *Comm) runEncore(ctx context.Context, s *shape, args *Args) (err error) {
	f := &c.fusion
	dst, src := f.encore.dst.Segment, f.encore.src.Segment
	c.rounds++
	if c.algorithm = s.plan.Algorithm; !f.expressAgain(ctx) {
		f.dst, f.src, f.encore.plan = args.Dst.Prefix(s.dstSize), args.Src.Prefix(s.srcSize), nil
		f.pin()
		err = c.finishFusion(ctx, s.plan, f.dst, f.src, s.large)
	} else if f.tray != nil {
		f.emptyTray()
		f.release(false)
	}
	dst.Release()
	src.Release()
	return err
}

// expressAgain is express for an encore, up to where all shares are done.
func (f *fusion) expressAgain(ctx context.Context) bool {
	f.fillTray()
	f.number()
	f.tell(frameInvite | again)
	f.phase, f.folded = fusionInviting, 0
	if !f.reachable() || !f.hear(ctx, frameInvite) {
		return false
	}
	for i := range f.peers {
		k := &f.peers[i]
		if got := &k.invitation; !got.window.Repeats(k.mapped.window) || !got.second.Repeats(k.mapped.second) || !k.peer.mapper.Exposed(got.result()) {
			return false
		}
	}
	reduce.Fold(f.spec, f.results, f.sources, f.encore.count)
	if !f.stillInvited() {
		return false
	}
	f.tell(frameShare)
	f.phase = fusionLeaving
	return f.hear(ctx, frameShare) && f.parts == 0
}
