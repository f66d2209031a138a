package remotegpu

import (
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// Requests and replies here are those of package library.

// TellLibrary makes a call that needs neither a stream nor an answer.
func (d *Device) TellLibrary(request []byte) error {
	return d.c.batched(func() error {
		d.c.conn.Add(0, &protocol.Library{Device: d.physical, Request: request}, nil)
		return nil
	})
}

// AskLibrary makes a call that needs no stream, and returns a function that waits for its reply.
func (d *Device) AskLibrary(request []byte) (wait func() ([]byte, error)) {
	var r libraryReply
	err := d.c.locked(func() error {
		r.post(d.c, &protocol.Library{Device: d.physical, Request: request})
		return nil
	})
	return func() ([]byte, error) { return r.wait(d.c, err) }
}

// QueueLibrary queues a call on a stream.
func (d *Device) QueueLibrary(on driver.Stream, request []byte) error {
	defer d.c.conn.Pace()
	return d.paced(on, func(s *stream) error {
		s.add(&protocol.Library{Stream: s.id, Request: request})
		return nil
	})
}

// TryLibrary is QueueLibrary, but returns the reply. That takes a round trip and no wait for the stream: a call that
// the server cannot make at once counts as a success for now.
func (d *Device) TryLibrary(on driver.Stream, request []byte) ([]byte, error) {
	var r libraryReply
	err := d.paced(on, func(s *stream) error {
		m := &protocol.Library{Stream: s.id, Request: request}
		s.count(m)
		r.post(d.c, m)
		return nil
	})
	return r.wait(d.c, err)
}

type libraryReply struct {
	call *call
	data []byte
}

func (r *libraryReply) post(c *Client, m *protocol.Library) {
	r.call = c.post(m)
	r.call.receive = func(payload int) error {
		have := len(r.data)
		r.data = slices.Grow(r.data, payload)[:have+payload]
		return c.conn.ReadPayload(r.data[have:])
	}
}

// wait returns the reply, unless posting the call has failed with err.
func (r *libraryReply) wait(c *Client, err error) ([]byte, error) {
	if err == nil {
		err = c.wait(r.call)
	}
	return r.data, err
}
