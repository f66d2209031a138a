package shm

import (
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/shared"
	"github.com/tutti/tutti/internal/transport"
)

// A link's memory begins with a front, which is followed by the two rings of bodies and the two bounce buffers.
type front struct {
	sides [2]struct { // what each end writes, the dialer first
		ring
		exportTable
	}
}

// frontSize is the bytes before the first ring of bodies: a whole number of pages of any size.
const frontSize = (int(unsafe.Sizeof(front{})) + minRing - 1) / minRing * minRing

func linkSize(ringSize int) int { return frontSize + 2*ringSize + 2*bounceSize(ringSize) }

// maxHugePeers is how many peers a rank may have for each link to get a huge page, part of which it
// uses. That spares it a fault for each page of the rings, and TLB misses after each task switch.
const maxHugePeers = 8

type link struct {
	writer writer
	reader
	direct
	bounce  bounceBuffers
	mem     []byte
	eof     bool
	written uint32 // cells, as of the last one that was read
}

// Open makes a link over a Unix socket.
func (t Transport) Open(conn net.Conn, dialer bool) (transport.Link, error) {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, fmt.Errorf("shared memory needs a Unix socket, not a %T", conn)
	}
	var mem []byte
	var err error
	size := t.ringSize()
	if dialer {
		mem, err = offerRings(unixConn, size, t.Peers <= maxHugePeers)
	} else {
		mem, size, err = takeRings(unixConn)
	}
	if err != nil {
		return nil, err
	}
	l := newLink(mem, size, dialer)
	if err := l.meet(unixConn); err != nil {
		return nil, errors.Join(err, shared.Unmap(mem))
	}
	return l, nil
}

func offerRings(conn *net.UnixConn, ringSize int, huge bool) ([]byte, error) {
	size := linkSize(ringSize)
	if huge {
		size = max(size, shared.HugePage)
	}
	file, err := shared.Create(size, huge)
	if err != nil {
		return nil, err
	}
	defer unix.Close(file.FD)
	if _, _, err := conn.WriteMsgUnix([]byte{byte(ringSize / minRing)}, unix.UnixRights(file.FD), nil); err != nil {
		return nil, errors.Join(err, shared.Unmap(file.Mem))
	}
	return file.Mem, nil
}

func takeRings(conn *net.UnixConn) (mem []byte, ringSize int, err error) {
	units, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(units, control)
	if err != nil {
		return nil, 0, err
	}
	if mem, err = mapRights(control[:n]); err != nil {
		return nil, 0, err
	}
	ringSize = int(units[0]) * minRing
	if bits.OnesCount8(units[0]) != 1 || len(mem) < linkSize(ringSize) {
		return nil, 0, errors.Join(transport.ErrCorrupt, shared.Unmap(mem))
	}
	return mem, ringSize, nil
}

func newLink(mem []byte, size int, dialer bool) *link {
	front, bodies := &buffer.As[front](mem)[0], mem[frontSize:]
	sides := &front.sides
	halves := [2][]byte{bodies[:size], bodies[size:][:size]}
	mine, theirs := 0, 1
	if !dialer {
		mine, theirs = 1, 0
	}
	l := &link{
		writer: writer{ring: &sides[mine].ring, bodies: halves[mine]},
		reader: reader{ring: &sides[theirs].ring, bodies: halves[theirs]},
		mem:    mem,
	}
	spare, n := bodies[2*size:], bounceSize(size)
	l.bounce = bounceBuffers{mem: [2][]byte{spare[:n], spare[n:][:n]}, held: [2]uint32{uint32(mine)}, count: 1}
	l.writer.bounce, l.reader.bounce = &l.bounce, &l.bounce
	l.mine, l.theirs = &sides[mine].exportTable, &sides[theirs].exportTable
	return l
}

// meet waits until both ends have mapped the rings, and takes the socket over.
func (l *link) meet(conn *net.UnixConn) error {
	l.mapped, l.exported = map[uint64][]byte{}, map[uint64]export{}
	hello := []byte{0}
	if _, err := wire.Write(conn, hello); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, hello); err != nil {
		return err
	}
	fd, err := transport.Detach(conn)
	if err != nil {
		return err
	}
	l.socket.fd = fd
	return nil
}

func (l *link) Send(head, body []byte) (int, error) {
	if l.eof {
		return 0, io.EOF
	}
	unanswered := l.written != l.writer.at.cells
	n := l.writer.write(head, body)
	if n == 0 {
		return 0, nil
	}
	if l.wake(&l.writer.readerAsleep); unanswered {
		l.writer.claimAhead(len(body))
	}
	return n, nil
}

func (l *link) Peek(least, _ int) ([]byte, error) {
	p, sane := l.reader.peek()
	switch {
	case len(p) >= least:
		return p, nil
	case len(p) > 0 || !sane:
		return nil, transport.ErrCorrupt
	case l.eof:
		return nil, io.EOF
	}
	l.tidy()
	return nil, nil
}

// Release also claims the cell for an answer, from the peer that is watching it. That takes as long as the caller
// needs to get there; any earlier, and the peer would have it back by then. Where no answers go, it fetches the peer's
// next cell instead.
func (l *link) Release(n int) {
	if !l.reader.release(n) {
		return
	}
	if l.stamp&bounced != 0 {
		l.bounce.arrive(bounceOf(l.stamp))
		l.stamp, l.size, l.taken = 0, 0, 0
	}
	if l.written != l.writer.at.cells {
		l.written = l.writer.at.cells
		l.writer.claim(l.written)
	} else {
		fetch(&l.reader.cell(l.reader.at.cells).inline[0])
	}
	if l.reader.tell() {
		l.wake(&l.reader.writerAsleep)
	}
}

func (l *link) wake(asleep *line) {
	if asleep.Load() != 0 {
		l.rouse(asleep)
	}
}

// rouse stays out of line, so that wake does not.
//
//go:noinline
func (l *link) rouse(asleep *line) {
	if asleep.Swap(0) != 0 {
		l.socket.send(note{kind: noteWake}, nil) // a full socket wakes the peer as well
	}
}

func (l *link) Arm(room bool) transport.Wakeup {
	l.reader.readerAsleep.Store(1)
	if room {
		l.writer.writerAsleep.Store(1)
	}
	return transport.Wakeup{FD: l.socket.fd}
}

func (l *link) Ready(room bool) bool {
	return l.eof || l.reader.ready() || room && l.writer.free(1) > 0
}

func (l *link) Disarm(fired bool) {
	l.reader.readerAsleep.Store(0)
	l.writer.writerAsleep.Store(0)
	if fired && !l.readNotes() {
		l.eof = true
	}
}

func (l *link) Close() error {
	return errors.Join(l.direct.close(), shared.Unmap(l.mem))
}
