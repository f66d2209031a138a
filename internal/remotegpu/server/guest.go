package server

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A guest is a client, as its worker sees it. It can name only what it has made itself.
//
// One goroutine reads its calls, checks them, and alone uses the tables. It carries a call out at once, unless the
// call's stream is waiting; see [stream].
type guest struct {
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

	mu          sync.Mutex // also guards all marks
	streams     map[*stream]bool
	memberships map[*membership]bool
}

// An object is what an ID names.
type object interface{ destroy() }

const (
	maxObjects = 1 << 20
	// linger is how long a guest's next call is polled for: more than a round trip within a data centre.
	linger = 2 * time.Millisecond
	// whileWorking is how long the end of work on the GPU is polled for.
	whileWorking = 20 * time.Millisecond
)

// serve carries out a client's calls until it has gone, and then frees what it held.
func (w *worker) serve(conn *protocol.Conn, timeout time.Duration) {
	g := &guest{worker: w, conn: conn, timeout: timeout, objects: map[protocol.ID]object{}, streams: map[*stream]bool{}, memberships: map[*membership]bool{}}
	w.mu.Lock()
	w.guests[g] = true
	w.mu.Unlock()
	g.running.Go(func() {
		g.beat()
		w.leave(g) // from here, since the reader and the clean-up may wait for a kernel without end
	})
	if welcome, err := w.welcome(); err != nil {
		conn.Send(protocol.WelcomeTicket, g.answerFor(err), nil)
	} else {
		conn.Send(0, welcome, nil)
		if err := g.readCalls(); errors.Is(err, wire.ErrMalformed) {
			g.dismiss("its calls make no sense: %v", err)
		}
	}
	conn.Close()
	g.cleanUp()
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

func (g *guest) readCalls() error {
	for {
		f, err := g.conn.Receive()
		if err != nil {
			return err
		} else if _, idle := f.Message.(*protocol.Beat); idle {
			continue
		}
		g.conn.Expect(linger)
		g.unread = f.Payload
		values, err := g.call(f)
		switch {
		case errors.Is(err, wire.ErrMalformed):
			return err
		case err == errAnswersLater:
		case err != nil || f.Ticket != 0:
			g.conn.Send(f.Ticket, g.answerFor(err, values...), nil)
		}
		if err := g.conn.SkipPayload(g.unread); err != nil {
			return err
		}
		if !g.awaitRoom() {
			return nil
		}
	}
}

var errAnswersLater = errors.New("the call's stream answers it")

func (g *guest) call(f protocol.Frame) (values []uint64, err error) {
	switch m := f.Message.(type) {
	case *protocol.Alloc:
		return g.alloc(m)
	case *protocol.Free:
		return nil, g.free(m)
	case *protocol.Memory:
		return g.measureMemory(m)
	case *protocol.Reach:
		return nil, g.reach(m)
	case *protocol.NewStream:
		return nil, g.newStream(m)
	case *protocol.NewEvent:
		return nil, g.newEvent(m)
	case *protocol.Elapsed:
		return g.elapsed(m)
	case *protocol.Destroy:
		return nil, g.destroy(m.ID)
	case *protocol.Image:
		return nil, g.extendImage()
	case *protocol.Load:
		return nil, g.load(m)
	case *protocol.Function:
		return g.findFunction(m)
	case *protocol.Global:
		return g.findGlobal(m)
	case *protocol.Attribute:
		return g.attribute(m)
	case *protocol.Occupancy:
		return g.occupancy(m)
	case *protocol.Join:
		return nil, g.join(m)
	case *protocol.Cancel:
		return nil, g.cancel(m)
	case *protocol.Release:
		return nil, g.release(m)
	case *protocol.Launch:
		return nil, g.launch(m)
	case *protocol.Copy:
		return nil, g.copy(m)
	case *protocol.Fill:
		return nil, g.fill(m)
	case *protocol.Upload:
		return nil, g.upload(m)
	case *protocol.Download:
		return nil, g.download(m, f.Ticket)
	case *protocol.Record:
		return nil, g.record(m)
	case *protocol.Wait:
		return nil, g.wait(m)
	case *protocol.Fence:
		return nil, g.fence(m, f.Ticket)
	case *protocol.Meet:
		return nil, g.meet(m)
	case *protocol.Library:
		return nil, g.callLibrary(m, f.Ticket)
	}
	return nil, fmt.Errorf("%w: a client does not send %T", wire.ErrMalformed, f.Message)
}

// readPayload fills b with what is next of the latest payload.
func (g *guest) readPayload(b []byte) error {
	g.unread -= len(b)
	err := g.conn.ReadPayload(b)
	if err != nil {
		g.conn.Close() // so that the next Receive does not take the rest for a frame
	}
	return err
}

// answerFor describes the outcome of a call.
func (g *guest) answerFor(err error, values ...uint64) *protocol.Answer {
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
		g.worker.output.sendTo(g.conn)
		g.worker.noteFault(a)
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
func (g *guest) add(id protocol.ID, create func() (object, error)) error {
	if id == 0 || g.objects[id] != nil {
		return protocol.Errorf(protocol.InvalidHandle, "the handle %#x is taken", id)
	} else if len(g.objects) >= maxObjects {
		return protocol.Errorf(protocol.OutOfMemory, "a process can have %d handles on a GPU server", maxObjects)
	}
	o, err := create()
	if err == nil {
		g.objects[id] = o
	}
	return err
}

func lookUp[T object](g *guest, id protocol.ID) (T, error) {
	o, ok := g.objects[id].(T)
	if !ok {
		return o, protocol.Errorf(protocol.InvalidHandle, "the handle %#x is of another kind, or has been destroyed", id)
	}
	return o, nil
}

func (g *guest) destroy(id protocol.ID) error {
	o, err := lookUp[object](g, id)
	if _, ok := o.(*module); ok {
		err = g.checkUnused(func(e protocol.Entry) bool { return e.Module == id })
	}
	if err == nil {
		delete(g.objects, id)
		o.destroy()
	}
	return err
}

// cleanUp drops the calls that wait, lets the GPU finish those that it has, and frees everything.
func (g *guest) cleanUp() {
	g.gone.Store(true)
	for _, m := range keys(&g.mu, g.memberships) {
		m.group.desert()
	}
	for _, s := range keys(&g.mu, g.streams) {
		s.letGo()
	}
	for id, o := range g.objects {
		if _, ok := o.(*stream); ok {
			_ = g.destroy(id)
		}
	}
	g.running.Wait()
	g.libraries.close()
	for id := range g.objects {
		_ = g.destroy(id)
	}
	for _, e := range g.memory.Remove(0) {
		_ = g.freeEntry(e) // it fails only after a fault, when nothing can be allocated either
	}
	g.worker.keepStaging(g.staging)
}
