package server

import (
	"math"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

type event struct {
	guest  *guest
	device *device
	timing bool
	latest *mark // nil before the first Record
}

// A mark is one Record of an event. Its stream may give it to the GPU long after a later Record has come, so it has an
// event of the driver to itself for as long as a call refers to it. The guest's lock guards it.
type mark struct {
	device   *device
	handle   driver.Event
	users    int
	recorded bool
	waiting  []func() // for it to be recorded
}

func (g *guest) newEvent(m *protocol.NewEvent) error {
	return g.add(m.ID, func() (object, error) {
		d, err := g.worker.device(m.Device)
		if err != nil {
			return nil, err
		} else if g.events >= protocol.MaxEvents {
			return nil, protocol.ErrEvents
		}
		g.events++
		return &event{guest: g, device: d, timing: m.Timing}, nil
	})
}

func (e *event) destroy() {
	e.guest.events--
	e.dropLatest()
}

func (e *event) dropLatest() {
	if e.latest != nil {
		e.guest.drop(e.latest)
	}
}

// drop ends one use of a mark.
func (g *guest) drop(k *mark) {
	g.mu.Lock()
	k.users--
	last := k.users == 0
	g.mu.Unlock()
	if last {
		_ = k.device.CloseEvent(k.handle) // it fails only after a fault, which other calls report
	}
}

// nextMark returns the mark for a Record, as used by that call: the latest again, if only the event refers to it.
func (e *event) nextMark() (*mark, error) {
	e.guest.mu.Lock()
	reused := e.latest != nil && e.latest.users == 1
	if reused {
		e.latest.users, e.latest.recorded = 2, false
	}
	e.guest.mu.Unlock()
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

func (g *guest) streamAndEvent(streamID, eventID protocol.ID) (*stream, *event, error) {
	s, err := lookUp[*stream](g, streamID)
	if err != nil {
		return nil, nil, err
	}
	e, err := lookUp[*event](g, eventID)
	return s, e, err
}

func (g *guest) record(m *protocol.Record) error {
	s, e, err := g.streamAndEvent(m.Stream, m.Event)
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
		g.mu.Lock()
		waiting := k.waiting
		k.recorded, k.waiting = true, nil
		g.mu.Unlock()
		g.drop(k)
		for _, follow := range waiting {
			follow()
		}
	})
	return nil
}

func (g *guest) wait(m *protocol.Wait) error {
	s, e, err := g.streamAndEvent(m.Stream, m.Event)
	if err != nil || e.latest == nil {
		return err
	}
	k := e.latest
	g.mu.Lock()
	k.users++
	g.mu.Unlock()
	follow := func() {
		s.catchUp()
		s.check(s.device.WaitEvent(s.handle, k.handle))
		g.drop(k)
		s.resume()
	}
	s.submit(0, func() {
		s.hold()
		g.mu.Lock()
		recorded := k.recorded
		if !recorded {
			k.waiting = append(k.waiting, follow)
		}
		g.mu.Unlock()
		if recorded {
			follow()
		}
	})
	return nil
}

func (g *guest) elapsed(m *protocol.Elapsed) ([]uint64, error) {
	var marks [2]*mark
	for i, id := range []protocol.ID{m.From, m.To} {
		e, err := lookUp[*event](g, id)
		if err != nil {
			return nil, err
		} else if marks[i] = e.latest; e.latest == nil || !e.timing {
			return nil, protocol.Errorf(protocol.InvalidHandle, "an event has no timing, or has never been recorded")
		}
	}
	g.mu.Lock()
	recorded := marks[0].recorded && marks[1].recorded
	g.mu.Unlock()
	if !recorded {
		return nil, protocol.Errorf(protocol.NotReady, "an event has not been reached")
	}
	d := marks[0].device
	ms, err := d.Elapsed(marks[0].handle, marks[1].handle)
	return []uint64{uint64(math.Float32bits(ms))}, d.failed(err)
}
