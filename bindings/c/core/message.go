//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
)

// A route is a sequence of messages that are matched in order.
type route struct {
	peer, tag int
	send      bool
}

// An exchange is messages that proceed side by side.
type exchange struct {
	place        place
	recvs, sends []tutti.Message
}

//export core_exchange
func core_exchange(self *C.caller, handle C.tutti_comm, list *C.tutti_message, count C.size_t, at *C.tutti_place, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *comm) error {
		unset(started)
		if list == nil && count > 0 {
			return errNull("messages")
		} else if count > math.MaxInt32 {
			return refuse("there would be %d messages; is the count negative?", count)
		}
		x, err := readExchange(unsafe.Slice(list, count), at, c.Size())
		switch {
		case err != nil:
			return err
		case started != nil:
			*started = requests.add(c.start(x))
			return nil
		case c.follows(x):
			if limit := c.limit(); limit > 0 {
				defer time.AfterFunc(limit, func() { c.Abort(timeoutError(limit)) }).Stop()
			}
			return c.start(x).finish(self, c.Abort)
		}
		return c.exchange(self, x)
	})
}

func readExchange(messages []C.tutti_message, at *C.tutti_place, size int) (x exchange, err error) {
	if x.place, err = placeOf(at); err != nil {
		return x, err
	}
	for _, m := range messages {
		v, err := x.place.view("a message's buf", m.buf, uint64(m.count), m._type)
		switch {
		case err != nil:
			return x, err
		case m.peer < 0 || int(m.peer) >= size:
			return x, refuse("a message's peer is %d, but the ranks are 0 to %d", m.peer, size-1)
		case m.tag < 0:
			return x, refuse("a message's tag is %d, but must not be negative", m.tag)
		}
		list := &x.recvs
		if m.is_send != 0 {
			list = &x.sends
		}
		*list = append(*list, tutti.Message{Buf: bridge.Buffer(v), Peer: int(m.peer), Tag: int(m.tag)})
	}
	return x, nil
}

func (x exchange) routes() (routes []route) {
	for i, m := range slices.Concat(x.recvs, x.sends) {
		routes = append(routes, route{m.Peer, m.Tag, i >= len(x.recvs)})
	}
	return routes
}

// overwrites reports whether x receives into what m sends.
func (x exchange) overwrites(m tutti.Message) bool {
	return slices.ContainsFunc(x.recvs, func(r tutti.Message) bool { return bridge.View(r.Buf).Overlaps(bridge.View(m.Buf)) })
}

// parts splits x as far as it can be, so that no message waits for an earlier one of another route. On a stream
// they would be ordered anyway.
func (x exchange) parts() (parts []exchange) {
	if x.place.onGPU() || slices.ContainsFunc(x.sends, x.overwrites) {
		return []exchange{x}
	}
	for i := range x.recvs {
		parts = append(parts, exchange{recvs: x.recvs[i : i+1]})
	}
	for i := range x.sends {
		parts = append(parts, exchange{sends: x.sends[i : i+1]})
	}
	return parts
}

// follows reports whether x has to wait for messages that were started before it.
func (c *comm) follows(x exchange) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.latest) > 0 && slices.ContainsFunc(x.routes(), func(r route) bool { return c.latest[r] != nil })
}

func (c *comm) start(x exchange) *request {
	var parts []*request
	for _, part := range x.parts() {
		parts = append(parts, c.startPart(part))
	}
	if len(parts) == 1 {
		return parts[0]
	}
	all := newRequest()
	go all.run(func() (err error) {
		for _, r := range parts {
			<-r.done
			err = cmp.Or(err, r.err)
		}
		return err
	})
	return all
}

// startPart runs x when the earlier messages of its routes have finished.
func (c *comm) startPart(x exchange) *request {
	r, routes := newRequest(), x.routes()
	var earlier []*request
	c.mu.Lock()
	for _, way := range routes {
		if last := c.latest[way]; last != nil && last != r {
			earlier = append(earlier, last)
		}
		c.latest[way] = r
	}
	c.mu.Unlock()
	var views []buffer.View
	for _, m := range slices.Concat(x.recvs, x.sends) {
		views = append(views, bridge.View(m.Buf))
	}
	release := hold(views...)
	go r.run(func() error {
		defer release()
		defer c.leave(r, routes)
		for _, last := range earlier {
			<-last.done
		}
		return c.exchange(nil, x)
	})
	return r
}

func (c *comm) leave(r *request, routes []route) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, way := range routes {
		if c.latest[way] == r {
			delete(c.latest, way)
		}
	}
}

// awaitSends waits for the sends that have been started.
func (c *comm) awaitSends() {
	var sends []*request
	c.mu.Lock()
	for way, r := range c.latest {
		if way.send {
			sends = append(sends, r)
		}
	}
	c.mu.Unlock()
	for _, r := range sends {
		<-r.done
	}
}

// exchange does x. What it both sends and overwrites is sent from a copy.
func (c *comm) exchange(self *C.caller, x exchange) error {
	ctx, release := c.supervisor(self, x.place)
	defer release()
	defer x.place.shared.Queued()
	if self == nil && !x.place.onGPU() {
		ctx = context.Background() // a message that was only started may stand for as long as the program likes
	}
	for i, m := range x.sends {
		if x.overwrites(m) {
			s := x.place.scratch()
			defer s.release()
			kept, err := s.clone(bridge.View(m.Buf))
			if err != nil {
				return c.outcome(err)
			}
			x.sends[i].Buf = bridge.Buffer(kept)
		}
	}
	return c.outcome(c.Exchange(ctx, x.recvs, x.sends))
}

//export core_probe
func core_probe(self *C.caller, handle C.tutti_comm, tag C.int, out *C.int) C.int {
	return withComm(self, handle, func(c *comm) error {
		if out == nil {
			return errNull("rank")
		} else if tag < 0 {
			return refuse("the tag is %d, but must not be negative", tag)
		}
		return supervise(self, c.limit(), func(ctx context.Context) error {
			for start := time.Now(); ctx.Err() == nil; time.Sleep(min(time.Since(start)/8, 2*time.Millisecond)) {
				if rank, err := c.inner().Probe(int(tag)); rank >= 0 || err != nil {
					*out = C.int(rank)
					return err
				}
			}
			return timeoutError(c.limit())
		})
	})
}
