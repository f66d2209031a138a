package protocol

import (
	"iter"
	"slices"
	"sort"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Map is a client's allocations, variables and mirrors. Both ends keep one, so a client finds a bad range without asking.
type Map struct{ sorted []Entry }

// An Entry is a run of memory that a client may use.
type Entry struct {
	Range
	Device int
	Serial uint64
	Owner  ID // the module of a variable, or a mirror; zero for an allocation
}

// after returns the index of the first entry that starts past addr.
func (m *Map) after(addr driver.Ptr) int {
	return sort.Search(len(m.sorted), func(i int) bool { return m.sorted[i].Addr > addr })
}

// Find returns the entry that holds addr.
func (m *Map) Find(addr driver.Ptr) (Entry, bool) {
	if i := m.after(addr) - 1; i >= 0 && addr-m.sorted[i].Addr < driver.Ptr(m.sorted[i].Bytes) {
		return m.sorted[i], true
	}
	return Entry{}, false
}

// Add adds an entry, unless it is empty or there already.
func (m *Map) Add(e Entry) {
	if _, known := m.Find(e.Addr); !known && e.Bytes > 0 {
		m.sorted = slices.Insert(m.sorted, m.after(e.Addr), e)
	}
}

// Free removes the allocation that starts at addr.
func (m *Map) Free(addr driver.Ptr) (Entry, error) {
	e, ok := m.Find(addr)
	if !ok || e.Addr != addr || e.Owner != 0 {
		return e, Errorf(InvalidValue, "no allocation starts at %#x; has it been freed?", addr)
	}
	i := m.after(addr)
	m.sorted = slices.Delete(m.sorted, i-1, i)
	return e, nil
}

// Remove removes the entries that have some owner, and returns them.
func (m *Map) Remove(owner ID) (removed []Entry) {
	m.sorted = slices.DeleteFunc(m.sorted, func(e Entry) bool {
		if e.Owner == owner {
			removed = append(removed, e)
		}
		return e.Owner == owner
	})
	return removed
}

// Check refuses a block that is empty, or does not lie within one entry.
func (m *Map) Check(b driver.Block) error {
	extent, ok := b.Extent()
	if !ok {
		return Errorf(InvalidValue, "there cannot be %d rows of %d bytes at a pitch of %d", b.Rows, b.Width, b.Pitch)
	}
	switch e, ok := m.Find(b.Addr); {
	case !ok:
		return Errorf(InvalidValue, "address %#x is not GPU memory, or has been freed", b.Addr)
	case extent > e.Bytes-int(b.Addr-e.Addr):
		return Errorf(InvalidValue, "%d bytes at %#x run past the end of their allocation", extent, b.Addr)
	}
	return nil
}

// Piece returns the part of b that fits a payload and starts at a row and a column: a run of whole rows, or a part
// of one. It also returns that place, and moves at on. Past the end, the piece has no rows.
func Piece(b driver.Block, at *[2]int) (piece driver.Block, start [2]int) {
	row, column := at[0], at[1]
	piece = driver.Block{Addr: b.Addr + driver.Ptr(row*b.Pitch+column), Pitch: b.Pitch}
	piece.Width, piece.Rows = min(MaxPayload, b.Width-column), min(max(MaxPayload/b.Width, 1), b.Rows-row)
	if at[1] += piece.Width; at[1] == b.Width {
		*at = [2]int{row + piece.Rows, 0}
	}
	return piece, [2]int{row, column}
}

// Pieces yields each [Piece] of b.
func Pieces(b driver.Block) iter.Seq2[driver.Block, [2]int] {
	return func(yield func(driver.Block, [2]int) bool) {
		for at := [2]int{}; at[0] < b.Rows && yield(Piece(b, &at)); {
		}
	}
}
