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
	rank, size := c.Rank(), c.Size()
	if uint(call.Root) >= uint(size) {
		return callError(call.Name(), 0, checkRank("root", call.Root, size))
	}
	dst, src := call.Operation.Extents(rank == call.Root)
	if call.Operation == plan.Broadcast {
		dst, src = plan.OneBlock, plan.Unused
	}
	if dst == plan.Unused {
		call.Dst = buffer.View{}
	}
	if src == plan.Unused {
		call.Src = buffer.View{}
	}
	var err error
	switch call.Type = max(call.Dst.Type(), call.Src.Type()); {
	case call.Operation == plan.Broadcast && !holds(call.Dst, call.Type):
		err = checkWhole("buf", call.Dst)
	case !holds(call.Dst, call.Type) || !holds(call.Src, call.Type) || apart(call.Dst, call.Src):
		_, err = checkPair(call.Dst, call.Src)
	case call.Operation.Reduces() && !takes(call.Op, call.Type):
		err = checkOp(call.Op, call.Type)
	case dst == plan.Unused || src == plan.Unused:
		call.Count, call.Counts = call.Dst.Len()+call.Src.Len(), nil
	case dst == plan.AllBlocks && src == plan.AllBlocks:
		err = call.checkAllToAll(rank, size)
	case dst == plan.AllBlocks:
		err = call.checkBlocks(&call.Dst, &call.Src, rank, size)
	case src == plan.AllBlocks:
		err = call.checkBlocks(&call.Src, &call.Dst, rank, size)
	default:
		call.Count = call.Src.Len()
		call.InPlace, err = checkAlike(call.Dst, call.Src)
	}
	if err != nil {
		return callError(call.Name(), 0, err)
	}
	return nil
}

// holds reports whether a buffer is whole elements of a type, or is the zero buffer.
func holds(v buffer.View, t elem.Type) bool {
	if v.Type() == 0 {
		return v.Len() == 0
	}
	return v.Type() == t
}

// apart reports whether one buffer is on the host and the other is not.
func apart(a, b buffer.View) bool { return a.OnHost() != b.OnHost() && a.Len() > 0 && b.Len() > 0 }

// takes reports whether op reduces a type. No type at all counts as bytes.
func takes(op elem.Op, t elem.Type) bool { return op.Takes(max(t, elem.Int8)) }

// Name returns that of the call's method in package tutti.
func (call *Call) Name() string { return operationName(call.Operation, call.Uneven) }

// checkBlocks checks a call where whole has a block for each rank, and part is like this rank's.
func (call *Call) checkBlocks(whole, part *buffer.View, rank, size int) error {
	before := rank * part.Len()
	if call.Uneven {
		if err := checkCounts("counts", call.Counts, size, call.nameOf(whole), *whole); err != nil {
			return err
		}
		if part.Len() != call.Counts[rank] {
			return fmt.Errorf("%s has %d elements, but counts[%d] is %d", call.nameOf(part), part.Len(), rank, call.Counts[rank])
		}
		before = 0
		for _, n := range call.Counts[:rank] {
			before += n
		}
	} else if call.Count = part.Len(); whole.Len() != size*call.Count {
		return fmt.Errorf("%s has %d elements, but needs %d: %s's %d for each of %d ranks", call.nameOf(whole), whole.Len(), size*call.Count, call.nameOf(part), call.Count, size)
	}
	if call.InPlace = whole.Overlaps(*part); call.InPlace && part.Addr() != whole.Addr()+uintptr(before*call.Type.Size()) {
		return fmt.Errorf("dst and src overlap; in place, %s must be elements %d to %d of %s", call.nameOf(part), before, before+part.Len(), call.nameOf(whole))
	}
	return nil
}

// nameOf returns that of the call's own Dst or Src.
func (call *Call) nameOf(v *buffer.View) string {
	if v == &call.Dst {
		return "dst"
	}
	return "src"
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
	t := max(dst.Type(), src.Type())
	switch {
	case !holds(dst, t) || !holds(src, t):
		return 0, cmp.Or(checkWhole("dst", dst), checkWhole("src", src), fmt.Errorf("dst has type %v, but src has type %v", dst.Type(), src.Type()))
	case apart(dst, src):
		return 0, fmt.Errorf("dst is on %s, but src is on %s", place(dst), place(src))
	}
	return t, nil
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
	if !takes(op, t) {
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

// Valid reports whether a message has a possible tag, peer and type.
func (c *Comm) Valid(m *Message) bool {
	return m.Tag >= 0 && uint(m.Peer) < uint(c.Size()) && holds(m.Buf, m.Buf.Type())
}

// CheckMessage says why a message is not valid, whose peer is the argument of that name.
func (c *Comm) CheckMessage(m *Message, peerName string) error {
	switch {
	case c.Valid(m):
		return nil
	case m.Tag < 0:
		return fmt.Errorf("tag is %d, but must not be negative", m.Tag)
	}
	return cmp.Or(checkRank(peerName, m.Peer, c.Size()), checkWhole("buf", m.Buf))
}
