package comm

// MaxPost is the length of the longest note, which has to fit a control message as base64.
const MaxPost = 40 << 10

// notes are what a group's ranks have posted. They only grow.
type notes struct {
	all     [][]byte
	changed chan struct{} // closed at the next note
}

func (b *notes) add(note []byte) {
	b.all = append(b.all, note)
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

// Post hands a note, which is not empty, to all ranks of c, this one too. It waits for none of them, opens
// no link, and works after c has failed. c keeps the note.
func (c *Comm) Post(note []byte) {
	c.engine.Lock()
	defer c.engine.Unlock()
	c.group.notes.add(note)
	c.instance.job.Broadcast(control{Comm: c.id, Note: note}.encode())
}

// Tell is Post for one other rank.
func (c *Comm) Tell(rank int, note []byte) {
	c.instance.job.Send(c.group.members[rank], control{Comm: c.id, Note: note}.encode())
}

// Posted returns the notes that have arrived, oldest first, and a channel that is closed at the next.
func (c *Comm) Posted() ([][]byte, <-chan struct{}) {
	c.engine.Lock()
	defer c.engine.Unlock()
	b := &c.group.notes
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	return b.all, b.changed
}
