package protocol

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job/wire"
)

// A frame is two lengths of four bytes, a message, and a payload.
const (
	headerBytes = 8
	maxMessage  = 2 << 20
	readAhead   = 32 << 10

	// MaxPayload is the most data of one frame. Longer copies go in pieces, so the GPU moves one while the network
	// moves the next. From an H100, pieces of 2 MiB, 512 KiB and 256 KiB reached 79, 88 and 93% of loopback's rate.
	MaxPayload = 256 << 10
)

// A Frame is a message that has arrived. Its payload must be read before the next.
type Frame struct {
	Message Message
	Tag     uint64
	Payload int // bytes
}

// A Conn carries frames in batches. Any goroutine may send; one receives. A failure to send shows in Receive.
type Conn struct {
	socket *Socket
	stream net.Conn // the socket, or TLS on top of it
	in     *bufio.Reader
	frame  []byte

	mu      sync.Mutex
	batch   []byte
	flushed time.Time
	writing sync.Mutex // taken before mu
	spare   []byte
	nudged  chan struct{}
	closed  chan struct{}
	end     func()

	paced   atomic.Uint64 // calls of Pace since a frame was last expected
	bursts  atomic.Bool   // there was a burst before that, so the next has probably begun
	watched atomic.Bool   // the goroutine is polling for them, and will send the batch

	Received, Sent atomic.Uint64 // bytes
}

// NewConn takes over a stream that lies on socket.
func NewConn(socket *Socket, stream net.Conn) *Conn {
	c := &Conn{socket: socket, stream: stream, in: bufio.NewReaderSize(stream, readAhead)}
	c.nudged, c.closed = make(chan struct{}, 1), make(chan struct{})
	c.end = sync.OnceFunc(func() { close(c.closed); socket.shutDown() })
	go func() {
		for {
			select {
			case <-c.nudged:
				c.followBurst()
				c.Flush()
			case <-c.closed:
				return
			}
		}
	}()
	return c
}

// Close closes the socket, and drops what has not been sent.
func (c *Conn) Close() {
	c.end()
	c.socket.Close()
}

// Closed returns a channel that Close closes, and so does a failure to send.
func (c *Conn) Closed() <-chan struct{} { return c.closed }

// Arrived returns a count that grows with all that comes, also while nobody receives. It may not be known.
func (c *Conn) Arrived() (bytes int64, known bool) { return c.socket.arrived() }

// Expect says that a frame is likely to come within d; see [Socket].
func (c *Conn) Expect(d time.Duration) {
	if calls := c.paced.Swap(0); calls > 0 {
		c.bursts.Store(calls >= burst)
	}
	c.socket.expect(d)
}

func appendFrame(b []byte, tag uint64, m Message, payload int) []byte {
	start := len(b)
	b = Append(append(b, make([]byte, headerBytes)...), tag, m)
	binary.BigEndian.PutUint32(b[start:], uint32(len(b)-start-headerBytes))
	binary.BigEndian.PutUint32(b[start+4:], uint32(payload))
	return b
}

// Add adds a frame to the batch. It never waits, and sends nothing.
func (c *Conn) Add(tag uint64, m Message, payload []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.batch = append(appendFrame(c.batch, tag, m, len(payload)), payload...)
}

// Nudge has a goroutine send the batch, together with all that is added until it gets to that. It never waits.
func (c *Conn) Nudge() {
	select {
	case c.nudged <- struct{}{}:
	default:
	}
}

// Pace is Nudge, or Flush if the batch is large or nothing has left for a while. So a sender that outruns the network
// waits for it, and an idle GPU does not wait for a thread to wake.
func (c *Conn) Pace() {
	c.mu.Lock()
	large, flushed := len(c.batch) > 64<<10, c.flushed
	c.mu.Unlock()
	switch c.paced.Add(1); {
	case large:
		c.Flush()
	case c.watched.Load():
	case !c.inBurst() && time.Since(flushed) > while:
		c.Flush()
	default:
		c.Nudge()
	}
}

// Hurry is Expect and Flush for a call that may not be waited for. During a burst it most likely is not.
func (c *Conn) Hurry(d time.Duration) {
	if !c.inBurst() {
		c.socket.expect(d)
		c.paced.Add(1)
		c.Flush()
	} else {
		c.Pace()
	}
}

