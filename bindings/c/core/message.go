//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"context"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/cudart"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/progress"
)

// An exchange is messages that proceed side by side.
type exchange struct {
	place        place
	recvs, sends []comm.Message
}

//export core_exchange
func core_exchange(self *C.caller, handle C.tutti_comm, list *C.tutti_message, count C.size_t, at *C.tutti_place, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *communicator) error {
		unset(started)
		if list == nil && count > 0 {
			return errNull("messages")
		} else if count > math.MaxInt32 {
			return refuse("there would be %d messages; is the count negative?", count)
		}
		x, err := c.readExchange(unsafe.Slice(list, count), at)
		if err != nil {
			return err
		}
		s := &supervisor{Context: context.Background(), self: self}
		if self.background != 0 {
			s.Context = stream.Background
		}
		switch follows := c.follows(x); {
		case started != nil && (follows || x.place.onGPU()):
			*started = requests.add(request{c.queue(x), c, true})
		case started != nil:
			*started = requests.add(request{c.startExchange(x), c, true})
		case follows:
			r := c.queue(x)
			s.timeout = c.limit()
			if done, _ := r.WaitContext(s); !done {
				c.Abort(s.Err())
			}
			err = r.Wait()
		default:
			err = c.exchange(s, x)
		}
		return c.outcome(err)
	})
}

func (c *communicator) readExchange(messages []C.tutti_message, at *C.tutti_place) (x exchange, err error) {
	if x.place, err = placeOf(at); err != nil {
		return x, err
	}
	for _, m := range messages {
		v, err := x.place.view("a message's buf", m.buf, uint64(m.count), m._type)
		if err != nil {
			return x, err
		}
		own := comm.Message{Buf: v, Peer: int(m.peer), Tag: int(m.tag)}
		if err := c.CheckMessage(&own, "peer"); err != nil {
			return x, refuse("a message's %w", err)
		}
		if m.is_send != 0 {
			x.sends = append(x.sends, own)
		} else {
			x.recvs = append(x.recvs, own)
		}
	}
	return x, nil
}

// A delivery is a message that has been received in scratch memory.
type delivery struct{ dst, src buffer.View }

// separate moves into room what overlaps: a message is sent from a copy if x overwrites it, and of two that x receives
// into one buffer, the later is delivered afterwards.
func (x exchange) separate(room *scratch) (late []delivery, err error) {
	overwritten := func(v buffer.View, by []comm.Message) bool {
		return slices.ContainsFunc(by, func(r comm.Message) bool { return r.Buf.Overlaps(v) })
	}
	for i := 0; i < len(x.sends) && err == nil; i++ {
		if m := &x.sends[i]; overwritten(m.Buf, x.recvs) {
			m.Buf, err = room.clone(m.Buf)
		}
	}
	for i := len(x.recvs) - 1; i > 0 && err == nil; i-- {
		if m, dst := &x.recvs[i], x.recvs[i].Buf; overwritten(dst, x.recvs[:i]) {
			m.Buf, err = room.like(dst)
			late = append(late, delivery{dst, m.Buf})
		}
	}
	return late, err
}

func (x exchange) deliver(late []delivery) error {
	for _, d := range slices.Backward(late) {
		if err := x.place.copy(d.dst, d.src); err != nil {
			return err
		}
	}
	return nil
}

// exchange does x on this goroutine.
func (c *communicator) exchange(s *supervisor, x exchange) error {
	defer c.impose(s, x.place, c.limit())()
	done, err := cudart.Queue(x.place.shared)
	if err != nil {
		return err
	}
	defer done()
	room := scratch{place: x.place, comm: c.Comm}
	defer room.release()
	late, err := x.separate(&room)
	if err == nil {
		err = c.CheckExchange(x.recvs, x.sends)
	}
	if err == nil {
		err = c.Exchange(s, x.recvs, x.sends)
	}
	if err != nil {
		return err
	}
	return x.deliver(late)
}

