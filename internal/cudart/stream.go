//go:build linux

package cudart

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// The handles of the default streams; zero means the first.
const (
	legacyStream    = 1
	perThreadStream = 2
)

const nonBlocking = 1

// A stream is one of the server's, which never waits for another by itself.
type stream struct {
	device   *device
	handle   driver.Stream
	id       uintptr
	flags    uint32
	priority int32
	capture  *capture

	queued, finished uint64 // pieces of work; it knows of the second number from its waits
	heir             mark   // once it is destroyed, what follows all of its work

	// How much work each of the two had when the other last followed it.
	sawLegacy, seenByLegacy uint64
}

// A mark is a point in a stream's work. The zero mark has been passed.
type mark struct {
	stream *stream
	count  uint64
}

func (s *stream) now() mark { return mark{s, s.queued} }

func (m mark) passed() bool {
	return m.stream == nil || m.stream.finished >= m.count || m.stream.heir.stream != nil && m.stream.heir.passed()
}

// marks holds the latest point of some kind in each stream.
type marks []mark

func (ms *marks) add(s *stream) {
	*ms = append(slices.DeleteFunc(*ms, func(m mark) bool { return m.stream == s || m.passed() }), s.now())
}

func (ms marks) pending() bool {
	return slices.ContainsFunc(ms, func(m mark) bool { return !m.passed() })
}

// sync waits for the devices of the marks.
func (ms marks) sync() error {
	for _, m := range slices.Clone(ms) {
		if err := m.stream.device.sync(); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) newStream(flags uint32, priority int) (*stream, error) {
	handle, err := d.gpu.NewStream(priority < 0)
	if err != nil {
		return nil, err
	}
	s := &stream{device: d, handle: handle, flags: flags, priority: int32(min(max(priority, -1), 0))}
	s.id, d.streams[s] = state.streams.add(s), true
	if s.blocks() {
		d.blocking = append(d.blocking, s)
	}
	return s, nil
}

func (t *Thread) newStream(flags uint32, priority int) (uintptr, error) {
	d, err := t.device()
	if err != nil {
		return 0, err
	} else if flags&^nonBlocking != 0 {
		return 0, invalidValue.errorf("there are no stream flags %#x", flags)
	}
	s, err := d.newStream(flags, priority)
	if err != nil {
		return 0, err
	}
	return s.id, nil
}

// findStream returns a stream that is the same for all threads. The ordinal counts only for the default one.
func findStream(ordinal int, handle uintptr) (*stream, error) {
	if handle <= perThreadStream {
		d, err := usableDevice(ordinal)
		if err != nil {
			return nil, err
		}
		return d.legacy, nil
	}
	s, err := state.streams.get("stream", handle)
	if err != nil {
		return nil, err
	}
	return s, s.device.gpu.Err()
}

func (t *Thread) stream(handle uintptr) (*stream, error) { return t.streamOn(int(*t.Device), handle) }

func (t *Thread) streamOn(ordinal int, handle uintptr) (*stream, error) {
	s, err := findStream(ordinal, handle)
	if err != nil || handle != perThreadStream {
		return s, err
	}
	d := s.device
	if d.perThread[t.ID] == nil {
		d.perThread[t.ID], err = d.newStream(0, 0)
	}
	return d.perThread[t.ID], err
}

// closeStream destroys a stream. Its work goes on, and is still waited for.
func closeStream(handle uintptr) error {
	s, err := state.streams.get("stream", handle)
	if err != nil {
		return err
	}
	d := s.device
	if c := s.capture; c != nil {
		_ = c.spoil(illegalState.errorf("a stream of the capture was destroyed"))
		if c.origin == s {
			c.end()
		}
	}
	delete(state.streams, handle)
	delete(d.streams, s)
	d.blocking = slices.DeleteFunc(d.blocking, func(other *stream) bool { return other == s })
	if !s.now().passed() {
		if s.blocks() {
			err = d.legacy.follow(s)
			d.legacy.queued++
		}
		d.leftover.queued++
		s.heir = d.leftover.now()
	}
	return errors.Join(err, d.gpu.CloseStream(s.handle))
}

// blocks reports whether s and the legacy default stream wait for each other.
func (s *stream) blocks() bool { return s.flags&nonBlocking == 0 && s != s.device.legacy }

// follow makes s wait for the work that other has now.
func (s *stream) follow(other *stream) error {
	d := other.device
	if err := d.gpu.Record(d.link, other.handle); err != nil {
		return err
	}
	return d.gpu.WaitEvent(s.handle, d.link)
}

// catchUp is follow, unless other has had no work since it had *seen pieces.
func (s *stream) catchUp(other *stream, seen *uint64) error {
	if *seen == other.queued {
		return nil
	}
	*seen = other.queued
	return s.follow(other)
}

// gather precedes a wait for s. That for the legacy default stream covers the streams that block with it.
func (s *stream) gather() error {
	d := s.device
	if s.capture != nil {
		return s.capture.spoil(captureUnsupported.errorf("the call is not possible on a stream that is being captured"))
	}
	if c := s.implicitCapture(); c != nil {
		return c.spoil(errImplicit)
	}
	if d.gpu.Publish(); s != d.legacy {
		return nil
	}
	for _, other := range d.blocking {
		if err := s.catchUp(other, &other.seenByLegacy); err != nil {
			return err
		}
	}
	return nil
}

// order puts s behind what CUDA would without being asked: the host's writes, and the legacy default stream's rules.
func (s *stream) order() error {
	if err := s.gather(); err != nil || !s.blocks() {
		return err
	}
	return s.catchUp(s.device.legacy, &s.sawLegacy)
}

// begin precedes each piece of work on s.
func (s *stream) begin() error {
	err := s.order()
	s.count()
	return err
}

// count notes a piece of work. One that is queued without the lock is noted again afterwards, in case another thread
// has waited for s meanwhile.
func (s *stream) count() { s.queued++ }

// submit queues work on s or, if that is being captured, keeps it for the stream that the graph is launched on.
func (s *stream) submit(work func(*stream) error) error {
	if s.capture != nil {
		return s.capture.add(s, node{work: work})
	}
	return work(s)
}

func (s *stream) sync() error {
	if err := s.gather(); err != nil {
		return err
	}
	m := s.now()
	if err := unlocked(func() error { return s.device.gpu.Sync(s.handle) }); err != nil {
		return err
	}
	reached(m)
	return nil
}

// settle waits for all that the next piece of work on s would, so that the host can do that work.
func (s *stream) settle() error {
	if err := s.order(); err != nil {
		return err
	}
	return s.sync()
}

func (s *stream) query() error {
	if err := s.gather(); err != nil {
		return err
	}
	return poll(s.now(), func() (bool, error) { return s.device.gpu.Query(s.handle) })
}

// poll asks the server whether a mark has been passed.
func poll(m mark, ask func() (bool, error)) error {
	err := unlocked(func() error {
		done, err := ask()
		if err == nil && !done {
			return errNotReady
		}
		return err
	})
	if err == nil {
		reached(m)
	}
	return err
}

// reached notes that a wait has ended, from when on the program may look at what the work has written.
func reached(ms ...mark) {
	for _, m := range ms {
		m.stream.finished = max(m.stream.finished, m.count)
	}
}