// burst is how many calls with no wait among them show a program that runs ahead of the GPU. Its thread is then
// what limits it, and should neither write nor wake another.
const burst = 64

const while = 40 * time.Microsecond // several times what a write takes

func (c *Conn) inBurst() bool {
	calls := c.paced.Load()
	return polling && (calls >= burst || calls > 0 && c.bursts.Load())
}

// followBurst sends calls as they come, until there is a pause or a wait. It looks only once in a while, since each look
// takes cache lines from the program's thread.
func (c *Conn) followBurst() {
	const pause = time.Millisecond
	defer c.watched.Store(false)
	for sent, quiet := uint64(0), time.Duration(0); quiet < pause && c.inBurst(); quiet += while {
		if calls := c.paced.Load(); calls != sent {
			c.watched.Store(true)
			c.Flush()
			sent, quiet = calls, 0
		}
		Poll(while, func() bool { return false })
	}
}

// Flush sends the batch.
func (c *Conn) Flush() { c.Send(0, nil, nil) }

// Send sends the batch and then a frame, whose payload it does not copy.
func (c *Conn) Send(tag uint64, m Message, payload []byte) {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.mu.Lock()
	batch := c.batch
	c.batch, c.flushed = c.spare[:0], time.Now()
	c.mu.Unlock()
	if m != nil {
		batch = appendFrame(batch, tag, m, len(payload))
	}
	if c.spare = batch; len(batch) == 0 {
		return
	}
	c.Sent.Add(uint64(len(batch) + len(payload)))
	var err error
	if c.stream == net.Conn(c.socket) {
		err = c.socket.writeBoth(batch, payload)
	} else if _, err = c.stream.Write(batch); err == nil && len(payload) > 0 {
		_, err = c.stream.Write(payload)
	}
	if err != nil {
		c.end() // the other end may have said why
	}
}

// Receive returns the next frame.
func (c *Conn) Receive() (Frame, error) {
	f, n, err := readFrame(c.in, &c.frame)
	c.Received.Add(uint64(n + f.Payload))
	return f, err
}

// ReadPayload fills b with the next bytes of the latest frame's payload.
func (c *Conn) ReadPayload(b []byte) error {
	_, err := io.ReadFull(c.in, b)
	return err
}

// SkipPayload drops n bytes of it.
func (c *Conn) SkipPayload(n int) error {
	_, err := c.in.Discard(n)
	return err
}

func readFrame(r io.Reader, room *[]byte) (f Frame, n int, err error) {
	*room = slices.Grow((*room)[:0], headerBytes)[:headerBytes]
	if _, err := io.ReadFull(r, *room); err != nil {
		return f, 0, err
	}
	length, payload := int(binary.BigEndian.Uint32(*room)), int(binary.BigEndian.Uint32((*room)[4:]))
	if length > maxMessage || payload > MaxPayload {
		return f, 0, fmt.Errorf("%w: a frame of %d and %d bytes, where %d and %d are allowed", wire.ErrMalformed, length, payload, maxMessage, MaxPayload)
	}
	*room = slices.Grow((*room)[:0], length)[:length]
	if _, err := io.ReadFull(r, *room); err != nil {
		return f, 0, err
	}
	if f.Tag, f.Message, err = Parse(*room); err != nil {
		return f, 0, err
	}
	switch f.Payload = payload; f.Message.(type) {
	case *Data, *Image, *Upload:
	default:
		if payload > 0 {
			return Frame{}, 0, fmt.Errorf("%w: %T with a payload", wire.ErrMalformed, f.Message)
		}
	}
	return f, headerBytes + length, nil
}

// Write writes one frame to a bare stream.
func Write(w io.Writer, m Message) error {
	_, err := w.Write(appendFrame(nil, 0, m, 0))
	return err
}

// Read reads one frame, which must hold an M, from a bare stream. It reads nothing ahead.
func Read[M Message](r io.Reader) (M, error) {
	f, _, err := readFrame(r, new([]byte))
	m, ok := f.Message.(M)
	if err == nil && !ok {
		err = fmt.Errorf("%w: %T in place of %T", wire.ErrMalformed, f.Message, m)
	}
	return m, err
}