// startExchange begins one of host memory, which may stand for as long as the program likes.
func (c *communicator) startExchange(x exchange) *progress.Request {
	late, _ := x.separate(&scratch{}) // on the host it cannot fail, and the copies are the garbage collector's
	r, e := c.StartExchange(x.recvs, x.sends), c.Engine()
	if len(late) == 0 {
		return r
	}
	var views []buffer.View
	for _, d := range late {
		views = append(views, d.dst)
	}
	release := hold(views...)
	e.Lock()
	defer e.Unlock()
	return e.Go(func() error {
		defer release()
		if err := r.Wait(); err != nil {
			return err
		}
		return x.deliver(late)
	}, r)
}

// A route is a sequence of messages that are matched in order.
type route struct {
	peer, tag int
	send      bool
}

// routes returns those of x. A receive also comes after any from anySource that is queued with its tag. It needs c.mu.
func (c *communicator) routes(x exchange) (routes []route) {
	for i, m := range slices.Concat(x.recvs, x.sends) {
		routes = append(routes, route{m.Peer, m.Tag, i >= len(x.recvs)})
		if open := (route{peer: anySource, tag: m.Tag}); i < len(x.recvs) && c.latest[open] != nil {
			routes = append(routes, open)
		}
	}
	return routes
}

// follows reports whether x has to wait for an exchange that is queued.
func (c *communicator) follows(x exchange) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.latest) > 0 && slices.ContainsFunc(c.routes(x), func(r route) bool { return c.latest[r] != nil })
}

// queue starts x as a function, since handing messages to a GPU may wait for their peers. Later messages of its routes
// have to wait for that.
func (c *communicator) queue(x exchange) *progress.Request {
	var views []buffer.View
	for _, m := range slices.Concat(x.recvs, x.sends) {
		views = append(views, m.Buf)
	}
	c.mu.Lock()
	routes := c.routes(x)
	c.mu.Unlock()
	var begun *progress.Request
	turn := c.inOrder(routes, hold(views...), func() error {
		if x.place.onGPU() {
			return protect(func() error { return c.exchange(&supervisor{Context: context.Background()}, x) })
		}
		begun = c.startExchange(x)
		return nil
	})
	if x.place.onGPU() {
		return turn
	}
	return c.After(func() error { return begun.Wait() }, turn)
}

// inOrder runs fn, and then release, after what has been queued on some routes.
func (c *communicator) inOrder(routes []route, release func(), fn func() error) (turn *progress.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var earlier []*progress.Request
	for _, way := range routes {
		earlier = append(earlier, c.latest[way])
	}
	turn = c.After(func() error {
		defer release()
		err := fn()
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, way := range routes {
			if c.latest[way] == turn {
				delete(c.latest, way)
			}
		}
		return err
	}, earlier...)
	for _, way := range routes {
		c.latest[way] = turn
	}
	return turn
}

// awaitQueuedSends waits until the engine, or a GPU, has them.
func (c *communicator) awaitQueuedSends() {
	var sends []*progress.Request
	c.mu.Lock()
	for way, r := range c.latest {
		if way.send {
			sends = append(sends, r)
		}
	}
	c.mu.Unlock()
	for _, r := range sends {
		_ = r.Wait() // that is for whoever started it
	}
}

//export core_probe
func core_probe(self *C.caller, handle C.tutti_comm, tag C.int, out *C.int) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if out == nil {
			return errNull("rank")
		} else if tag < 0 {
			return refuse("the tag is %d, but must not be negative", tag)
		}
		return supervise(self, c.limit(), func(ctx context.Context) error {
			rank, err := c.probe(ctx, int(tag))
			*out = C.int(rank)
			return err
		})
	})
}

// probe waits until some rank has sent a message with a tag that no receive has asked for.
func (c *communicator) probe(ctx context.Context, tag int) (rank int, err error) {
	for start := time.Now(); ctx.Err() == nil; time.Sleep(min(time.Since(start)/8, 2*time.Millisecond)) {
		if rank, err := c.Probe(tag); rank >= 0 || err != nil {
			return rank, err
		}
	}
	return -1, timeoutError(c.limit())
}
