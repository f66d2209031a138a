package server

import (
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/libhost"
	"github.com/tutti/tutti/internal/remotegpu/library"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// libraries is what a client has of NVIDIA's libraries, apart from the handles of its streams.
type libraries struct {
	session libhost.Session
	handles map[*device]*libhost.Handles // for calls without a stream
}

func (l *libraries) on(d *device) *libhost.Handles {
	if l.handles == nil {
		l.handles = map[*device]*libhost.Handles{}
	}
	if l.handles[d] == nil {
		l.handles[d] = &libhost.Handles{Device: &d.libraries}
	}
	return l.handles[d]
}

func (l *libraries) close() {
	l.session.Close()
	for _, h := range l.handles {
		h.Release()
	}
}

// enter runs fn where a library finds the GPU.
func (d *device) enter(fn func()) error {
	if context, ok := d.Runtime.(driver.Context); ok {
		return context.Enter(fn)
	}
	return errors.New("this GPU cannot run NVIDIA's libraries")
}

func (c *client) callLibrary(m *protocol.Library, tag uint64) (err error) {
	var s *stream
	var d *device
	if m.Stream == 0 {
		d, err = c.worker.device(m.Device)
	} else if s, err = lookUp[*stream](c, m.Stream); err == nil {
		d = s.device
	}
	if err != nil {
		return err
	}
	job, err := c.libraries.session.Prepare(m.Request, s != nil, func(addr uintptr) bool { _, ok := c.memory.Find(addr); return ok })
	if err != nil {
		return protocol.Errorf(protocol.InvalidValue, "%v", err)
	}
	switch {
	case s == nil && tag == 0:
		return d.failed(outcome(job.Run(c.libraries.on(d))))
	case s == nil:
		c.reply(tag, d, job, c.libraries.on(d))
	case tag == 0:
		s.submitWork(len(m.Request), func() error { return outcome(job.Run(&s.libraries)) }, job.Uses...)
	default:
		s.submitWork(len(m.Request), func() error { c.reply(tag, d, job, &s.libraries); return nil }, job.Uses...)
	}
	return errAnswersLater
}

// reply makes a call, and answers it.
func (c *client) reply(tag uint64, d *device, job *libhost.Job, handles *libhost.Handles) {
	reply, err := job.Run(handles)
	if err != nil {
		err = d.failed(protocol.Errorf(protocol.NotSupported, "%v", err))
	} else {
		for piece := range slices.Chunk(reply.Encode(), protocol.MaxPayload) {
			c.conn.Add(tag, &protocol.Data{}, piece)
		}
	}
	c.conn.Send(tag, c.answerFor(err), nil)
}

// outcome returns the error of a call whose reply nobody reads.
func outcome(reply library.Reply, err error) error {
	if err == nil && reply.Failure != "" {
		return errors.New(reply.Failure)
	}
	return err
}
