//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/uniqueid"
	"github.com/tutti/tutti/internal/nccl"
	"github.com/tutti/tutti/internal/progress"
)

// A communicator is what a tutti_comm stands for.
type communicator struct {
	*comm.Comm
	timeout      atomic.Int64
	interrupting sync.Map // the threads whose handlers are running in the middle of one of its collectives
	parent       nccl.Parent

	mu      sync.Mutex
	latest  map[route]*progress.Request // the last queued exchange of each route that has one
	subsets map[string]uint64           // how often each list of ranks has been asked for
}

var comms = table[*communicator]{what: "communicator"}

func (c *communicator) interruptedOn(self *C.caller) bool {
	_, found := c.interrupting.Load(self)
	return found
}

func (c *communicator) limit() time.Duration { return time.Duration(c.timeout.Load()) }

// outcome marks the error of a call that has left c usable.
func (c *communicator) outcome(err error) error {
	if err != nil && c.Err() == nil && !errors.Is(err, errInterrupted) && !errors.Is(err, context.DeadlineExceeded) {
		return refusal{err}
	}
	return err
}

// withComm is guard for a function of a communicator.
func withComm(self *C.caller, handle C.tutti_comm, body func(*communicator) error) C.int {
	return guard(self, func() error {
		c, err := comms.get(handle)
		if err != nil {
			return err
		}
		if err = body(c); self.background != 0 {
			return err
		}
		return c.told(err)
	})
}

// told returns an error that is on its way to the program, and so lets the GPU streams that a failure holds go on.
func (c *communicator) told(err error) error {
	if err != nil && !errors.As(err, new(refusal)) {
		c.Acknowledge()
	}
	return err
}

// create hands out the communicator that open makes, if any.
func create(self *C.caller, out *C.tutti_comm, limit, inherited time.Duration, open func(context.Context) (*comm.Comm, error)) error {
	if out == nil {
		return errNull("the place for the new communicator")
	}
	*out = 0
	return supervise(self, limit, func(ctx context.Context) error {
		made, err := open(ctx)
		if made != nil {
			*out = adopt(made, inherited)
		}
		return err
	})
}

// adopt returns a handle for a communicator whose calls have a time limit.
func adopt(made *comm.Comm, limit time.Duration) C.tutti_comm {
	c := &communicator{Comm: made, latest: map[route]*progress.Request{}, subsets: map[string]uint64{}}
	c.timeout.Store(int64(limit))
	return comms.add(c)
}

//export core_join
func core_join(self *C.caller, out *C.tutti_comm) C.int {
	return guard(self, func() error {
		adoptEnvironment()
		config, err := job.FromEnv()
		if err != nil {
			return refusal{err}
		}
		return create(self, out, 0, 0, func(ctx context.Context) (*comm.Comm, error) {
			return comm.Join(ctx, config)
		})
	})
}

//export core_new_id
func core_new_id(self *C.caller, id *C.tutti_id) C.int {
	return guard(self, func() (err error) {
		if id == nil {
			return errNull("id")
		}
		adoptEnvironment()
		*(*uniqueid.ID)(unsafe.Pointer(id)), err = uniqueid.New()
		return err
	})
}

//export core_join_id
func core_join_id(self *C.caller, id *C.tutti_id, rank, size C.int, seconds C.double, out *C.tutti_comm) C.int {
	return guard(self, func() error {
		switch {
		case id == nil:
			return errNull("id")
		case rank < 0 || rank >= size:
			return refuse("there is no rank %d in a job of %d", rank, size)
		}
		adoptEnvironment()
		config, err := job.FromEnv(func(c *job.Config) { c.Rank, c.Size, c.Addr = int(rank), int(size), "" })
		if err = cmp.Or(err, checkTimeout(seconds)); err != nil {
			return refusal{err}
		}
		limit := duration(seconds)
		if limit == 0 {
			limit = 30 * time.Minute
		}
		return create(self, out, limit, 0, func(ctx context.Context) (*comm.Comm, error) {
			if err := (*uniqueid.ID)(unsafe.Pointer(id)).Resolve(ctx, &config); errors.Is(err, uniqueid.ErrInvalid) {
				return nil, refusal{err}
			} else if err != nil {
				return nil, err
			}
			return comm.Join(ctx, config)
		})
	})
}

//export core_describe
func core_describe(self *C.caller, handle C.tutti_comm, info *C.tutti_info) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if info == nil {
			return errNull("info")
		}
		*info = C.tutti_info{C.int(c.Rank()), C.int(c.Size()), C.int(c.LocalRank()), C.int(c.LocalSize())}
		return nil
	})
}

