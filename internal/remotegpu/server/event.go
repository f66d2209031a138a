package server

import (
	"math"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

type event struct {
	client *client
	device *device
	timing bool
	latest *mark // nil before the first Record
}

// A mark is one Record of an event. Its stream may give it to the GPU long after a later Record has come, so it has an
// event of the driver to itself for as long as a call refers to it. The client's lock guards it.
type mark struct {
	device   *device
	handle   driver.Event
	users    int
	recorded bool
	waiting  []func() // for it to be recorded
}

func (c *client) newEvent(m *protocol.NewEvent) error {
	return c.add(m.ID, func() (object, error) {
		d, err := c.worker.device(m.Device)
		if err != nil {
			return nil, err
		} else if c.events >= protocol.MaxEvents {
			return nil, protocol.ErrEvents
		}
		c.events++
		return &event{client: c, device: d, timing: m.Timing}, nil
	})
}

func (e *event) destroy() {
	e.client.events--
	e.dropLatest()
}

func (e *event) dropLatest() {
	if e.latest != nil {
		e.client.drop(e.latest)
	}
}

// drop ends one use of a mark.
func (c *client) drop(k *mark) {
	c.mu.Lock()
	k.users--
	last := k.users == 0
	c.mu.Unlock()
	if last {
		_ = k.device.CloseEvent(k.handle) // it fails only after a fault, which other calls report
	}
}

// nextMark returns the mark for a Record, as used by that call: the latest again, if only the event refers to it.
func (e *event) nextMark() (*mark, error) {
	e.client.mu.Lock()
	reused := e.latest != nil && e.latest.users == 1
	if reused {
		e.latest.users, e.latest.recorded = 2, false
	}
	e.client.mu.Unlock()
	if !reused {
		handle, err := e.device.NewEvent(e.timing)
		if err != nil {
			return nil, e.device.failed(err)
		}
		e.dropLatest()
		e.latest = &mark{device: e.device, handle: handle, users: 2}
	}
	return e.latest, nil
}

func (c *client) streamAndEvent(streamID, eventID protocol.ID) (*stream, *event, error) {
	s, err := lookUp[*stream](c, streamID)
	if err != nil {
		return nil, nil, err
	}
	e, err := lookUp[*event](c, eventID)
	return s, e, err
}

func (c *client) record(m *protocol.Record) error {
	s, e, err := c.streamAndEvent(m.Stream, m.Event)
	if err != nil {
		return err
	} else if e.device != s.device {
		return protocol.Errorf(protocol.InvalidHandle, "the event and the stream are on different GPUs")
	}
	k, err := e.nextMark()
	if err != nil {
		return err
	}
	s.submit(0, func() {
		s.catchUp()
		s.check(s.device.Record(k.handle, s.handle))
		c.mu.Lock()
		waiting := k.waiting
		k.recorded, k.waiting = true, nil
		c.mu.Unlock()
		c.drop(k)
		for _, follow := range waiting {
			follow()
		}
	})
	return nil
}

func (c *client) wait(m *protocol.Wait) error {
	s, e, err := c.streamAndEvent(m.Stream, m.Event)
	if err != nil || e.latest == nil {
		return err
	}
	k := e.latest
	c.mu.Lock()
	k.users++
	c.mu.Unlock()
	follow := func() {
		s.catchUp()
		s.check(s.device.WaitEvent(s.handle, k.handle))
		c.drop(k)
		s.resume()
	}
	s.submit(0, func() {
		s.hold()
		c.mu.Lock()
		recorded := k.recorded
		if !recorded {
			k.waiting = append(k.waiting, follow)
		}
		c.mu.Unlock()
		if recorded {
			follow()
		}
	})
	return nil
}

func (c *client) elapsed(m *protocol.Elapsed) ([]uint64, error) {
	var marks [2]*mark
	for i, id := range []protocol.ID{m.From, m.To} {
		e, err := lookUp[*event](c, id)
		if err != nil {
			return nil, err
		} else if marks[i] = e.latest; e.latest == nil || !e.timing {
			return nil, protocol.Errorf(protocol.InvalidHandle, "an event has no timing, or has never been recorded")
		}
	}
	c.mu.Lock()
	recorded := marks[0].recorded && marks[1].recorded
	c.mu.Unlock()
	if !recorded {
		return nil, protocol.Errorf(protocol.NotReady, "an event has not been reached")
	}
	d := marks[0].device
	ms, err := d.Elapsed(marks[0].handle, marks[1].handle)
	return []uint64{uint64(math.Float32bits(ms))}, d.failed(err)
}
