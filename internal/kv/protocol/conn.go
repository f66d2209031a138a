package protocol

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// A Handler is told, with the engine's lock, what a Conn brings.
type Handler interface {
	// Place returns where the bodies of a message go, which have the sizes in its head.
	Place(h *Head) (data, ids []byte, err error)

	// Handle takes a message that has arrived whole.
	Handle(m *Message) error

	// Full reports whether the next message is to wait in the link. Unless another Conn's poll ends that, Expect must follow.
	Full() bool

	// Turn ends each poll, and reports whether the handler is waiting for messages.
	Turn() (busy bool)

	// Closed is the last call, and comes also after Close.
	Closed(cause error)
}

// A Conn carries messages over a link, as a source of an engine, whose lock guards it. It has no timer, and sends
// nothing while nobody waits.
//
// Beside the link it has a control connection, whose goroutine answers probes however busy the engine is, and hears why
// the other end has gone.
type Conn struct {
	Transport string
	From      net.Addr // the other end

	engine  *progress.Engine
	source  progress.Source
	link    transport.Link
	reader  transport.Reader
	control net.Conn
	handler Handler
	err     error // from then on, no buffer is touched
	broken  error // of the link; the control connection may know better

	in      Message
	missing [2][]byte // of its bodies
	headed  bool

	head  Head // of the frame that is being offered
	queue []frame
	first int // in the queue

	timeout time.Duration
	silence time.Duration // while it was being probed
}

// A frame is a message that the link has yet to take all of.
type frame struct {
	Message
	sent   int
	pooled bool
}

// turnBytes is about how much a Conn moves in one direction before anything else has its turn.
const turnBytes = 256 << 10

// The bytes of a control connection.
const (
	controlProbe  = 'p'
	controlAnswer = 'a'
	controlBroken = 'b' // the link is, and nobody has chosen to close it
	controlClose  = 'c' // and then the cause, to the end
)

// ErrExited is the cause of a Conn whose other end is known to have exited.
var ErrExited = errors.New("exited")

// ErrBroken is in that of one that was reset or has timed out, as can happen while both ends live.
var ErrBroken = errors.New("exited, or lost its connection")

// A CloseError is the cause that the other end has given to Close.
type CloseError string

func (f CloseError) Error() string { return string(f) }

// Start has messages go to h. Close or h's Closed must follow, and running counts until after that.
func (c *Conn) Start(e *progress.Engine, h Handler, running *sync.WaitGroup) {
	c.engine, c.handler = e, h
	c.reader, _ = c.link.(transport.Reader)
	c.source.Init(e, c)
	c.source.Watch()
	c.source.Activate()
	running.Go(func() {
		cause := c.listen()
		e.Lock()
		if cause == nil {
			cause = cmp.Or(c.broken, ErrBroken)
		}
		c.Close(cause)
		c.source.Unwatch()
		c.queue, c.missing, c.in = nil, [2][]byte{}, Message{}
		text := append([]byte{controlClose}, c.err.Error()...)
		if c.err == c.broken {
			text = []byte{controlBroken}
		}
		e.Unlock()

		_ = c.control.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = c.control.Write(text[:min(len(text), 4<<10)]) // it may be gone
		c.control.Close()

		e.Lock()
		defer e.Unlock()
		_ = c.link.Close() // nothing could be done about it
		h.Closed(c.err)
	})
}

// listen serves the control connection, and returns the other end's CloseError or ErrExited, if it has either.
func (c *Conn) listen() error {
	for b := []byte{0}; ; {
		if _, err := c.control.Read(b); err == io.EOF {
			return ErrExited
		} else if err != nil {
			return nil
		}
		switch b[0] {
		case controlProbe:
			_, _ = c.control.Write([]byte{controlAnswer}) // the next read fails too
		case controlAnswer:
			c.engine.Lock()
			c.silence = 0
			c.engine.Unlock()
		case controlBroken:
			return nil
		default:
			text, _ := io.ReadAll(io.LimitReader(c.control, 4<<10))
			return CloseError(text)
		}
	}
}

// Close tells the other end the cause. After it, no body is touched any more.
func (c *Conn) Close(cause error) {
	if c.err == nil {
		c.err = cause
		_ = c.control.SetReadDeadline(time.Unix(1, 0))
	}
}

// Probe is for each tick at which something waits for the other end. It returns an error, for Close, once that has
// given no sign of life for the timeout. It counts ticks, so a job may be suspended as a whole.
func (c *Conn) Probe() error {
	if c.err != nil || c.timeout == 0 {
		return nil
	}
	if c.silence += progress.Tick; c.silence > max(c.timeout, 3*progress.Tick) {
		return fmt.Errorf("has given no sign of life for %v", c.timeout)
	}
	if every := max(c.timeout/4/progress.Tick, 1); c.silence/progress.Tick%every == 0 {
		go c.control.Write([]byte{controlProbe})
	}
	return nil
}

// Fail is part of progress.Link.
func (c *Conn) Fail(err error) {
	if !c.Open() {
		return
	}
	if c.broken = ErrBroken; err != io.EOF {
		c.broken = fmt.Errorf("%w: %w", ErrBroken, err)
	}
	_ = c.control.SetReadDeadline(time.Now().Add(time.Second))
}

// Open reports whether messages can still move.
func (c *Conn) Open() bool { return c.err == nil && c.broken == nil }

