//go:build cgo && linux

package main

// #include "backend.h"
// #include "caller.h"
import "C"

import (
	"context"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/cudart"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A collective is a tutti_call, with nothing left in its caller's memory but the buffers.
type collective struct {
	comm.Call
	lists  comm.Lists
	limit  time.Duration
	place  place
	factor buffer.View
	origin buffer.View // what the root of a broadcast copies to Dst first
}

var operations = [...]plan.Operation{
	C.TUTTI_ALL_REDUCE: plan.AllReduce, C.TUTTI_REDUCE: plan.Reduce, C.TUTTI_REDUCE_SCATTER: plan.ReduceScatter,
	C.TUTTI_ALL_GATHER: plan.AllGather, C.TUTTI_ALL_TO_ALL: plan.AllToAll, C.TUTTI_GATHER: plan.Gather,
	C.TUTTI_SCATTER: plan.Scatter, C.TUTTI_BROADCAST: plan.Broadcast, C.TUTTI_BARRIER: plan.Barrier,
}

var errNested = refuse("a collective cannot be made by a handler that has interrupted another")

//export core_collective
func core_collective(self *C.caller, handle C.tutti_comm, call *C.tutti_call, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *communicator) error {
		unset(started)
		if call == nil {
			return errNull("call")
		}
		k := collective{limit: c.limit()}
		switch err := c.readCollective(&k, &C.listed_call{call: *call}); {
		case err != nil:
			return err
		case c.interruptedOn(self):
			return errNested
		case started != nil:
			*started = requests.add(request{Request: c.startCollective(&k), comm: c})
			return nil
		}
		return c.collective(self, &k)
	})
}

// readCollective fills in k, or refuses the call.
func (c *communicator) readCollective(k *collective, call *C.listed_call) error {
	err := k.read(call, c.Rank(), c.Size())
	if err != nil {
		return err
	}
	if k.listed() {
		err = c.CheckListed(&k.Call, k.lists)
	} else {
		err = c.Check(&k.Call)
	}
	if err != nil {
		return refusal{err}
	}
	return nil
}

// collective makes a call that has no lists, on this goroutine.
func (c *communicator) collective(self *C.caller, k *collective) error {
	defer hold(k.Dst, k.Src, k.origin)()
	turn := &supervisor{Context: context.Background(), self: self, comm: c}
	err := c.InTurn(turn, func() error { return c.run(turn, k) })
	if err == nil && turn.err == errInterrupted { // just as it finished
		return turn.err
	}
	return c.outcome(err)
}

// startCollective queues a call. One that needs more than the engine is a function.
func (c *communicator) startCollective(k *collective) *progress.Request {
	switch plain := !k.place.onGPU() && k.factor.Len() == 0 && k.origin.Len() == 0; {
	case plain && k.listed():
		return c.StartListed(limited(k.limit), &k.Call, k.lists)
	case plain:
		return c.Start(limited(k.limit), &k.Call)
	}
	own, release := *k, hold(k.Dst, k.Src, k.origin)
	return c.Go(func() error {
		defer release()
		return protect(func() error { return c.run(&supervisor{Context: context.Background()}, &own) })
	})
}

// run makes a call whose turn has come.
func (c *communicator) run(s *supervisor, k *collective) (err error) {
	defer c.impose(s, k.place, k.limit)()
	done, err := cudart.Queue(k.place.shared)
	if err != nil {
		return err
	}
	defer done()
	if k.listed() { // and has a factor
		k.Src = buffer.FromBytes(slices.Concat(k.lists.Src.Blocks...), k.Type)
	}
	if k.origin.Len() > 0 {
		err = k.place.copy(k.Dst, k.origin)
	} else if k.factor.Len() > 0 && k.place.onGPU() {
		k.Factor = new(k.factor)
	} else if k.factor.Len() > 0 && k.Src.Len() > 0 {
		k.Src, k.InPlace = multiply(k.Src, k.factor), false
	}
	if err != nil {
		return err
	}
	return c.Collective(s, &k.Call)
}

func (k *collective) read(listed *C.listed_call, rank, size int) (err error) {
	call := &listed.call
	if call.operation == 0 || int(call.operation) >= len(operations) {
		return refuse("the operation is %d, which is none of tutti_operation", call.operation)
	}
	o := operations[call.operation]
	if k.Operation = o; o == plan.Barrier {
		return nil
	}
	if o.Rooted() {
		k.Root = int(call.root)
	}
	if o.Reduces() {
		k.Op = elem.Op(min(call.op, 255))
	}
	if k.place, err = placeOf(&call.place); err != nil {
		return err
	}
	dstCounts, srcCounts := counts(call.dst_counts, size), counts(call.src_counts, size)
	dst, src := o.Extents(k.Root == rank)
	if listed.dst_blocks != nil {
		k.lists.Dst, err = k.list(listed.dst_blocks, call, dstCounts, size)
	} else {
		k.Dst, err = k.place.view("dst", call.dst, length(call.count, dst.Blocks(size), dstCounts), call._type)
	}
	if err != nil {
		return err
	}
	if listed.src_blocks != nil {
		k.lists.Src, err = k.list(listed.src_blocks, call, srcCounts, size)
	} else {
		k.Src, err = k.place.view("src", call.src, length(call.count, src.Blocks(size), srcCounts), call._type)
	}
	if err != nil {
		return err
	}
	if o == plan.Broadcast && k.Src.Addr() != k.Dst.Addr() {
		k.origin = k.Src
	}
	k.Uneven = dstCounts != nil || srcCounts != nil
	switch dst, src := o.Extents(true); {
	case !k.Uneven:
	case src == plan.AllBlocks && dst == plan.AllBlocks:
		k.Counts, k.RecvCounts = srcCounts, dstCounts
	case src == plan.AllBlocks:
		k.Counts = srcCounts
	case dst == plan.AllBlocks:
		k.Counts = dstCounts
	default:
		return refuse("there are lists of counts, but the call's buffers have no blocks")
	}
	return k.readFactor(call)
}

func (k *collective) readFactor(call *C.tutti_call) (err error) {
	switch t := max(k.Src.Type(), k.Type); {
	case call.factor == nil:
	case !k.Operation.Reduces():
		err = refuse("there is a factor, but the call reduces nothing")
	case call.factor_on_gpu == 0:
		k.factor = buffer.FromBytes(C.GoBytes(call.factor, C.int(t.Size())), t)
	case k.place.onGPU():
		k.factor, err = k.place.view("factor", call.factor, 1, call._type)
	default:
		err = refuse("the factor is on a GPU, but the buffers are on the host")
	}
	return err
}

func counts(list *C.size_t, size int) []int {
	if list == nil {
		return nil
	}
	own := make([]int, size)
	for i, n := range unsafe.Slice(list, size) {
		own[i] = int(min(n, tooMany))
	}
	return own
}

// length returns the elements of a buffer, or tooMany.
func length(count C.size_t, blocks int, uneven []int) (total uint64) {
	if uneven == nil || blocks == 0 {
		return min(uint64(count), tooMany) * uint64(blocks)
	}
	for _, n := range uneven {
		total += uint64(n)
	}
	return total
}

// tutti.h has the numbers of package elem.
var _ = [1]int{}[elem.LastType^C.TUTTI_FLOAT8_E5M2|elem.Type(elem.LastOp^C.TUTTI_XOR)]
