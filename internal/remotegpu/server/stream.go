package server

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/remotegpu/libhost"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A stream is a queue of calls in front of a stream of the GPU.
//
// Whatever depends on another client, or on the network, waits in that queue. The GPU is given only work that can
// run to its end, ordered by events that have been recorded. So no wait of the driver's can deadlock, however the job's
// streams share the GPU's hardware queues.
//
// Invariants:
//   - While busy is set, one goroutine drains the queue, or the latest call holds it. A stream has no goroutine for
//     this: the one that submits to an idle stream drains it, and so does the one that ends its last hold.
//   - No lock is held when a hold is ended.
//   - If last is set, it stands for all work so far. It may lie on another stream, which the GPU's has yet to follow.
type stream struct {
	client *client
	device *device
	handle driver.Stream
	last   *point
	batch  kernels.Batch
	notes  chan note
	holds  atomic.Int32
	fenced atomic.Bool // one of the holds waits for a Release

	libraries libhost.Handles

	mu    sync.Mutex
	queue []queued
	busy  bool
	using []driver.Ptr // those of the running call
}

type queued struct {
	run   func()
	bytes int
	uses  []driver.Ptr
}

// A note is what is to be done once the GPU has come to a point.
type note struct {
	at   *point
	err  error
	then func(error)
}

func (c *client) newStream(m *protocol.NewStream) error {
	return c.add(m.ID, func() (object, error) {
		d, err := c.worker.device(m.Device)
		if err != nil {
			return nil, err
		}
		// A client has a second stream for some of its own.
		if most := 2 * (protocol.MaxStreams + protocol.MaxDevices); len(keys(&c.mu, c.streams)) >= most {
			return nil, protocol.ErrStreams
		}
		s := &stream{client: c, device: d, notes: make(chan note, 1024)}
		if s.handle, err = d.NewStream(m.Urgent); err != nil {
			return nil, d.failed(err)
		}
		s.libraries = libhost.Handles{Device: &d.libraries, Stream: uintptr(s.handle)}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.streams[s] = true
		c.running.Go(s.watch)
		return s, nil
	})
}

func (s *stream) destroy() { s.submit(0, func() { s.catchUp(); close(s.notes) }) }

// idle reports whether a call would run at once. If so, that stays true until the client's next call.
func (s *stream) idle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.busy
}

// submit queues a call that keeps so many bytes, and uses the memory at some addresses.
func (s *stream) submit(bytes int, run func(), uses ...driver.Ptr) {
	bytes += protocol.CallBytes
	s.client.backlog.Add(int64(bytes))
	s.mu.Lock()
	s.queue = append(s.queue, queued{run, bytes, uses})
	wasBusy := s.busy
	s.busy = true
	s.mu.Unlock()
	if !wasBusy {
		s.drain()
	}
}

// submitWork is submit for a call that only gives the GPU work, which is dropped once the client has gone.
func (s *stream) submitWork(bytes int, work func() error, uses ...driver.Ptr) {
	s.submit(bytes, func() {
		if !s.client.gone.Load() {
			s.catchUp()
			s.check(work())
		}
	}, uses...)
}

// uses reports whether a call that the GPU has yet to be given names a matching address.
func (s *stream) uses(match func(driver.Ptr) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.using, match) || slices.ContainsFunc(s.queue, func(q queued) bool { return slices.ContainsFunc(q.uses, match) })
}

// check tells the client of an error, and reports whether there was none.
func (s *stream) check(err error) bool {
	if err != nil {
		s.client.conn.Add(0, s.client.answerFor(s.device.failed(err)), nil)
		s.client.conn.Pace()
	}
	return err == nil
}

func (s *stream) drain() {
	for {
		s.mu.Lock()
		if s.busy = len(s.queue) > 0; !s.busy {
			s.using = nil
			s.mu.Unlock()
			return
		}
		next := s.queue[0]
		s.queue[0], s.queue, s.using = queued{}, s.queue[1:], next.uses
		s.mu.Unlock()

		s.hold()
		next.run()
		if s.client.backlog.Add(-int64(next.bytes)); s.holds.Add(-1) > 0 {
			return
		}
	}
}

// hold keeps the calls after the one that is running from starting, until resume.
func (s *stream) hold() { s.holds.Add(1) }

func (s *stream) resume() {
	if s.holds.Add(-1) == 0 {
		s.drain()
	}
}

// after has the stream's watcher call then, once the GPU has done the work so far. It is for a running call.
func (s *stream) after(then func(error)) {
	at, err := s.end()
	s.notes <- note{at, err, then}
}

// watch follows the GPU through the stream's notes, and frees the stream after the last.
func (s *stream) watch() {
	for n := range s.notes {
		if n.err == nil {
			n.err = n.at.await()
		}
		n.then(s.device.failed(n.err))
		n.at.drop()
		protocol.Poll(linger, func() bool { return len(s.notes) > 0 })
	}
	_ = s.device.Sync(s.handle) // these fail only after a fault, which other calls report
	s.libraries.Release()
	_ = s.device.CloseStream(s.handle)
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	delete(s.client.streams, s)
}

// answer answers a call from the watcher. Answers that come thick and fast leave together.
func (s *stream) answer(tag uint64, err error) {
	conn := s.client.conn
	conn.Expect(linger)
	s.client.worker.output.sendTo(conn)
	s.client.mirrors.Publish()
	if conn.Add(tag, s.client.answerFor(err), nil); len(s.notes) == 0 {
		conn.Flush()
	} else {
		conn.Pace()
	}
}

func (c *client) fence(m *protocol.Fence, tag uint64) error {
	s, err := lookUp[*stream](c, m.Stream)
	if err != nil {
		return err
	}
	c.conn.Expect(whileWorking) // the client's next call often follows the answer
	s.submit(0, func() {
		if m.Hold {
			s.hold()
			if s.fenced.Store(true); c.gone.Load() {
				s.letGo()
			}
		}
		s.after(func(err error) { s.answer(tag, err) })
	})
	return errAnswersLater
}

// letGo ends the hold of a fence, if there is one.
func (s *stream) letGo() {
	if s.fenced.Swap(false) {
		s.resume()
	}
}

func (c *client) release(m *protocol.Release) error {
	s, err := lookUp[*stream](c, m.Stream)
	if err == nil {
		s.letGo()
	}
	return err
}
