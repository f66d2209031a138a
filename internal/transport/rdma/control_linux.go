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
// goroutine of its own, so that a peer gets a new connection for reading while this rank computes.
//
// A new reader passes from the link's caller through asked to the goroutine, and through renewed back.
// There is at most one on that way.
type control struct {
	conn      net.Conn
	path      verbs.Path
	responder *verbs.QP // what the peer reads through; the goroutine's
	asked     atomic.Pointer[verbs.QP]
	renewed   atomic.Pointer[verbs.QP]
	ended     atomic.Pointer[error]
	eventFD   int // signalled after a change to those three or to withdrawn
	running   sync.WaitGroup

	// Only failures take a window back early, so its serial is kept as long as the link.
	mu        sync.Mutex
	withdrawn []uint64 // in order
}

// A controlMessage travels on the connection. Each step of setting up fills in its own fields.
type controlMessage struct {
	Problem   string         `json:",omitempty"`
	Endpoints []endpoint     `json:",omitempty"`
	Place     ringPlace      `json:",omitzero"`
	Ring      verbs.Address  `json:",omitzero"`
	Reader    *verbs.Address `json:",omitempty"`
	Responder *verbs.Address `json:",omitempty"`
	Withdrawn uint64         `json:",omitempty"`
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

// askForReader starts to replace the connection that this end reads through. The peer's goroutine
// keeps the socket empty, so writing does not block.
func (l *link) askForReader() error {
	reader, err := l.newReader()
	if err != nil {
		return err
	}
	l.control.asked.Store(reader)
	return writeControl(l.control.conn, controlMessage{Reader: &reader.Address})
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
	case errors.Is(err, unix.ECONNRESET):
		return io.EOF
	case err != nil:
		return err
	case m.Withdrawn != 0:
		c.mu.Lock()
		defer c.mu.Unlock()
		at, _ := slices.BinarySearch(c.withdrawn, m.Withdrawn)
		c.withdrawn = slices.Insert(c.withdrawn, at, m.Withdrawn)
		return nil
	case m.Reader != nil:
		return l.renewResponder(*m.Reader)
	case m.Responder != nil && c.asked.Load() != nil:
		err := c.asked.Load().Connect(c.path, *m.Responder)
		if err == nil {
			c.renewed.Store(c.asked.Swap(nil))
		}
		return err
	}
	return errors.New("the peer sent a control message that makes no sense")
}

func (l *link) renewResponder(reader verbs.Address) (err error) {
	c := &l.control
	if err := c.responder.Close(); err != nil {
		return err
	}
	if c.responder, err = l.newResponder(); err != nil {
		return err
	}
	if err := c.responder.Connect(c.path, reader); err != nil {
		return err
	}
	return writeControl(c.conn, controlMessage{Responder: &c.responder.Address})
}

func (c *control) close() error {
	if c.conn != nil {
		c.conn.Close()
		c.running.Wait()
	}
	err := errors.Join(c.responder.Close(), c.asked.Load().Close(), c.renewed.Load().Close())
	if c.eventFD >= 0 {
		err = errors.Join(err, unix.Close(c.eventFD))
	}
	return err
}
