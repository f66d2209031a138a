package engine

import (
	"context"
	"time"
)

// MaxPost is the length of the longest note, which has to fit a notice as base64.
const MaxPost = 40 << 10

// A bulletin is the notes that a group's ranks have posted. It only grows.
type bulletin struct {
	notes   [][]byte
	changed chan struct{} // closed at the next note
}

func (b *bulletin) add(note []byte) {
	b.notes = append(b.notes, note)
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

// Post hands a note, which is not empty, to all ranks of c, this one too. It waits for none of them, opens
// no link, and works after c has failed. c keeps the note.
func (c *Comm) Post(note []byte) {
	c.engine.lock()
	defer c.engine.unlock()
	c.group.bulletin.add(note)
	c.engine.job.Broadcast(notice{Comm: c.id, Note: note}.encode())
}

// Tell is Post for one other rank.
func (c *Comm) Tell(rank int, note []byte) {
	c.engine.job.Send(c.group.members[rank], notice{Comm: c.id, Note: note}.encode())
}

// Posted returns the notes that have arrived, oldest first, and a channel that is closed at the next.
func (c *Comm) Posted() ([][]byte, <-chan struct{}) {
	c.engine.lock()
	defer c.engine.unlock()
	b := &c.group.bulletin
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	return b.notes, b.changed
}

// Doze has the callers of c's engine give up their core as soon as they have nothing to do, and keeps
// their waits out of the log. It is for a process that has many engines, each waiting for requests. A
// cancelled context is then noticed only at the next tick.
func (c *Comm) Doze() {
	c.Quiet()
	c.engine.lock()
	defer c.engine.unlock()
	c.engine.crowding.here, c.engine.crowding.throttled, c.engine.doze = true, true, time.Second
}

// Life returns a context that ends when this rank leaves its job.
func (c *Comm) Life() context.Context { return c.engine.life }
