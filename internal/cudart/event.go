//go:build linux

package cudart

import (
	"errors"

	"github.com/tutti/tutti/internal/gpu/driver"
)

const (
	eventBlocking = 1 << iota
	eventUntimed
	eventShared
)

type event struct {
	device *device
	handle driver.Event
	id     uintptr
	timed  bool

	// Its latest record is at a mark, or in a capture, or there has been none.
	at      mark
	capture *capture
	clock   clock
}

func (t *Thread) newEvent(flags uint32) (uintptr, error) {
	d, err := t.device()
	switch {
	case err != nil:
		return 0, err
	case flags&^(eventBlocking|eventUntimed|eventShared) != 0:
		return 0, invalidValue.errorf("there are no event flags %#x", flags)
	case flags&eventShared != 0:
		return 0, notSupported.errorf("an event of a remote GPU cannot be shared with other processes")
	}
	e := &event{device: d, timed: flags&eventUntimed == 0}
	if e.handle, err = d.gpu.NewEvent(e.timed); err != nil {
		return 0, err
	}
	e.id = state.events.add(e)
	return e.id, nil
}

func findEvent(handle uintptr) (*event, error) {
	e, err := state.events.get("event", handle)
	if err != nil {
		return nil, err
	}
	return e, e.device.gpu.Err()
}

func (e *event) close() error {
	delete(state.events, e.id)
	return e.device.gpu.CloseEvent(e.handle)
}

func (s *stream) record(handle uintptr) (err error) {
	e, err := findEvent(handle)
	if err != nil {
		return err
	} else if e.device != s.device {
		return invalidHandle.errorf("the event is of GPU %d, but the stream of GPU %d", e.device.ordinal, s.device.ordinal)
	}
	if e.capture = s.capture; e.capture != nil {
		e.clock, err = e.capture.clockOf(s)
		return err
	}
	if err := s.order(); err != nil {
		return err
	}
	e.at = s.now()
	return s.device.gpu.Record(e.handle, s.handle)
}

func (s *stream) waitFor(handle uintptr) error {
	e, err := findEvent(handle)
	switch {
	case err != nil:
		return err
	case e.capture != nil:
		return e.capture.join(s, e.clock)
	case e.at.stream == nil:
		return nil
	case s.capture != nil:
		return s.capture.spoil(captureIsolation.errorf("a stream that is being captured cannot wait for work outside the capture"))
	case e.device != s.device:
		return e.sync()
	}
	if err := s.begin(); err != nil {
		return err
	}
	return s.device.gpu.WaitEvent(s.handle, e.handle)
}

// inspect precedes a question about e.
func (e *event) inspect() error {
	switch {
	case e.capture == nil:
		return nil
	case state.captures[e.capture]:
		return e.capture.spoil(capturedEvent.errorf("the event was last recorded in a capture"))
	}
	return invalidValue.errorf("the event was last recorded in a capture, which has ended")
}

func (e *event) sync() error {
	m := e.at
	if err := e.inspect(); err != nil || m.stream == nil {
		return err
	}
	e.device.gpu.Publish()
	if err := unlocked(func() error { return e.device.gpu.SyncEvent(e.handle) }); err != nil {
		return err
	}
	reached(m)
	return nil
}

func (e *event) query() error {
	if err := e.inspect(); err != nil || e.at.stream == nil {
		return err
	}
	return poll(e.at, func() (bool, error) { return e.device.gpu.QueryEvent(e.handle) })
}

func elapsed(from, to uintptr) (milliseconds float32, err error) {
	start, errStart := findEvent(from)
	end, errEnd := findEvent(to)
	if err := errors.Join(errStart, errEnd); err != nil {
		return 0, err
	}
	for _, e := range []*event{start, end} {
		if err := e.inspect(); err != nil {
			return 0, err
		} else if !e.timed || e.at.stream == nil || e.device != start.device {
			return 0, invalidHandle.errorf("both events must have timing, and have been recorded on one GPU")
		}
	}
	err = unlocked(func() (err error) {
		milliseconds, err = start.device.gpu.Elapsed(start.handle, end.handle)
		return err
	})
	return milliseconds, err
}
