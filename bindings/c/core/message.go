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

// separate has what x both sends and overwrites sent from a copy, which lasts until release.
func (x exchange) separate() (release func(), err error) {
	var rooms []*scratch
	for i := 0; i < len(x.sends) && err == nil; i++ {
		m := &x.sends[i]
		if slices.ContainsFunc(x.recvs, func(r comm.Message) bool { return r.Buf.Overlaps(m.Buf) }) {
			rooms = append(rooms, x.place.scratch())
			m.Buf, err = rooms[len(rooms)-1].clone(m.Buf)
		}
	}
	return func() {
		for _, room := range rooms {
			room.release()
		}
	}, err
}

// exchange does x on this goroutine.
func (c *communicator) exchange(s *supervisor, x exchange) error {
	defer c.impose(s, x.place, c.limit())()
	done, err := cudart.Queue(x.place.shared)
	if err != nil {
		return err
	}
	defer done()
	release, err := x.separate()
	defer release()
	if err == nil {
		err = c.CheckExchange(x.recvs, x.sends)
	}
	if err != nil {
		return err
	}
	return c.Exchange(s, x.recvs, x.sends)
}

// startExchange begins one of host memory, which may stand for as long as the program likes.
func (c *communicator) startExchange(x exchange) *progress.Request {
	_, _ = x.separate() // on the host it cannot fail, and the copies are the garbage collector's
	return c.StartExchange(x.recvs, x.sends)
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
