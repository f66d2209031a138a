package tutti

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/engine"
	"github.com/tutti/tutti/internal/plan"
)

var (
	errNilComm    = errors.New("the communicator is nil")
	errNilContext = errors.New("ctx is nil")
	errNoReturn   = errors.New("the function ended its goroutine")
)

func (c *Comm) checkCall(ctx context.Context) error {
	switch {
	case c == nil:
		return errNilComm
	case ctx == nil:
		return errNilContext
	}
	return nil
}

// arguments are those of one collective. check turns them into what the engine takes.
type arguments struct{ engine.Call }

func argumentsOf(args *engine.Args) *arguments {
	request := plan.Request{Operation: args.Operation, Op: args.Op, Root: args.Root}
	return &arguments{engine.Call{Request: request, Dst: args.Dst, Src: args.Src}}
}

func (a *arguments) name() string {
	if a.Uneven {
		return a.Operation.String() + "V"
	}
	return a.Operation.String()
}

func (a *arguments) check(rank, size int) (err error) {
	if err := checkRank("root", a.Root, size); err != nil {
		return err
	}
	outer := rank != a.Root // this rank is not the root of a call that has one
	switch a.Operation {
	case plan.Barrier:
		return nil
	case plan.Broadcast:
		a.Type, a.Count = a.Dst.Type(), a.Dst.Len()
		return checkWhole("buf", a.Dst)
	case plan.Reduce, plan.Gather:
		if outer {
			a.Dst = buffer.View{}
		}
	case plan.Scatter:
		if outer {
			a.Src = buffer.View{}
		}
	default:
		outer = false
	}
	if a.Type, err = checkPair(a.Dst, a.Src); err != nil {
		return err
	}
	if a.Operation == plan.AllReduce || a.Operation == plan.Reduce || a.Operation == plan.ReduceScatter {
		if err := checkOp(a.Op, a.Type); err != nil {
			return err
		}
	}
	if outer {
		a.Count, a.Counts = a.Dst.Len()+a.Src.Len(), nil
		return nil
	}
	switch a.Operation {
	case plan.AllGather, plan.Gather:
		return a.checkBlocks("dst", a.Dst, "src", a.Src, rank, size)
	case plan.ReduceScatter, plan.Scatter:
		return a.checkBlocks("src", a.Src, "dst", a.Dst, rank, size)
	case plan.AllToAll:
		return a.checkAllToAll(rank, size)
	}
	a.Count = a.Src.Len()
	a.InPlace, err = checkAlike(a.Dst, a.Src)
	return err
}

// checkBlocks checks a call where whole has a block for each rank, and part is like this rank's.
func (a *arguments) checkBlocks(wholeName string, whole buffer.View, partName string, part buffer.View, rank, size int) error {
	before := rank * part.Len()
	if a.Uneven {
		if err := checkCounts("counts", a.Counts, size, wholeName, whole); err != nil {
			return err
		}
		if part.Len() != a.Counts[rank] {
			return fmt.Errorf("%s has %d elements, but counts[%d] is %d", partName, part.Len(), rank, a.Counts[rank])
		}
		before = 0
		for _, n := range a.Counts[:rank] {
			before += n
		}
	} else if a.Count = part.Len(); whole.Len() != size*a.Count {
		return fmt.Errorf("%s has %d elements, but needs %d: %s's %d for each of %d ranks", wholeName, whole.Len(), size*a.Count, partName, a.Count, size)
	}
	if a.InPlace = whole.Overlaps(part); a.InPlace && part.Addr() != whole.Addr()+uintptr(before*a.Type.Size()) {
		return fmt.Errorf("dst and src overlap; in place, %s must be elements %d to %d of %s", partName, before, before+part.Len(), wholeName)
	}
	return nil
}

