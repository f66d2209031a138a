package remotegpu

import (
	"cmp"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// The handles up to this one, which CUDA has for its kinds of default stream, all name a stream that the client has
// for itself on each GPU. It waits for no other.
const lastDefaultStream = 2

// A stream counts its calls, to know without asking whether it is idle. The client's lock guards it.
type stream struct {
	id     protocol.ID
	device *Device
	closed bool
	aside  *stream // for uploads while this one is held

	queued uint64 // calls so far
	passed uint64 // those known to be done
	fenced uint64 // those before fence
	fence  *call
	stall  uint64 // those up to the last that may wait for the program, or for another client
	pacer
}

func badHandle(kind string, handle uint64) error {
	return protocol.Errorf(protocol.InvalidHandle, "%#x is no %s, or has been destroyed", handle, kind)
}

func (d *Device) newStream(urgent bool) *stream {
	s := &stream{id: d.c.newID(), device: d}
	d.c.conn.Add(0, &protocol.NewStream{ID: s.id, Device: d.physical, Urgent: urgent}, nil)
	return s
}

func (d *Device) stream(handle driver.Stream) (*stream, error) {
	if handle <= lastDefaultStream {
		if d.own == nil {
			d.own = d.newStream(false)
			d.c.streams[d.own.id] = d.own
		}
		return d.own, nil
	}
	if s := d.c.streams[protocol.ID(handle)]; s != nil && !s.closed {
		return s, nil
	}
	return nil, badHandle("stream", uint64(handle))
}

// with runs fn on a stream, under the lock.
func (d *Device) with(handle driver.Stream, fn func(*stream) error) error {
	return d.c.locked(func() error {
		s, err := d.stream(handle)
		if err != nil {
			return err
		}
		return fn(s)
	})
}

// queue is with for a function that adds to the batch.
func (d *Device) queue(handle driver.Stream, fn func(*stream) error) error {
	defer d.c.conn.Pace()
	return d.with(handle, fn)
}

func (s *stream) count(m protocol.Message) {
	s.queued++
	s.filled += protocol.Weight(m)
}

func (s *stream) mayStall() bool { return s.passed < s.stall }

func (s *stream) add(m protocol.Message) {
	s.count(m)
	s.device.c.conn.Add(0, m, nil)
}

// post is add for a call whose answer shows that the stream has come so far. then may be nil.
func (s *stream) post(m protocol.Message, then func(error)) *call {
	c := s.device.c
	s.count(m)
	k, upTo := c.post(m), s.queued
	k.then = func(err error) {
		if then != nil {
			then(err)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		s.passed = max(s.passed, upTo)
	}
	return k
}

// notify has the receiver run then, which must not wait, once the stream's work so far is done.
func (s *stream) notify(then func(error)) {
	s.fence = s.post(&protocol.Fence{Stream: s.id}, then)
	s.fenced = s.queued
}

// end returns the call that ends with the stream's work so far, or nil if that is done.
func (s *stream) end() *call {
	if s.passed == s.queued {
		return nil
	} else if s.fenced != s.queued {
		s.notify(nil)
	}
	return s.fence
}

// hold runs fn in a goroutine once the stream's work so far is done. Later work waits for it.
func (s *stream) hold(fn func(error)) {
	c := s.device.c
	s.post(&protocol.Fence{Stream: s.id, Hold: true}, func(err error) {
		go func() {
			fn(err)
			c.mirrors.Publish()
			c.conn.Send(0, &protocol.Release{Stream: s.id}, nil)
		}()
	})
	s.queued++
}

// afterAll adds m to the batch, and runs then under the lock, once the work so far of all streams is done.
func (c *Client) afterAll(m protocol.Message, then func()) {
	left := 1
	passed := func() {
		if left--; left == 0 {
			c.conn.Add(0, m, nil)
			c.conn.Nudge()
			then()
		}
	}
	for _, s := range c.streams {
		if s.passed < s.queued && !s.closed {
			left++
			s.notify(func(error) { c.mu.Lock(); defer c.mu.Unlock(); passed() })
		} else if s.closed { // it takes no more calls, but has a last fence
			left++
			go func(k *call) { <-k.done; c.mu.Lock(); defer c.mu.Unlock(); passed() }(s.fence)
		}
	}
	passed()
}

// NewStream makes a stream. An urgent one has the GPU's highest priority.
func (d *Device) NewStream(urgent bool) (handle driver.Stream, err error) {
	err = d.c.batched(func() error {
		if len(d.c.streams) >= protocol.MaxStreams {
			return protocol.ErrStreams
		}
		s := d.newStream(urgent)
		d.c.streams[s.id], handle = s, driver.Stream(s.id)
		return nil
	})
	return handle, err
}

// CloseStream destroys a stream once its work is done. It does not wait for that.
func (d *Device) CloseStream(handle driver.Stream) error {
	if handle <= lastDefaultStream {
		return protocol.Errorf(protocol.InvalidHandle, "the default stream cannot be destroyed")
	}
	c := d.c
	return d.queue(handle, func(s *stream) error {
		destroy := func() {
			delete(c.streams, s.id)
			if c.conn.Add(0, &protocol.Destroy{ID: s.id}, nil); s.aside != nil {
				c.conn.Add(0, &protocol.Destroy{ID: s.aside.id}, nil)
			}
		}
		if s.closed = true; s.passed == s.queued {
			destroy()
		} else {
			s.notify(func(error) { c.mu.Lock(); defer c.mu.Unlock(); destroy() })
		}
		return nil
	})
}

// Capturing is always false: a runtime that captures graphs keeps their calls to itself.
func (d *Device) Capturing(handle driver.Stream) (bool, error) {
	return false, d.with(handle, func(*stream) error { return nil })
}

// await waits for calls, of which any may be nil, and reports as a call that has waited for the GPU does.
func (c *Client) await(calls ...*call) (err error) {
	for _, k := range calls {
		if k != nil {
			err = cmp.Or(err, c.wait(k))
		}
	}
	return cmp.Or(c.report(), err)
}

// poll is await for a caller who does not want to wait.
func (c *Client) poll(k *call) (done bool, err error) {
	if k != nil && !k.finished() {
		c.conn.Expect(pollTime)
		c.conn.Flush()
		return false, c.Err()
	}
	return true, c.await(k)
}

func (d *Device) endOf(handle driver.Stream) (k *call, err error) {
	err = d.with(handle, func(s *stream) error { k = s.end(); return nil })
	return k, err
}

// Sync waits for a stream's work.
func (d *Device) Sync(handle driver.Stream) error {
	k, err := d.endOf(handle)
	if err != nil {
		return err
	}
	return d.c.await(k)
}

// Query reports whether a stream's work is known to be done. It waits for no answer, so work that has just ended
// shows a round trip later.
func (d *Device) Query(handle driver.Stream) (done bool, err error) {
	k, err := d.endOf(handle)
	if err != nil {
		return false, err
	}
	return d.c.poll(k)
}

// SyncAll waits for this client's work on the GPU, and for no other's.
func (d *Device) SyncAll() error {
	var ends []*call
	err := d.c.locked(func() error {
		for _, s := range d.c.streams {
			if s.device == d {
				ends = append(ends, s.end())
			}
		}
		return nil
	})
	return cmp.Or(err, d.c.await(ends...))
}

// Call runs fn in a goroutine, after the stream's earlier work and before its later. It gets the error of that work.
func (d *Device) Call(handle driver.Stream, fn func(error)) error {
	return d.queue(handle, func(s *stream) error { s.hold(fn); s.stall = s.queued; return nil })
}
