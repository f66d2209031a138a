package table

import "math/bits"

// A Batch is ids, which may repeat, and a row for each.
type Batch struct {
	IDs  []uint64
	Rows []float32
}

// A merger sums the rows of equal ids. It keeps its memory from one use to the next.
type merger struct {
	Batch          // each id once, in the order of their first appearance
	Times []uint32 // how often each has appeared
	slots []uint32 // a hash table of places in IDs, plus 1
}

// Merge merges batches whose rows have the given width, adding in their order.
func (m *merger) Merge(width int, batches ...Batch) {
	total := 0
	for _, b := range batches {
		total += len(b.IDs)
	}
	m.IDs, m.Rows, m.Times = m.IDs[:0], m.Rows[:0], m.Times[:0]
	m.slots = append(m.slots[:0], make([]uint32, 2<<bits.Len(uint(total)))...)
	mask := uint64(len(m.slots) - 1)
	for _, b := range batches {
		for n, id := range b.IDs {
			row, at := b.Rows[n*width:][:width], Mix(id)&mask
			for m.slots[at] != 0 && m.IDs[m.slots[at]-1] != id {
				at = (at + 1) & mask
			}
			if m.slots[at] == 0 {
				m.IDs, m.Rows, m.Times = append(m.IDs, id), append(m.Rows, row...), append(m.Times, 1)
				m.slots[at] = uint32(len(m.IDs))
				continue
			}
			place := int(m.slots[at] - 1)
			m.Times[place]++
			sum := m.Rows[place*width:][:width]
			for i, x := range row {
				sum[i] += x
			}
		}
	}
}