// Idle reports whether the link has taken all that was sent.
func (c *Conn) Idle() bool { return len(c.queue) == 0 }

// Queues reports whether a change up to the given one is waiting for room in the link.
func (c *Conn) Queues(change uint64) bool {
	return c.Open() && !c.Idle() && c.queue[c.first].Changes <= change
}

// Expect has the link polled until the handler is no longer busy.
func (c *Conn) Expect() { c.source.Activate() }

// Ownership says what becomes of the bodies of a message that the link cannot take at once.
type Ownership uint8

// The kinds of ownership.
const (
	Lent   Ownership = iota // they stay as they are until the other end has read them
	Copied                  // they are the caller's again when Send returns
	Given                   // they are from Buffer, and are recycled
)

// Send sends a message, or queues it. If the Conn has ended, it is dropped.
func (c *Conn) Send(m *Message, o Ownership) {
	f := frame{Message: *m, pooled: o == Given}
	f.Sizes = [2]uint32{uint32(len(m.Data)), uint32(len(m.IDs))}
	if !c.Open() || c.Idle() && c.offer(&f) {
		f.recycle()
		return
	}
	if o == Copied {
		f.Data, f.IDs, f.pooled = Clone(f.Data), Clone(f.IDs), true
	}
	c.queue = append(c.queue, f)
	c.source.Activate()
}

func (f *frame) recycle() {
	if f.pooled {
		Recycle(f.Data)
		Recycle(f.IDs)
	}
}

// offer reports whether the link has taken the rest of f.
func (c *Conn) offer(f *frame) bool {
	c.head = f.Head
	end := headSize + len(f.Data)
	if f.sent < end {
		f.sent += c.write(c.head.bytes()[min(f.sent, headSize):], f.Data[max(f.sent-headSize, 0):])
	}
	if f.sent >= end && len(f.IDs) > 0 {
		f.sent += c.write(nil, f.IDs[f.sent-end:])
	}
	return f.sent == end+len(f.IDs)
}

func (c *Conn) write(head, body []byte) int {
	n, err := c.link.Send(head, body)
	if err != nil {
		c.Fail(err)
	}
	return n
}

func (c *Conn) flush() (moved bool) {
	for budget := turnBytes; budget > 0 && !c.Idle() && c.Open(); {
		f := &c.queue[c.first]
		before := f.sent
		done := c.offer(f)
		if moved, budget = moved || f.sent > before, budget-(f.sent-before); !done {
			break
		}
		f.recycle()
		if c.first++; 2*c.first >= len(c.queue) {
			c.queue, c.first = slices.Delete(c.queue, 0, c.first), 0
		}
	}
	return moved
}

// Poll is part of progress.Link.
func (c *Conn) Poll(bool) (moved, busy bool) {
	moved = c.flush()
	for budget := turnBytes; budget > 0 && c.Open() && !c.held(); moved = true {
		n := c.receive()
		if n == 0 {
			break
		}
		budget, c.silence = budget-n, 0
	}
	return moved, c.Open() && (c.handler.Turn() || !c.Idle())
}

func (c *Conn) held() bool { return !c.headed && c.handler.Full() }

// receive takes a head or some of a body, and returns how many bytes that was.
func (c *Conn) receive() (n int) {
	var err error
	if !c.headed {
		b := c.peek(headSize, headSize)
		if len(b) == 0 {
			return 0
		}
		n, c.headed = copy(c.in.bytes(), b), true
		if c.link.Release(n); max(c.in.Sizes[0], c.in.Sizes[1]) > MaxBody {
			err = fmt.Errorf("sent a message of %d bytes", c.in.Sizes)
		} else {
			c.in.Data, c.in.IDs, err = c.handler.Place(&c.in.Head)
		}
		c.missing = [2][]byte{c.in.Data, c.in.IDs}
	} else {
		body := &c.missing[0]
		if len(*body) == 0 {
			body = &c.missing[1]
		}
		n = c.read(*body)
		*body = (*body)[n:]
	}
	if err == nil && len(c.missing[0])+len(c.missing[1]) == 0 {
		err = c.handler.Handle(&c.in)
		c.headed, c.in.Data, c.in.IDs, c.missing = false, nil, nil, [2][]byte{}
	}
	if err != nil {
		c.Close(err)
	}
	return n
}

func (c *Conn) peek(least, want int) []byte {
	b, err := c.link.Peek(least, want)
	if err != nil {
		c.Fail(err)
	}
	return b
}

func (c *Conn) read(dst []byte) int {
	if c.reader != nil && len(dst) >= 4<<10 { // worth a system call, to save a copy
		n, err := c.reader.Read(dst)
		if err != nil {
			c.Fail(err)
		}
		return n
	}
	b := c.peek(1, len(dst))
	if b = b[:min(len(b), len(dst))]; len(b) > 0 {
		reduce.Copy(dst, b, false)
		c.link.Release(len(b))
	}
	return len(b)
}

// Arm is part of progress.Link, as are the next two.
func (c *Conn) Arm() transport.Wakeup {
	if !c.Open() || c.held() {
		return transport.Wakeup{FD: -1}
	}
	return c.link.Arm(!c.Idle())
}

func (c *Conn) Ready() bool       { return c.Open() && !c.held() && c.link.Ready(!c.Idle()) }
func (c *Conn) Disarm(fired bool) { c.link.Disarm(fired) }