//export core_check
func core_check(self *C.caller, handle C.tutti_comm) C.int {
	return withComm(self, handle, func(c *communicator) error { return c.Err() })
}

//export core_private_peek
func core_private_peek(self *C.caller, handle C.tutti_comm) C.int {
	return guard(self, func() error {
		c, err := comms.get(handle)
		if err != nil {
			return err
		}
		return c.Err()
	})
}

//export core_set_call_timeout
func core_set_call_timeout(self *C.caller, handle C.tutti_comm, seconds C.double) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if err := checkTimeout(seconds); err != nil {
			return err
		}
		c.timeout.Store(int64(duration(seconds)))
		return nil
	})
}

//export core_split
func core_split(self *C.caller, handle C.tutti_comm, color, key C.int, out *C.tutti_comm) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if c.interruptedOn(self) {
			return errNested
		}
		return create(self, out, c.limit(), c.limit(), func(ctx context.Context) (part *comm.Comm, err error) {
			err = c.InTurn(ctx, func() (err error) {
				part, err = c.Split(ctx, int(color), int(key))
				return err
			})
			return part, err
		})
	})
}

//export core_subset
func core_subset(self *C.caller, handle C.tutti_comm, list *C.int, count C.int, out *C.tutti_comm) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if list == nil || count < 1 || int(count) > c.Size() {
			return refuse("a subset needs a list of 1 to %d ranks", c.Size())
		}
		ranks, listed := make([]int, count), make([]bool, c.Size())
		for i, rank := range unsafe.Slice(list, count) {
			if rank < 0 || int(rank) >= c.Size() || listed[rank] {
				return refuse("the subset has rank %d; it may have each of 0 to %d once", rank, c.Size()-1)
			}
			ranks[i], listed[rank] = int(rank), true
		}
		if !slices.Contains(ranks, c.Rank()) {
			return refuse("rank %d is not in the subset; only those that are may ask for it", c.Rank())
		}
		return create(self, out, c.limit(), c.limit(), func(ctx context.Context) (*comm.Comm, error) {
			return c.Subset(ctx, c.countSubset(ranks), ranks)
		})
	})
}

func (c *communicator) countSubset(ranks []int) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	name := fmt.Sprint(ranks)
	c.subsets[name]++
	return c.subsets[name]
}

//export core_shrink
func core_shrink(self *C.caller, handle C.tutti_comm, out *C.tutti_comm) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if c.interruptedOn(self) {
			return errNested
		}
		err := create(self, out, c.limit(), c.limit(), c.Shrink)
		if err == nil {
			_, err = comms.take(handle)
		}
		return err
	})
}

//export core_grow
func core_grow(self *C.caller, handle C.tutti_comm, out *C.tutti_comm) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if c.interruptedOn(self) {
			return errNested
		}
		err := create(self, out, c.limit(), c.limit(), func(ctx context.Context) (*comm.Comm, error) {
			if err := c.InTurn(ctx, func() error { return nil }); err != nil { // Grow closes c, which waits for its queue
				return nil, err
			}
			next, err := c.Grow(ctx)
			if next == c.Comm {
				return nil, nil
			}
			return next, err
		})
		if err == nil && *out == 0 {
			*out = handle
		} else if err == nil {
			_, err = comms.take(handle)
		}
		return c.outcome(err)
	})
}

//export core_abort
func core_abort(self *C.caller, handle C.tutti_comm, reason *C.char) C.int {
	return withComm(self, handle, func(c *communicator) error {
		if reason == nil {
			c.Abort(errors.New("aborted"))
		} else {
			c.Abort(errors.New(C.GoString(reason)))
		}
		c.Acknowledge()
		return nil
	})
}

//export core_close
func core_close(self *C.caller, handle C.tutti_comm) C.int {
	return guard(self, func() error {
		if handle == 0 {
			return nil
		}
		c, err := comms.take(handle)
		if err != nil {
			return err
		}
		c.parent.Close()
		if c.interruptedOn(self) { // waiting for the call, or for those behind it, would be waiting for this thread
			c.Abort(errors.New("closed by a handler that had interrupted a collective"))
			go c.Close()
			return nil
		}
		return supervise(self, c.limit(), func(ctx context.Context) error {
			defer context.AfterFunc(ctx, func() { c.Abort(context.Cause(ctx)) })()
			c.awaitQueuedSends()
			return c.Close()
		})
	})
}
