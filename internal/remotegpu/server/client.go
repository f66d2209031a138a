package server

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/remotegpu/mirror"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A client is a connected process, as its worker sees it. It can name only what it has made itself.
//
// One goroutine reads its calls, checks them, and alone uses the tables. It carries a call out at once, unless the
// call's stream is waiting; see [stream].
type client struct {
	worker  *worker
	conn    *protocol.Conn
	timeout time.Duration // the client's; 0 is for ever
	gone    atomic.Bool
	backlog atomic.Int64 // bytes of the calls that wait in streams
	running sync.WaitGroup

	objects map[protocol.ID]object
	events  int // among them
	memory  protocol.Map
	image   []byte
	staging *staging
	unread  int // bytes of the latest payload

	libraries libraries
	mirrors   *mirror.Set

	mu          sync.Mutex // also guards all marks
	streams     map[*stream]bool
	memberships map[*membership]bool
}

// An object is what an ID names.
type object interface{ destroy() }

const (
	maxObjects = 1 << 20
	// linger is how long a client's next call is polled for: more than a round trip within a data centre.
	linger = 2 * time.Millisecond
	// whileWorking is how long the end of work on the GPU is polled for.
	whileWorking = 20 * time.Millisecond
)

// serve carries out a client's calls until it has gone, and then frees what it held.
func (w *worker) serve(conn *protocol.Conn, timeout time.Duration) {
	c := &client{worker: w, conn: conn, timeout: timeout, objects: map[protocol.ID]object{}, streams: map[*stream]bool{}, memberships: map[*membership]bool{}}
	c.mirrors = mirror.NewSet(conn)
	w.mu.Lock()
	w.clients[c] = true
	w.mu.Unlock()
	c.running.Go(func() {
		c.heartbeat()
		w.leave(c) // from here, since the reader and the clean-up may wait for a kernel without end
	})
	if welcome, err := w.welcome(); err != nil {
		conn.Send(protocol.WelcomeTag, c.answerFor(err), nil)
	} else {
		conn.Send(0, welcome, nil)
		if err := c.readCalls(); errors.Is(err, wire.ErrMalformed) {
			c.disconnect("its calls make no sense: %v", err)
		}
	}
	conn.Close()
	c.cleanUp()
}

// keys returns the members of a set that mu guards.
func keys[T comparable](mu *sync.Mutex, set map[T]bool) (all []T) {
	mu.Lock()
	defer mu.Unlock()
	for key := range set {
		all = append(all, key)
	}
	return all
}

func (c *client) readCalls() error {
	for {
		f, err := c.conn.Receive()
		if err != nil {
			return err
		} else if _, idle := f.Message.(*protocol.Heartbeat); idle {
			continue
		}
		c.conn.Expect(linger)
		c.unread = f.Payload
		values, err := c.call(f)
		switch {
		case errors.Is(err, wire.ErrMalformed):
			return err
		case err == errAnswersLater:
		case err != nil || f.Tag != 0:
			c.conn.Send(f.Tag, c.answerFor(err, values...), nil)
		}
		if err := c.conn.SkipPayload(c.unread); err != nil {
			return err
		}
		if !c.awaitRoom() {
			return nil
		}
	}
}

var errAnswersLater = errors.New("the call's stream answers it")

func (c *client) call(f protocol.Frame) (values []uint64, err error) {
	switch m := f.Message.(type) {
	case *protocol.Alloc:
		return c.alloc(m)
	case *protocol.Free:
		return nil, c.free(m)
	case *protocol.Reserve:
		return c.reserve(m)
	case *protocol.Mirror:
		return c.startMirror(m)
	case *protocol.Patch:
		return nil, c.mirrors.Apply(m)
	case *protocol.Memory:
		return c.measureMemory(m)
	case *protocol.Reach:
		return nil, c.reach(m)
	case *protocol.NewStream:
		return nil, c.newStream(m)
	case *protocol.NewEvent:
		return nil, c.newEvent(m)
	case *protocol.Elapsed:
		return c.elapsed(m)
	case *protocol.Destroy:
		return nil, c.destroy(m.ID)
	case *protocol.Image:
		return nil, c.extendImage()
	case *protocol.Load:
		return nil, c.load(m)
	case *protocol.Function:
		return c.findFunction(m)
	case *protocol.Global:
		return c.findGlobal(m)
	case *protocol.Attribute:
		return c.attribute(m)
	case *protocol.Occupancy:
		return c.occupancy(m)
	case *protocol.Join:
		return nil, c.join(m)
	case *protocol.Cancel:
		return nil, c.cancel(m)
	case *protocol.Release:
		return nil, c.release(m)
	case *protocol.Launch:
		return nil, c.launch(m)
	case *protocol.Copy:
		return nil, c.copy(m)
	case *protocol.Fill:
		return nil, c.fill(m)
	case *protocol.Upload:
		return nil, c.upload(m)
	case *protocol.Download:
		return nil, c.download(m, f.Tag)
	case *protocol.Record:
		return nil, c.record(m)
	case *protocol.Wait:
		return nil, c.wait(m)
	case *protocol.Fence:
		return nil, c.fence(m, f.Tag)
	case *protocol.Meet:
		return nil, c.meet(m)
	case *protocol.Library:
		return nil, c.callLibrary(m, f.Tag)
	}
	return nil, fmt.Errorf("%w: a client does not send %T", wire.ErrMalformed, f.Message)
}

