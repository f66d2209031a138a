package rdma

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// control is the part of a link that listens on the connection over which it was set up. It has a
// goroutine of its own, so that a peer gets new connections for reading while this rank computes.
//
// A new set of readers passes from the link's caller through asked to the goroutine, and through renewed back.
// There is at most one on that way.
type control struct {
	conn       net.Conn
	path       verbs.Path
	responders *laneSet // what the peer reads through; the goroutine's
	asked      atomic.Pointer[laneSet]
	renewed    atomic.Pointer[laneSet]
	ended      atomic.Pointer[error]
	eventFD    int // signalled after a change to those three or to withdrawn
	running    sync.WaitGroup

	// Only failures take a window back early, so its serial is kept as long as the link.
	mu        sync.Mutex
	withdrawn []uint64 // in order
}

// A controlMessage travels on the connection. Each step of setting up fills in its own fields.
type controlMessage struct {
	Problem    string                `json:",omitempty"`
	Endpoints  []endpoint            `json:",omitempty"`
	Place      ringPlace             `json:",omitzero"`
	Ring       verbs.Address         `json:",omitzero"`
	Readers    *[lanes]verbs.Address `json:",omitempty"`
	Responders *[lanes]verbs.Address `json:",omitempty"`
	Withdrawn  uint64                `json:",omitempty"`
}

const maxControlMessage = 1 << 20

func writeControl(conn net.Conn, m controlMessage) error {
	text, err := json.Marshal(m)
	if err == nil {
		_, err = wire.Write(conn, append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...))
	}
	return err
}

// readControl reads nothing ahead, since another transport may take the connection over.
func readControl(conn net.Conn) (m controlMessage, err error) {
	var size uint32
	if err := binary.Read(conn, binary.LittleEndian, &size); err != nil {
		return m, err
	}
	if size > maxControlMessage {
		return m, fmt.Errorf("the peer sent a control message of %d bytes", size)
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(conn, text); err != nil {
		return m, err
	}
	return m, json.Unmarshal(text, &m)
}

// askForReaders starts to replace the connections that this end reads through. The peer's goroutine
// keeps the socket empty, so writing does not block.
func (l *link) askForReaders() error {
	readers, err := l.newReaders()
	if err != nil {
		return err
	}
	l.control.asked.Store(readers)
	return writeControl(l.control.conn, controlMessage{Readers: readers.addresses()})
}

// tellWithdrawn is for a window that the peer may be reading. A card refuses a read only once and then falls silent,
// so if that packet is lost, the peer would take the card for dead.
func (c *control) tellWithdrawn(serial uint64) {
	c.running.Go(func() { _ = writeControl(c.conn, controlMessage{Withdrawn: serial}) }) // listen meets the same error
}

func (c *control) wasWithdrawn(serial uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, ok := slices.BinarySearch(c.withdrawn, serial)
	return ok
}

// listen serves conn until it closes.
func (l *link) listen(conn net.Conn) {
	c := &l.control
	c.conn = conn
	c.running.Go(func() {
		for c.ended.Load() == nil {
			if err := l.handleControl(); err != nil {
				c.ended.Store(&err)
			}
			_, _ = unix.Write(c.eventFD, binary.NativeEndian.AppendUint64(nil, 1)) // fails only if it is signalled already
		}
	})
}

func (l *link) handleControl() error {
	c := &l.control
	m, err := readControl(c.conn)
	switch {
	case errors.Is(err, unix.ECONNRESET): // as when the peer closes with something unread
		return io.EOF
	case err != nil:
		return err
	case m.Withdrawn != 0:
		c.mu.Lock()
		defer c.mu.Unlock()
		at, _ := slices.BinarySearch(c.withdrawn, m.Withdrawn)
		c.withdrawn = slices.Insert(c.withdrawn, at, m.Withdrawn)
		return nil
	case m.Readers != nil:
		return l.renewResponders(m.Readers)
	case m.Responders != nil && c.asked.Load() != nil:
		err := c.asked.Load().connect(c.path, m.Responders)
		if err == nil {
			c.renewed.Store(c.asked.Swap(nil))
		}
		return err
	}
	return errors.New("the peer sent a control message that makes no sense")
}

func (l *link) renewResponders(readers *[lanes]verbs.Address) (err error) {
	c := &l.control
	if err := c.responders.close(); err != nil {
		return err
	}
	if c.responders, err = l.newResponders(); err != nil {
		return err
	}
	if err := c.responders.connect(c.path, readers); err != nil {
		return err
	}
	return writeControl(c.conn, controlMessage{Responders: c.responders.addresses()})
}

func (c *control) close() error {
	if c.conn != nil {
		c.conn.Close()
		c.running.Wait()
	}
	err := errors.Join(c.responders.close(), c.asked.Load().close(), c.renewed.Load().close())
	if c.eventFD >= 0 {
		err = errors.Join(err, unix.Close(c.eventFD))
	}
	return err
}
