package table

import "fmt"

const (
	// Room that is promised in advance is lost to other calls, so all of it together stays within this part of the
	// Limit, and each promise within so many bytes. A call that is larger can afford to ask first.
	advancePart  = 16
	advanceBytes = 16 << 20
)

// A Room is for records that a call may add.
type Room struct{ rows, candidates int }

// Promise sets room aside for a push or a pull of ids, until Release.
func (t *Table) Promise(ids []uint64) (Room, error) {
	t.merger.Merge(0, Batch{IDs: ids})
	for {
		need := t.need()
		if err := t.setAside(need); err == nil {
			return need, nil
		} else if !t.sweep() {
			return Room{}, err
		}
	}
}

// need returns the most that the merged ids may add. With admission, an id may get a row or a count, depending on
// the pushes that come first.
func (t *Table) need() (need Room) {
	for n, r := range t.rows.each(t.merger.IDs) {
		if r == nil {
			need.rows++
		}
		if t.config.Admit > 1 && t.absent(r) && t.candidates.find(t.merger.IDs[n]) == nil {
			need.candidates++
		}
	}
	return need
}

// Advance sets room aside for a call of up to n ids, whichever they are, as one of so many callers. It returns how many
// ids that is for, which is 0 if the table is nearly full.
func (t *Table) Advance(n, callers int) (room Room, ids int) {
	bytes, each := advanceBytes, 4*(t.rows.words+t.candidates.words)
	if t.config.Limit > 0 {
		bytes = min(bytes, t.config.Limit/advancePart/callers)
	}
	if room.rows = min(n, bytes/each); t.config.Admit > 1 {
		room.candidates = room.rows
	}
	if t.setAside(room) != nil {
		return Room{}, 0
	}
	return room, room.rows
}

// Release ends a promise, which has been used or is not wanted.
func (t *Table) Release(room Room) {
	t.rows.promised -= room.rows
	t.candidates.promised -= room.candidates
}

func (t *Table) setAside(room Room) error {
	if room == (Room{}) {
		return nil
	}
	rows, candidates := t.rows.promised+room.rows, t.candidates.promised+room.candidates
	if limit := t.config.Limit; limit > 0 && t.rows.bytes(rows)+t.candidates.bytes(candidates) > limit {
		return fmt.Errorf("%w: %d rows and %d new ids are over the table's Limit of %d bytes; raise it, set Evict, or use more servers",
			ErrFull, t.rows.count, max(room.rows, room.candidates), limit)
	}
	if err := t.rows.reserve(rows); err != nil {
		return err
	}
	if err := t.candidates.reserve(candidates); err != nil {
		return err
	}
	t.rows.promised, t.candidates.promised = rows, candidates
	return nil
}
