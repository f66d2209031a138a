package engine

import (
	"context"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/shared"
)

// An encore is a fusion on the same mapped buffers as the one before, as when each layer of a model reduces the same
// activations. What that one worked out still stands: the windows of both sides, and where they are mapped. Each rank
// decides by itself, and a peer that has other buffers now only costs it the short cut.
//
// So an encore takes all the fields of its fusion as the last call left them, and sets only those that say which call it
// is and how far it has got. Whatever else changes one, as start does, must end the encore first.
type encore struct {
	plan     *cachedPlan // nil if there can be none
	dst, src shared.Mark
	upsets   uint64 // of the engine, when the windows were made
	count    int    // the elements of this rank's share
}

// expectEncore is for a fusion that has just ended well.
func (f *fusion) expectEncore(p *cachedPlan, dst, src []byte) {
	if f.share <= turn && !f.trayed {
		f.encore = encore{p, shared.Find(dst).Mark(dst), shared.Find(src).Mark(src), f.upsets, len(f.results[0]) / f.spec.Type.Size()}
	}
}

// holdAgain holds the buffers of a call with the encore's plan, if they are the encore's too.
func (f *fusion) holdAgain(args *Args) bool {
	c, last := f.comm, &f.encore
	if !c.group.express || last.upsets != c.engine.upsets || !last.dst.Hold(args.Dst.Addr()) {
		return false
	}
	if !last.src.Hold(args.Src.Addr()) {
		last.dst.Release()
		return false
	}
	return true
}

// runEncore runs the current call after holdAgain.
func (c *Comm) runEncore(ctx context.Context, s *shape, args *Args) (err error) {
	f := &c.fusion
	c.rounds++
	if c.algorithm = s.plan.Algorithm; !f.expressAgain(ctx) {
		f.dst, f.src, f.from, f.encore.plan = args.Dst.Prefix(s.dstSize), args.Src.Prefix(s.srcSize), 0, nil
		err = c.finishFusion(ctx, s.plan, f.dst, f.src, s.large)
	}
	f.encore.dst.Release()
	f.encore.src.Release()
	return err
}

// expressAgain is express for an encore.
func (f *fusion) expressAgain(ctx context.Context) bool {
	f.number()
	f.tell(frameInvite | again)
	f.phase, f.folded = fusionInviting, 0
	if !f.reachable() || !f.hear(ctx, frameInvite) {
		return false
	}
	for i := range f.peers {
		k := &f.peers[i]
		if got := &k.invitation; !got.window.Repeats(k.mapped.window) || !got.second.Repeats(k.mapped.second) || !k.peer.mapper.Exposed(got.second) {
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
