package table

import (
	"math/bits"
	"slices"
)

// A Batch is ids, which may repeat, and a row for each.
type Batch struct {
	IDs  []uint64
	Rows []float32
}

// A merger finds equal ids, and sums their rows in place. It keeps its memory from one use to the next.
type merger struct {
	IDs    []uint64     // each once, in the order of their first appearance
	firsts []appearance // of each of those
	slots  []uint32     // a hash table of places in IDs, plus 1
}

type appearance struct {
	batch, row uint32
	times      uint32 // how often the id has appeared in all
}

func (a appearance) in(batches []Batch, width int) []float32 {
	return batches[a.batch].Rows[int(a.row)*width:][:width]
}

// Merge adds each later row of an id to its first, in the order of the batches.
func (m *merger) Merge(width int, batches ...Batch) {
	total := 0
	for _, b := range batches {
		total += len(b.IDs)
	}
	// A quarter of the slots are used at most, since each collision is a mispredicted branch.
	m.slots = append(m.slots[:0], make([]uint32, 4<<bits.Len(uint(max(total, 1)-1)))...)
	ids, firsts, slots, count := slices.Grow(m.IDs[:0], total)[:total], slices.Grow(m.firsts[:0], total)[:total], m.slots, uint32(0)
	mask := uint64(len(slots) - 1)
	for batch, b := range batches {
		for n, id := range b.IDs {
			at := Mix(id) & mask
			for slots[at] != 0 && ids[slots[at]-1] != id {
				at = (at + 1) & mask
			}
			if slots[at] == 0 {
				ids[count], firsts[count] = id, appearance{uint32(batch), uint32(n), 1}
				count++
				slots[at] = count
				continue
			}
			first := &firsts[slots[at]-1]
			first.times++
			sum := first.in(batches, width)
			for i, x := range b.Rows[n*width:][:width] {
				sum[i] += x
			}
		}
	}
	m.IDs, m.firsts = ids[:count], firsts[:count]
}
