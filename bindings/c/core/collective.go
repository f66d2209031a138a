//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

// A collective is a tutti_call, with nothing left in its caller's memory but the buffers.
type collective struct {
	operation            C.tutti_operation
	op                   tutti.Op
	root                 int
	place                place
	dst, src, factor     buffer.View
	dstCounts, srcCounts []int
}

var errNested = refuse("a collective cannot be made by a handler that has interrupted another")

//export core_collective
func core_collective(self *C.caller, handle C.tutti_comm, call *C.tutti_call, started *C.tutti_pending) C.int {
	return withComm(self, handle, func(c *comm) error {
		unset(started)
		if call == nil {
			return errNull("call")
		}
		var k collective
		if err := k.read(call, c.Rank(), c.Size()); err != nil {
			return err
		}
		if started == nil && c.queued.Load() == 0 && c.turn.TryLock() {
			defer c.turn.Unlock()
			c.holder.Store(self)
			defer c.holder.Store(nil)
			return c.run(self, &k)
		}
		if c.holder.Load() == self {
			return errNested
		}
		own, release := k, hold(k.dst, k.src, k.factor)
		r := c.enqueue(func() error {
			defer release()
			return c.run(nil, &own)
		})
		if started == nil {
			return r.finish(self, c.Abort)
		}
		*started = requests.add(r)
		return nil
	})
}

// enqueue runs fn, on another goroutine, after the collectives that have been made so far.
func (c *comm) enqueue(fn func() error) *request {
	r := newRequest()
	c.queued.Add(1)
	c.inner().Enqueue(func() {
		r.run(func() error {
			defer c.queued.Add(-1)
			c.turn.Lock()
			defer c.turn.Unlock()
			return fn()
		})
	})
	return r
}

// supervisor returns the context for a call at a place, and what must follow the call. On a GPU the time limit also
// holds for the stream, and is a deadline for the waits that consult nobody.
func (c *comm) supervisor(self *C.caller, at place) (context.Context, context.CancelFunc) {
	s := &supervisor{Context: context.Background(), self: self, timeout: c.limit()}
	release := func() {}
	if at.onGPU() {
		at.stream.Limit(c.inner(), s.timeout)
	}
	if at.onGPU() && s.timeout > 0 {
		s.Context, release = context.WithTimeout(s.Context, s.timeout)
	}
	return s, release
}

func (k *collective) read(call *C.tutti_call, rank, size int) (err error) {
	*k = collective{operation: call.operation, op: tutti.Op(min(call.op, 255)), root: int(call.root)}
	blocks := uint64(size)
	dstBlocks, srcBlocks := uint64(1), uint64(1)
	rooted := uint64(0)
	if k.root == rank {
		rooted = 1
	}
	switch k.operation {
	case C.TUTTI_BARRIER:
		return nil
	case C.TUTTI_ALL_REDUCE:
	case C.TUTTI_REDUCE:
		dstBlocks = rooted
	case C.TUTTI_BROADCAST:
		srcBlocks = rooted
	case C.TUTTI_REDUCE_SCATTER:
		srcBlocks = blocks
	case C.TUTTI_SCATTER:
		srcBlocks = rooted * blocks
	case C.TUTTI_ALL_GATHER:
		dstBlocks = blocks
	case C.TUTTI_GATHER:
		dstBlocks = rooted * blocks
	case C.TUTTI_ALL_TO_ALL:
		dstBlocks, srcBlocks = blocks, blocks
	default:
		return refuse("the operation is %d, which is none of tutti_operation", call.operation)
	}
	if k.place, err = placeOf(&call.place); err != nil {
		return err
	}
	k.dstCounts, k.srcCounts = counts(call.dst_counts, size), counts(call.src_counts, size)
	if k.dst, err = k.place.view("dst", call.dst, length(call.count, dstBlocks, k.dstCounts), call._type); err != nil {
		return err
	}
	if k.src, err = k.place.view("src", call.src, length(call.count, srcBlocks, k.srcCounts), call._type); err != nil {
		return err
	}
	return k.readFactor(call)
}

func (k *collective) readFactor(call *C.tutti_call) (err error) {
	switch t := k.src.Type(); {
	case call.factor == nil:
	case k.operation > C.TUTTI_REDUCE_SCATTER:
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
func length(count C.size_t, blocks uint64, uneven []int) (total uint64) {
	if uneven == nil || blocks == 0 {
		return min(uint64(count), tooMany) * blocks
	}
	for _, n := range uneven {
		total += uint64(n)
	}
	return total
}

func (c *comm) run(self *C.caller, k *collective) (err error) {
	ctx, release := c.supervisor(self, k.place)
	defer release()
	defer k.place.shared.Queued()
	if k.factor.Len() > 0 && k.src.Len() > 0 {
		s := k.place.scratch()
		defer s.release()
		if k.src, err = s.multiply(k.src, k.factor); err != nil {
			return c.outcome(err)
		}
	}
	return c.outcome(k.call(ctx, c.Comm))
}

func (k *collective) call(ctx context.Context, c *tutti.Comm) error {
	dst, src := bridge.Buffer(k.dst), bridge.Buffer(k.src)
	if k.dstCounts != nil || k.srcCounts != nil {
		return k.callUneven(ctx, c, dst, src)
	}
	switch k.operation {
	case C.TUTTI_ALL_REDUCE:
		return c.AllReduce(ctx, dst, src, k.op)
	case C.TUTTI_REDUCE:
		return c.Reduce(ctx, dst, src, k.op, k.root)
	case C.TUTTI_REDUCE_SCATTER:
		return c.ReduceScatter(ctx, dst, src, k.op)
	case C.TUTTI_ALL_GATHER:
		return c.AllGather(ctx, dst, src)
	case C.TUTTI_ALL_TO_ALL:
		return c.AllToAll(ctx, dst, src)
	case C.TUTTI_GATHER:
		return c.Gather(ctx, dst, src, k.root)
	case C.TUTTI_SCATTER:
		return c.Scatter(ctx, dst, src, k.root)
	case C.TUTTI_BROADCAST:
		if k.src.Len() > 0 && k.src.Addr() != k.dst.Addr() {
			if err := k.place.copy(k.dst, k.src); err != nil {
				return err
			}
		}
		return c.Broadcast(ctx, dst, k.root)
	}
	return c.Barrier(ctx)
}

func (k *collective) callUneven(ctx context.Context, c *tutti.Comm, dst, src tutti.Buffer) error {
	switch k.operation {
	case C.TUTTI_REDUCE_SCATTER:
		return c.ReduceScatterV(ctx, dst, src, k.op, k.srcCounts)
	case C.TUTTI_ALL_GATHER:
		return c.AllGatherV(ctx, dst, src, k.dstCounts)
	case C.TUTTI_ALL_TO_ALL:
		return c.AllToAllV(ctx, dst, src, k.dstCounts, k.srcCounts)
	case C.TUTTI_GATHER:
		return c.GatherV(ctx, dst, src, k.dstCounts, k.root)
	case C.TUTTI_SCATTER:
		return c.ScatterV(ctx, dst, src, k.srcCounts, k.root)
	}
	return refuse("there are lists of counts, but the call's buffers have no blocks")
}

// tutti.h has the numbers of package elem.
var _ = [1]int{}[elem.LastType^C.TUTTI_FLOAT8_E5M2|elem.Type(elem.LastOp^C.TUTTI_XOR)]
