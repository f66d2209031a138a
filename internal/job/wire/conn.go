package wire

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Conn carries frames: a length of four bytes, then a message. Any goroutine may send, and never
// blocks; one goroutine receives.
type Conn struct {
	stream net.Conn // the outbox, or TLS on top of it
	out    *outbox
	in     *bufio.Reader
}

// NewConn takes over conn, as the handshake returned it.
func NewConn(conn net.Conn) *Conn {
	out := &outbox{Conn: conn}
	c := &Conn{stream: out, out: out}
	if secure, ok := conn.(*tls.Conn); ok {
		out.Conn = secure.NetConn().(interface{ Swap(net.Conn) net.Conn }).Swap(out)
		c.stream = secure
	}
	if socket, ok := out.Conn.(syscall.Conn); ok {
		out.raw, _ = socket.SyscallConn() // without it, all writes go by way of the backlog
	}
	c.in = bufio.NewReaderSize(c.stream, 512)
	return c
}

// Send sends msg. Unless the socket is full, the kernel has it when Send returns. A failure shows
// in Receive, after all that the peer had sent.
func (c *Conn) Send(msg []byte) {
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(msg)), uint32(len(msg)))
	c.stream.Write(append(frame, msg...))
}

// Receive returns the next message, which may have up to limit bytes and is never empty. The error is io.EOF
// only if the other end has closed in good order.
func (c *Conn) Receive(limit int) ([]byte, error) {
	var head [4]byte
	if _, err := io.ReadFull(c.in, head[:]); err != nil {
		return nil, c.explain(err)
	}
	n := int(binary.BigEndian.Uint32(head[:]))
	if n == 0 || n > limit {
		return nil, fmt.Errorf("%w: %d bytes, where 1 to %d are allowed", ErrMalformed, n, limit)
	}
	msg := make([]byte, n)
	_, err := io.ReadFull(c.in, msg)
	return msg, c.explain(err)
}

// explain returns the true end of a connection. The kernel reports a reset only once, and a write may have taken that.
func (c *Conn) explain(err error) error {
	if err != io.EOF && err != io.ErrUnexpectedEOF {
		return err
	}
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	if c.out.failure == nil || errors.Is(c.out.failure, unix.EPIPE) { // that follows an orderly end
		return io.EOF
	}
	return c.out.failure
}

// Socket returns the connection beneath TLS, if there is any of that.
func (c *Conn) Socket() net.Conn { return c.out.Conn }

// Backlogged reports whether something that was sent still waits for room in the socket.
func (c *Conn) Backlogged() bool {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	return c.out.flushing
}

// Unread reports whether the kernel holds something for Receive.
func (c *Conn) Unread() (unread bool) {
	if c.out.raw != nil {
		c.out.raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			unread = n > 0
		})
	}
	return unread
}

// Close closes the socket and drops the backlog.
func (c *Conn) Close() {
	c.out.mu.Lock()
	c.out.failure = net.ErrClosed
	c.out.mu.Unlock()
	c.out.Conn.Close()
	c.out.flusher.Wait()
}

// An outbox is a connection whose Write neither blocks nor fails.
//
// While flushing is set, one goroutine alone writes to the socket, and Write appends to the backlog.
// Otherwise the backlog is empty.
type outbox struct {
	net.Conn
	raw     syscall.RawConn
	flusher sync.WaitGroup

	mu       sync.Mutex
	backlog  []byte
	flushing bool
	failure  error
}

func (o *outbox) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failure != nil {
		return len(p), nil
	}
	written := 0
	if !o.flushing && o.raw != nil {
		o.raw.Write(func(fd uintptr) bool {
			var err error
			if written, err = send(fd, p); err != nil {
				o.failure, written = err, len(p)
			}
			return true
		})
	}
	o.backlog = append(o.backlog, p[written:]...)
	if len(o.backlog) > 0 && !o.flushing {
		o.flushing = true
		o.flusher.Go(o.flush)
	}
	return len(p), nil
}

func (o *outbox) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.backlog) > 0 && o.failure == nil {
		batch := o.backlog
		o.backlog = nil
		o.mu.Unlock()
		_, err := Write(o.Conn, batch)
		o.mu.Lock()
		o.failure = cmp.Or(o.failure, err)
	}
	o.backlog, o.flushing = nil, false
}