func (a *arguments) checkAllToAll(rank, size int) (err error) {
	if !a.Uneven {
		if a.Count = a.Src.Len() / size; a.Src.Len()%size != 0 {
			return fmt.Errorf("src has %d elements, which is not a multiple of the %d ranks", a.Src.Len(), size)
		}
		a.InPlace, err = checkAlike(a.Dst, a.Src)
		return err
	}
	if err := checkCounts("dstCounts", a.RecvCounts, size, "dst", a.Dst); err != nil {
		return err
	}
	if err := checkCounts("srcCounts", a.Counts, size, "src", a.Src); err != nil {
		return err
	}
	if sent, got := a.Counts[rank], a.RecvCounts[rank]; sent != got {
		return fmt.Errorf("srcCounts[%d] is %d, but dstCounts[%[1]d] is %[3]d; both are what this rank keeps", rank, sent, got)
	}
	if a.InPlace = a.Dst.Overlaps(a.Src); a.InPlace && (a.Dst.Addr() != a.Src.Addr() || !slices.Equal(a.Counts, a.RecvCounts)) {
		return errors.New("dst and src overlap; in place, they must be the same, and so must dstCounts and srcCounts")
	}
	return nil
}

// checkAlike checks two buffers that must be equally long.
func checkAlike(dst, src buffer.View) (inPlace bool, err error) {
	if dst.Len() != src.Len() {
		return false, fmt.Errorf("dst has %d elements, but src has %d", dst.Len(), src.Len())
	}
	if inPlace = dst.Overlaps(src); inPlace && dst.Addr() != src.Addr() {
		return false, errors.New("dst and src overlap in part; they must be the same, or apart")
	}
	return inPlace, nil
}

// checkPair returns the type that two buffers share.
func checkPair(dst, src buffer.View) (elem.Type, error) {
	if dst.Type() != src.Type() || dst.Type() == 0 {
		if err := cmp.Or(checkWhole("dst", dst), checkWhole("src", src)); err != nil {
			return 0, err
		}
		if dst.Type() != 0 && src.Type() != 0 {
			return 0, fmt.Errorf("dst has type %v, but src has type %v", dst.Type(), src.Type())
		}
	}
	if dst.OnHost() != src.OnHost() && dst.Len() > 0 && src.Len() > 0 {
		return 0, fmt.Errorf("dst is on %s, but src is on %s", place(dst), place(src))
	}
	return max(dst.Type(), src.Type()), nil
}

func place(v buffer.View) string {
	if v.OnHost() {
		return "the host"
	}
	return v.Device().String()
}

// checkWhole refuses what OfBytes makes of bad arguments.
func checkWhole(name string, v buffer.View) error {
	if v.Type() == 0 && v.Len() > 0 {
		return fmt.Errorf("%s was made of %d bytes, which are not whole elements of a valid Type", name, v.Len())
	}
	return nil
}

func checkOp(op elem.Op, t elem.Type) error {
	if !op.Takes(cmp.Or(t, elem.Uint8)) {
		return fmt.Errorf("op is %v, which is no reduction for %v; use Sum, Prod, Min, Max or Avg", op, t)
	}
	return nil
}

func checkRank(name string, rank, size int) error {
	if rank < 0 || rank >= size {
		return fmt.Errorf("%s is %d, but the ranks are 0 to %d", name, rank, size-1)
	}
	return nil
}

func checkCounts(name string, counts []int, size int, bufferName string, v buffer.View) error {
	if len(counts) != size {
		return fmt.Errorf("%s has %d entries, but there are %d ranks", name, len(counts), size)
	}
	total := 0
	for i, n := range counts {
		if total += n; n < 0 || total < 0 {
			return fmt.Errorf("%s[%d] is %d, which is not a possible length", name, i, n)
		}
	}
	if total != v.Len() {
		return fmt.Errorf("%s has %d elements, but %s adds up to %d", bufferName, v.Len(), name, total)
	}
	return nil
}

func (c *Comm) checkMessage(ctx context.Context, m *engine.Message, peerName string) error {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	if m.Tag < 0 {
		return fmt.Errorf("tag is %d, but must not be negative", m.Tag)
	}
	if err := checkRank(peerName, m.Peer, c.Size()); err != nil {
		return err
	}
	return checkWhole("buf", m.Buf)
}
