package remotegpu

import (
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A Group is clients of one worker whose streams meet there, in fused passes over their buffers. If one of them
// cancels it or is lost, or two disagree, no more meetings take place.
type Group struct {
	c         *Client
	id        protocol.ID
	cancelled func(*protocol.Cancelled)
	late      atomic.Uint32
	ended     atomic.Bool
}

var _ driver.Served = (*Device)(nil)

// Join is part of driver.Served.
func (d *Device) Join(name [16]byte, cancelled func(*driver.Cancellation)) (driver.Group, error) {
	g := &Group{c: d.c, cancelled: func(why *protocol.Cancelled) {
		cancelled(&driver.Cancellation{Members: why.Members, Signatures: why.Signatures})
	}}
	return g, d.c.batched(func() error {
		g.id = d.c.newID()
		d.c.groups[g.id] = g
		d.c.conn.Add(0, &protocol.Join{ID: g.id, Name: name}, nil)
		return nil
	})
}

func (c *Client) group(id protocol.ID) *Group {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.groups[id]
}

// ID is for the group's Parts.
func (g *Group) ID() protocol.ID { return g.id }

// Late returns the members for which a stream of this client has lately been waiting.
func (g *Group) Late() uint32 { return g.late.Load() }

// Cancel is part of driver.Group.
func (g *Group) Cancel() {
	if !g.ended.Swap(true) {
		g.c.conn.Add(0, &protocol.Cancel{Group: g.id}, nil)
		g.c.conn.Nudge()
	}
}

// Close leaves the group, in which no stream of this client may be waiting.
func (g *Group) Close() {
	g.ended.Store(true)
	_ = g.c.batched(func() error { // a client that has failed has nothing more to say
		delete(g.c.groups, g.id)
		g.c.conn.Add(0, &protocol.Destroy{ID: g.id}, nil)
		return nil
	})
}

// Meet queues this client's parts of some meetings. They leave with the stream's next call.
func (d *Device) Meet(on driver.Stream, parts []protocol.Part) error {
	if len(parts) > protocol.MaxParts {
		return protocol.Errorf(protocol.NotSupported, "a call has %d messages for ranks of its GPU server; the limit is %d", len(parts), protocol.MaxParts)
	}
	return d.with(on, func(s *stream) error {
		s.add(&protocol.Meet{Stream: s.id, Parts: parts})
		s.stall = s.queued
		return nil
	})
}
