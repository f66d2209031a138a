//go:build linux

package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
)

// torchTensors is how many sets of buffers take turns, as in torch_worker.py.
const torchTensors = 8

// asTorch makes in Go the calls and copies of one of torchCalls, on zeros. The backend's results are checked; these
// only show what it costs.
type asTorch struct {
	comm  *tutti.Comm
	calls [torchTensors]func(context.Context) error
}

func newAsTorch(c *tutti.Comm, o order) (*asTorch, error) {
	name, form, _ := strings.Cut(o.operation, "/")
	block := max(1, int(o.size)/4/c.Size())
	touched := func(blocks int) []float32 {
		data := make([]float32, blocks*block)
		clear(data) // or reading it would find the kernel's one page of zeros
		return data
	}
	// A functional call has a new output each time, for which the allocator returns the same memory.
	w, reused := &asTorch{comm: c}, touched(c.Size())
	for i := range w.calls {
		in, out := touched(c.Size()), reused
		if form != "functional" {
			out = touched(c.Size())
		}
		src, dst := tutti.Of(in), tutti.Of(out)
		calls := map[string]func(context.Context) error{
			"all_reduce": func(ctx context.Context) error {
				if form == "functional" {
					copy(out, in)
				}
				return c.AllReduce(ctx, dst, dst, tutti.Sum)
			},
			"all_gather": func(ctx context.Context) error { return c.AllGather(ctx, dst, tutti.Of(in[:block])) },
			"reduce_scatter_tensor": func(ctx context.Context) error {
				return c.ReduceScatter(ctx, tutti.Of(out[:block]), src, tutti.Sum)
			},
			"all_to_all_single": func(ctx context.Context) error { return c.AllToAll(ctx, dst, src) },
			"batch_isend_irecv": func(ctx context.Context) error {
				before, after := (c.Rank()+c.Size()-1)%c.Size(), (c.Rank()+1)%c.Size()
				return c.Exchange(ctx, []tutti.Message{{Buf: dst, Peer: before}}, []tutti.Message{{Buf: src, Peer: after}})
			},
		}
		if w.calls[i] = calls[strings.TrimSuffix(name, "_into_tensor")]; w.calls[i] == nil {
			return nil, fmt.Errorf("PyTorch has no call %s", name)
		}
	}
	return w, nil
}

func (w *asTorch) Batch(ctx context.Context, calls int) (b bench.Batch, err error) {
	for range 2 { // the first warms up
		err = w.comm.Barrier(ctx)
		start := time.Now()
		for i := 0; i < calls && err == nil; i++ {
			err = w.calls[i%torchTensors](ctx)
		}
		b.Timed = time.Since(start)
	}
	b.Wall = b.Timed
	return b, err
}

func (w *asTorch) Close() error { return nil }
