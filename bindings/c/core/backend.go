//go:build cgo && linux

package main

// #include "backend.h"
// #include "caller.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/coll"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

//export core_private_collectives
func core_private_collectives(self *C.caller, handle C.tutti_comm, list *C.listed_call, count C.size_t, seconds C.double, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *communicator) error {
		unset(started)
		var one [1]collective
		calls := one[:]
		if count != 1 {
			calls = make([]collective, count)
		}
		for i, listed := range unsafe.Slice(list, count) {
			calls[i].limit = cmp.Or(duration(seconds), c.limit())
			if err := c.readCollective(&calls[i], &listed); err != nil {
				return err
			}
		}
		switch {
		case count == 0:
			return nil
		case c.interruptedOn(self):
			return errNested
		case started == nil && (calls[0].place.onGPU() || count == 1 && !calls[0].listed()):
			for i := range calls {
				if err := c.collective(self, &calls[i]); err != nil {
					return err
				}
			}
			return nil
		}
		r := c.startAll(calls)
		if started == nil {
			return c.finish(r, &supervisor{Context: context.Background(), self: self, comm: c})
		}
		if !r.Succeeded() {
			*started = requests.add(request{Request: r, comm: c})
		}
		return nil
	})
}

func (k *collective) listed() bool { return k.lists != comm.Lists{} }

// list returns the blocks at some addresses.
func (k *collective) list(addresses *unsafe.Pointer, call *C.tutti_call, counts []int, size int) (*coll.List, error) {
	if k.place.onGPU() {
		return nil, refuse("the blocks of a list have to be on the host")
	}
	blocks := make([][]byte, size)
	for i, address := range unsafe.Slice(addresses, size) {
		count := uint64(call.count)
		if counts != nil {
			count = uint64(counts[i])
		}
		v, err := k.place.view("a block", address, count, call._type)
		if err != nil {
			return nil, err
		}
		if blocks[i], k.Type = v.Bytes(), v.Type(); counts == nil {
			k.Count = v.Len()
		}
	}
	return coll.NewList(blocks), nil
}

// startAll queues calls, and returns the last request. If one fails, so do those after it.
func (c *communicator) startAll(calls []collective) (last *progress.Request) {
	first := &calls[0]
	unlike := func(k collective) bool {
		return k.Operation != plan.AllReduce || k.Type != first.Type || k.Op != first.Op || k.factor.Len() > 0 || k.place.onGPU()
	}
	if len(calls) > 1 && !slices.ContainsFunc(calls, unlike) {
		return c.startMany(calls)
	}
	for i := range calls {
		last = c.startCollective(&calls[i])
	}
	return last
}

// startMany queues all-reduces as one call, which packs the small ones.
func (c *communicator) startMany(calls []collective) *progress.Request {
	dst, src := make([]buffer.View, len(calls)), make([]buffer.View, len(calls))
	for i := range calls {
		dst[i], src[i] = calls[i].Dst, calls[i].Src
	}
	release, op, limit := hold(slices.Concat(dst, src)...), calls[0].Op, calls[0].limit
	return c.Go(func() error {
		defer release()
		return protect(func() error {
			return c.AllReduceMany(&supervisor{Context: context.Background(), timeout: limit}, dst, src, op)
		})
	})
}

// finish waits for r. If s gives up, c fails.
func (c *communicator) finish(r *progress.Request, s *supervisor) error {
	done, err := r.WaitContext(s)
	if !done {
		c.Abort(s.err)
		_ = r.Wait() // which only repeats the cause
	}
	return c.outcome(cmp.Or(s.err, err))
}

// anySource is the peer of a receive from whichever rank sends first.
const anySource = -1

//export core_private_recv_any
func core_private_recv_any(self *C.caller, handle C.tutti_comm, message *C.tutti_message, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *communicator) error {
		unset(started)
		own := *message
		own.peer = 0
		x, err := c.readExchange([]C.tutti_message{own}, nil)
		if err != nil {
			return err
		}
		m := &x.recvs[0]
		turn := c.inOrder([]route{{peer: anySource, tag: m.Tag}}, hold(m.Buf), func() (err error) {
			if m.Peer, err = c.probe(context.Background(), m.Tag); err != nil {
				return err
			}
			message.peer = C.int(m.Peer)
			return c.Exchange(context.Background(), x.recvs, nil)
		})
		*started = requests.add(request{Request: turn, comm: c, messages: true})
		return nil
	})
}

//export core_private_await
func core_private_await(self *C.caller, handle C.tutti_pending) C.int {
	return requests.await(self, handle, func(r request) error {
		s := &supervisor{Context: context.Background(), self: self}
		if r.messages {
			s.timeout = r.comm.limit()
		}
		done, err := r.WaitContext(s)
		switch {
		case errors.Is(s.err, errInterrupted):
			return s.err
		case done:
			return r.comm.outcome(err)
		}
		s.err = r.comm.unanswered(r.Request, s.timeout)
		return r.comm.finish(r.Request, s)
	})
}

// unanswered returns the error for messages that have been waited for in vain.
func (c *communicator) unanswered(r *progress.Request, limit time.Duration) error {
	if ranks := c.Awaited(r); len(ranks) > 0 {
		return fmt.Errorf("a message %w while waiting for %s", timeoutError(limit), fault.NameRanks(ranks))
	}
	return fmt.Errorf("a message %w", timeoutError(limit))
}
