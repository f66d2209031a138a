package remotegpu

import (
	"math"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// An event is reached when the fence after its latest Record is answered.
type event struct {
	device *Device
	timing bool
	fence  *call // nil if there is nothing to wait for
	stalls bool  // its stream might, when it was recorded
}

// NewEvent makes an event. Only one with timing can be given to Elapsed.
func (d *Device) NewEvent(timing bool) (e driver.Event, err error) {
	c := d.c
	err = c.locked(func() error { // it leaves with the next call
		if len(c.events) >= protocol.MaxEvents {
			return protocol.ErrEvents
		}
		id := c.newID()
		c.events[id], e = &event{device: d, timing: timing}, driver.Event(id)
		c.conn.Add(0, &protocol.NewEvent{ID: id, Device: d.physical, Timing: timing}, nil)
		return nil
	})
	return e, err
}

func (c *Client) event(handle driver.Event) (*event, error) {
	if e := c.events[protocol.ID(handle)]; e != nil {
		return e, nil
	}
	return nil, badHandle("event", uint64(handle))
}

// CloseEvent destroys an event. Streams that wait for it go on waiting.
func (d *Device) CloseEvent(handle driver.Event) error {
	return d.c.locked(func() error {
		_, err := d.c.event(handle)
		if err == nil {
			delete(d.c.events, protocol.ID(handle))
			d.c.conn.Add(0, &protocol.Destroy{ID: protocol.ID(handle)}, nil)
		}
		return err
	})
}

// Record makes an event stand for the stream's work so far.
func (d *Device) Record(handle driver.Event, on driver.Stream) error {
	return d.queue(on, func(s *stream) error {
		e, err := d.c.event(handle)
		if err != nil {
			return err
		} else if e.device != s.device {
			return protocol.Errorf(protocol.InvalidHandle, "the event and the stream are on different GPUs")
		}
		if m := (&protocol.Record{Stream: s.id, Event: protocol.ID(handle)}); e.timing {
			s.add(m)
		} else if s.passed < s.queued { // it is no work, so the fence before it serves
			s.filled += protocol.Weight(m)
			d.c.conn.Add(0, m, nil)
		}
		e.fence, e.stalls = s.end(), s.mayStall()
		return nil
	})
}

// WaitEvent has a stream's later work wait for what the event stands for now.
func (d *Device) WaitEvent(on driver.Stream, handle driver.Event) error {
	return d.queue(on, func(s *stream) error {
		e, err := d.c.event(handle)
		if err == nil && e.fence != nil && !e.fence.finished() {
			if s.add(&protocol.Wait{Stream: s.id, Event: protocol.ID(handle)}); e.stalls {
				s.stall = s.queued
			}
		}
		return err
	})
}

func (c *Client) fenceOf(handle driver.Event) (k *call, err error) {
	err = c.locked(func() error {
		e, err := c.event(handle)
		if err == nil {
			k = e.fence
		}
		return err
	})
	return k, err
}

// SyncEvent waits for the work that an event stands for.
func (d *Device) SyncEvent(handle driver.Event) error {
	k, err := d.c.fenceOf(handle)
	if err != nil {
		return err
	}
	return d.c.await(k)
}

// QueryEvent is to SyncEvent what Query is to Sync.
func (d *Device) QueryEvent(handle driver.Event) (done bool, err error) {
	k, err := d.c.fenceOf(handle)
	if err != nil {
		return false, err
	}
	return d.c.poll(k)
}

// Elapsed returns the milliseconds, on the GPU's clock, between two events that have been reached.
func (d *Device) Elapsed(from, to driver.Event) (float32, error) {
	v, err := d.c.ask(&protocol.Elapsed{From: protocol.ID(from), To: protocol.ID(to)}, 1)
	return math.Float32frombits(uint32(v[0])), err
}