// readPayload fills b with what is next of the latest payload.
func (c *client) readPayload(b []byte) error {
	c.unread -= len(b)
	err := c.conn.ReadPayload(b)
	if err != nil {
		c.conn.Close() // so that the next Receive does not take the rest for a frame
	}
	return err
}

// answerFor describes the outcome of a call.
func (c *client) answerFor(err error, values ...uint64) *protocol.Answer {
	if err == nil {
		return &protocol.Answer{Values: values}
	}
	a := &protocol.Answer{}
	if on, ok := errors.AsType[failedOn](err); ok {
		if fault := on.device.Err(); fault != nil {
			err, a.Fatal = fault, true
		}
	}
	a.Error = protocol.Error{Code: protocol.LaunchFailed, Text: err.Error()}
	var result interface{ Result() int }
	if refusal, ok := errors.AsType[*protocol.Error](err); ok {
		a.Error.Code = refusal.Code
	} else if errors.As(err, &result) {
		a.Error.Code = result.Result()
	}
	if a.Fatal {
		c.worker.output.sendTo(c.conn)
		c.worker.noteFault(a)
	}
	return a
}

// A failedOn is an error of a GPU's driver, which may be a fault.
type failedOn struct {
	error
	device *device
}

func (f failedOn) Unwrap() error { return f.error }

func (d *device) failed(err error) error {
	if err == nil {
		return nil
	}
	return failedOn{err, d}
}

// add gives a new object its ID.
func (c *client) add(id protocol.ID, create func() (object, error)) error {
	if id == 0 || c.objects[id] != nil {
		return protocol.Errorf(protocol.InvalidHandle, "the handle %#x is taken", id)
	} else if len(c.objects) >= maxObjects {
		return protocol.Errorf(protocol.OutOfMemory, "a process can have %d handles on a GPU server", maxObjects)
	}
	o, err := create()
	if err == nil {
		c.objects[id] = o
	}
	return err
}

func lookUp[T object](c *client, id protocol.ID) (T, error) {
	o, ok := c.objects[id].(T)
	if !ok {
		return o, protocol.Errorf(protocol.InvalidHandle, "the handle %#x is of another kind, or has been destroyed", id)
	}
	return o, nil
}

func (c *client) destroy(id protocol.ID) error {
	o, err := lookUp[object](c, id)
	switch o.(type) {
	case *module, *reservation:
		err = c.checkUnused(func(e protocol.Entry) bool { return e.Owner == id })
	}
	if err == nil {
		delete(c.objects, id)
		o.destroy()
	}
	return err
}

// cleanUp drops the calls that wait, lets the GPU finish those that it has, and frees everything.
func (c *client) cleanUp() {
	c.gone.Store(true)
	for _, m := range keys(&c.mu, c.memberships) {
		m.group.noteLoss()
		m.release()
	}
	for _, s := range keys(&c.mu, c.streams) {
		s.letGo()
	}
	for id, o := range c.objects {
		if _, ok := o.(*stream); ok {
			_ = c.destroy(id)
		}
	}
	c.running.Wait()
	c.libraries.close()
	for id := range c.objects {
		_ = c.destroy(id)
	}
	for _, e := range c.memory.Remove(0) {
		_ = c.freeEntry(e) // it fails only after a fault, when nothing can be allocated either
	}
	c.worker.keepStaging(c.staging)
}
