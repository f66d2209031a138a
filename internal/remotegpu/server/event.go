package server

import (
	"math"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

type event struct {
	client *client
	device *device
	timing bool
	latest *mark // nil before the first Record
}

// A mark is one Record of an event. Its stream may come to it long after a later Record has arrived, so it lasts for as
// long as a call refers to it. The client's lock guards it.
type mark struct {
	at       *point // nil after a fault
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
		k.at.drop()
	}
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
	k := &mark{users: 2} // the event and this call
	e.dropLatest()
	e.latest = k
	s.submit(0, func() {
		end := s.end
		if e.timing {
			end = s.timedEnd
		}
		at, err := end()
		s.check(err)
		c.mu.Lock()
		waiting := k.waiting
		k.at, k.recorded, k.waiting = at, true, nil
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
		if k.at != nil && k.at != s.last {
			s.catchUp()
			s.check(s.follow(k.at))
		}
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
	recorded := marks[0].at != nil && marks[1].at != nil
	c.mu.Unlock()
	if !recorded {
		return nil, protocol.Errorf(protocol.NotReady, "an event has not been reached")
	}
	d := marks[0].at.on.device
	ms, err := d.Elapsed(marks[0].at.event, marks[1].at.event)
	return []uint64{uint64(math.Float32bits(ms))}, d.failed(err)
}
