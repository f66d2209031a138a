package agent

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"sync/atomic"
	"time"
)

// Conn carries messages between a launcher and an agent.
//
// One goroutine owns each direction, so Send and Receive return when the connection ends even if the stream under
// it is stuck. Send blocks while the other side does not receive.
// Such a wait never counts as silence: only time spent reading does.
type Conn struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	in, out chan any

	reading atomic.Bool
	silence atomic.Int64 // in nanoseconds, counted by watch
	patient atomic.Bool  // the other side has said that it will be silent
}

// NewConn starts a connection over a pair of streams.
func NewConn(r io.Reader, w io.Writer) *Conn {
	// The queue is longer than the number of orders that can be under way, so a launcher never waits to send one.
	c := &Conn{in: make(chan any), out: make(chan any, 32)}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	go c.read(gob.NewDecoder(watchedReader{r, c}))
	go c.write(gob.NewEncoder(w))
	return c
}

// Close ends the connection for the given reason, unless it has ended already.
func (c *Conn) Close(cause error) { c.cancel(cause) }

// Send queues a message, and takes over the memory that it refers to. It reports whether the connection lives.
func (c *Conn) Send(message any) bool {
	select {
	case c.out <- message:
		return c.ctx.Err() == nil
	case <-c.ctx.Done():
		return false
	}
}

// Receive returns the next message. A Failure is returned as the error.
func (c *Conn) Receive() (any, error) {
	select {
	case message := <-c.in:
		if failure, ok := message.(Failure); ok {
			return nil, failure
		}
		return message, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}

// Expect receives a message that must be a T.
func Expect[T any](c *Conn) (T, error) {
	message, err := c.Receive()
	want, ok := message.(T)
	if err == nil && !ok {
		err = fmt.Errorf("received %T in place of %T", message, want)
	}
	return want, err
}

// KeepAlive sends signs of life, and ends the connection when the other side has given none for the timeout.
// A timeout of 0 does neither.
func (c *Conn) KeepAlive(timeout time.Duration) {
	if timeout > 0 {
		go c.watch(timeout)
	}
}

// watch counts ticks and not the clock, so the time for which this process was suspended is nobody's silence.
func (c *Conn) watch(timeout time.Duration) {
	interval := max(min(timeout/4, time.Second), time.Millisecond)
	// After an outage of three quarters of the timeout, ssh's TCP may wait as long again before it tries.
	limit := timeout*3/2 + 2*interval
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-c.ctx.Done():
			return
		}
		if len(c.out) == 0 {
			select {
			case c.out <- ping{}:
			default:
			}
		}
		if c.reading.Load() && !c.patient.Load() && c.silence.Add(int64(interval)) > int64(limit) {
			c.Close(fmt.Errorf("no sign of life for %v", timeout))
		}
	}
}

func (c *Conn) read(decoder *gob.Decoder) {
	for {
		var message any
		if err := decoder.Decode(&message); err != nil {
			c.Close(err)
			return
		}
		if _, ok := message.(ping); ok {
			continue
		}
		select {
		case c.in <- message:
		case <-c.ctx.Done():
			return
		}
	}
}

// write leaves it to read to end the connection, since the other side's last words may still be unread.
func (c *Conn) write(encoder *gob.Encoder) {
	for {
		select {
		case message := <-c.out:
			_ = encoder.Encode(&message)
		case <-c.ctx.Done():
			return
		}
	}
}

// watchedReader tells watch when the connection is waiting for bytes.
type watchedReader struct {
	io.Reader
	conn *Conn
}

func (r watchedReader) Read(p []byte) (int, error) {
	r.conn.silence.Store(0)
	r.conn.reading.Store(true)
	defer r.conn.reading.Store(false)
	return r.Reader.Read(p)
}
