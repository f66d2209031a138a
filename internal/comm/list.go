package comm

import (
	"context"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/coll"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// Lists take the place of those buffers of a call on host memory that have a block for each rank. Its peers need not
// use lists too.
type Lists struct{ Dst, Src *coll.List }

// CheckListed is [Comm.Check] for a call with lists. Its type, and its count or counts, must be those of the lists.
func (c *Comm) CheckListed(call *Call, lists Lists) error {
	if err := call.checkListed(lists, c.Rank(), c.Size()); err != nil {
		return callError(call.Name(), 0, err)
	}
	return nil
}

func (call *Call) checkListed(lists Lists, rank, size int) error {
	if err := checkRank("root", call.Root, size); err != nil {
		return err
	}
	if call.Operation.Reduces() {
		if err := checkOp(call.Op, call.Type); err != nil {
			return err
		}
	}
	dstExtent, srcExtent := call.Operation.Extents(rank == call.Root)
	if (dstExtent == plan.AllBlocks) != (lists.Dst != nil) || (srcExtent == plan.AllBlocks) != (lists.Src != nil) {
		return errors.New("lists have to stand for just the buffers that have a block for each rank")
	}
	dst, src := call.Dst.Bytes(), call.Src.Bytes()
	if lists.Dst != nil {
		dst = lists.Dst.Blocks[rank]
	}
	if lists.Src != nil {
		src = lists.Src.Blocks[rank]
	}
	if len(dst) != len(src) {
		return fmt.Errorf("this rank's own block has %d bytes in dst, but %d in src", len(dst), len(src))
	}
	call.InPlace = call.Operation != plan.AllToAll && len(dst) > 0 && buffer.Address(dst) == buffer.Address(src)
	return nil
}

// StartListed is [Comm.Start] for a call with lists.
func (c *Comm) StartListed(ctx context.Context, call *Call, lists Lists) *progress.Request {
	t := &listedCollective{queuedCollective: queuedCollective{ctx: ctx, sig: call.signature(), call: call.clone()}}
	t.comm, t.lists = c, lists
	for _, l := range [2]*coll.List{lists.Dst, lists.Src} {
		for i := 0; l != nil && i < len(l.Blocks); i++ {
			if s := shared.Hold(l.Blocks[i]); s != nil {
				t.blocks = append(t.blocks, s)
			}
		}
	}
	return t.enqueue(t)
}

// A listedCollective also holds the memory of its blocks.
type listedCollective struct {
	queuedCollective
	blocks []*shared.Segment
}

func (t *listedCollective) Finish(cause error) error {
	err := t.queuedCollective.Finish(cause)
	for _, s := range t.blocks {
		s.Release()
	}
	return err
}
