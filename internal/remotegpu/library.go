package remotegpu

import (
	"slices"
	"sync/atomic"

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

// TryLibrary is QueueLibrary, but waits until the server has made the call, and returns what judge says of its reply.
// That is not possible while the stream waits for the program or for another client. Then it returns nil after a round
// trip, and the next wait for the GPU reports the outcome. The receiver runs judge, which must not wait.
func (d *Device) TryLibrary(on driver.Stream, request []byte, judge func(reply []byte) error) error {
	var r libraryReply
	var outcome error
	var over atomic.Bool // the call has been made, or the caller has left
	var last *call
	err := d.paced(on, func(s *stream) error {
		m := &protocol.Library{Stream: s.id, Request: request}
		s.count(m)
		r.post(d.c, m)
		r.call.then = func(err error) {
			if outcome = err; err == nil {
				outcome = judge(r.data)
			}
			if over.Swap(true) && outcome != nil {
				d.c.refuse(protocol.Errorf(protocol.LaunchFailed, "%v", outcome))
			}
		}
		if last = r.call; s.mayStall() {
			last = d.c.post(&protocol.Patch{}) // which does nothing, and is answered at once
		}
		return nil
	})
	if err != nil {
		return err
	} else if err := d.c.wait(last); !over.Swap(true) {
		return err
	}
	return outcome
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
