package comm

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// Check refuses a call whose arguments do not fit together, and otherwise fills in its type, its count and whether it
// is in place. It empties a buffer that does not matter on this rank.
func (c *Comm) Check(call *Call) error {
	if err := call.check(c.Rank(), c.Size()); err != nil {
		return callError(call.Name(), 0, err)
	}
	return nil
}

// Name returns that of the call's method in package tutti.
func (call *Call) Name() string { return operationName(call.Operation, call.Uneven) }

func (call *Call) check(rank, size int) (err error) {
	if uint(call.Root) >= uint(size) {
		return checkRank("root", call.Root, size)
	}
	if call.Operation == plan.Broadcast {
		call.Type, call.Count, call.Src = call.Dst.Type(), call.Dst.Len(), buffer.View{}
		return checkWhole("buf", call.Dst)
	}
	dst, src := call.Operation.Extents(rank == call.Root)
	if dst == plan.Unused {
		call.Dst = buffer.View{}
	}
	if src == plan.Unused {
		call.Src = buffer.View{}
	}
	if call.Type, err = checkPair(call.Dst, call.Src); err != nil {
		return err
	}
	if call.Operation.Reduces() {
		if err := checkOp(call.Op, call.Type); err != nil {
			return err
		}
	}
	switch {
	case dst == plan.Unused || src == plan.Unused:
		call.Count, call.Counts = call.Dst.Len()+call.Src.Len(), nil
	case dst == plan.AllBlocks && src == plan.AllBlocks:
		return call.checkAllToAll(rank, size)
	case dst == plan.AllBlocks:
		return call.checkBlocks("dst", call.Dst, "src", call.Src, rank, size)
	case src == plan.AllBlocks:
		return call.checkBlocks("src", call.Src, "dst", call.Dst, rank, size)
	default:
		call.Count = call.Src.Len()
		call.InPlace, err = checkAlike(call.Dst, call.Src)
	}
	return err
}

// checkBlocks checks a call where whole has a block for each rank, and part is like this rank's.
func (call *Call) checkBlocks(wholeName string, whole buffer.View, partName string, part buffer.View, rank, size int) error {
	before := rank * part.Len()
	if call.Uneven {
		if err := checkCounts("counts", call.Counts, size, wholeName, whole); err != nil {
			return err
		}
		if part.Len() != call.Counts[rank] {
			return fmt.Errorf("%s has %d elements, but counts[%d] is %d", partName, part.Len(), rank, call.Counts[rank])
		}
		before = 0
		for _, n := range call.Counts[:rank] {
			before += n
		}
	} else if call.Count = part.Len(); whole.Len() != size*call.Count {
		return fmt.Errorf("%s has %d elements, but needs %d: %s's %d for each of %d ranks", wholeName, whole.Len(), size*call.Count, partName, call.Count, size)
	}
	if call.InPlace = whole.Overlaps(part); call.InPlace && part.Addr() != whole.Addr()+uintptr(before*call.Type.Size()) {
		return fmt.Errorf("dst and src overlap; in place, %s must be elements %d to %d of %s", partName, before, before+part.Len(), wholeName)
	}
	return nil
}

func (call *Call) checkAllToAll(rank, size int) (err error) {
	if !call.Uneven {
		if call.Count = call.Src.Len() / size; call.Src.Len()%size != 0 {
			return fmt.Errorf("src has %d elements, which is not a multiple of the %d ranks", call.Src.Len(), size)
		}
		call.InPlace, err = checkAlike(call.Dst, call.Src)
		return err
	}
	if err := checkCounts("dstCounts", call.RecvCounts, size, "dst", call.Dst); err != nil {
		return err
	}
	if err := checkCounts("srcCounts", call.Counts, size, "src", call.Src); err != nil {
		return err
	}
	if sent, got := call.Counts[rank], call.RecvCounts[rank]; sent != got {
		return fmt.Errorf("srcCounts[%d] is %d, but dstCounts[%[1]d] is %[3]d; both are what this rank keeps", rank, sent, got)
	}
	if call.InPlace = call.Dst.Overlaps(call.Src); call.InPlace && (call.Dst.Addr() != call.Src.Addr() || !slices.Equal(call.Counts, call.RecvCounts)) {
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

// CheckMessage refuses a bad message, whose peer is the argument of that name.
func (c *Comm) CheckMessage(m *Message, peerName string) error {
	switch {
	case m.Tag < 0:
		return fmt.Errorf("tag is %d, but must not be negative", m.Tag)
	case uint(m.Peer) >= uint(c.Size()):
		return checkRank(peerName, m.Peer, c.Size())
	case m.Buf.Type() == 0:
		return checkWhole("buf", m.Buf)
	}
	return nil
}
