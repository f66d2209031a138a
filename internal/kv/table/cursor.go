package table

import "github.com/tutti/tutti/internal/buffer"

// A Cursor copies a table to a replica that starts empty, with the same count of pushes, and takes each later push too.
// What a push does there to an entry that has yet to come is overwritten.
//
//   - Candidates come first, so that from then on both tables admit the same ids.
//   - It runs backward, since a sweep moves records only toward the front.
type Cursor struct {
	Table *Table
	pass  int // 1 for the candidates, 2 for the rows
	left  int
}

// Next returns about so many bytes of records for Overwrite, or nil at the end.
func (c *Cursor) Next(bytes int) (piece []byte, candidates bool) {
	for piece == nil {
		s := c.Table.recordsOf(c.pass == 1)
		for c.left = min(c.left, s.count); c.left > 0 && len(piece) < bytes; c.left-- {
			piece = append(piece, buffer.Raw(s.at(c.left-1))...)
		}
		if piece != nil || c.pass == 2 {
			break
		}
		c.pass++
		c.left = c.Table.recordsOf(c.pass == 1).count
	}
	return piece, c.pass == 1
}

// Overwrite takes what a Cursor has returned.
func (t *Table) Overwrite(piece []byte, candidates bool) (err error) {
	s := t.recordsOf(candidates)
	for words := buffer.As[uint32](piece); len(words) >= s.words; words = words[s.words:] {
		id := record(words).id()
		r := s.find(id)
		if r == nil {
			if r, err = s.add(id); err != nil {
				return err
			}
		}
		copy(r, words)
	}
	t.swept = t.pushes - 1 // some may have expired
	return nil
}
