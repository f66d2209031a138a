package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/tutti/tutti"
)

// show runs fn on three ranks, and prints what each returns.
func show(fn func(ctx context.Context, c *tutti.Comm) (any, error)) {
	results := make([]any, 3)
	err := tutti.Local(context.Background(), 3, func(ctx context.Context, c *tutti.Comm) (err error) {
		results[c.Rank()], err = fn(ctx, c)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(results...)
}

func ExampleComm_AllReduce() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		s := []tutti.BFloat16{tutti.NewBFloat16(float32(c.Rank()))}
		return s, c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Avg)
	})
	// Output: [1] [1] [1]
}

func ExampleComm_AllReduceMany() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		weight, bias := []float32{1, 2}, []float32{3}
		grads := []tutti.Buffer{tutti.Of(weight), tutti.Of(bias)}
		return [][]float32{weight, bias}, c.AllReduceMany(ctx, grads, grads, tutti.Sum)
	})
	// Output: [[3 6] [9]] [[3 6] [9]] [[3 6] [9]]
}

func ExampleComm_Barrier() {
	arrived := make([]bool, 3)
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		arrived[c.Rank()] = true
		err := c.Barrier(ctx)
		return arrived[(c.Rank()+1)%3], err
	})
	// Output: true true true
}

func ExampleComm_Broadcast() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		s := []int{10 * c.Rank()}
		return s, c.Broadcast(ctx, tutti.Of(s), 2)
	})
	// Output: [20] [20] [20]
}

func ExampleComm_BroadcastBytes() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		var config []byte
		if c.Rank() == 0 {
			config = []byte("lr=0.1;")
		}
		config, err := c.BroadcastBytes(ctx, config, 0)
		return string(config), err
	})
	// Output: lr=0.1; lr=0.1; lr=0.1;
}

func ExampleComm_Reduce() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		most := []int{-1}
		return most, c.Reduce(ctx, tutti.Of(most), tutti.Of([]int{c.Rank()}), tutti.Max, 0)
	})
	// Output: [2] [-1] [-1]
}

func ExampleComm_ReduceScatter() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		share := make([]int, 1)
		return share, c.ReduceScatter(ctx, tutti.Of(share), tutti.Of([]int{1, 2, 3}), tutti.Sum)
	})
	// Output: [3] [6] [9]
}

func ExampleComm_AllGather() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		all := make([]int, 3)
		all[c.Rank()] = 10 + c.Rank()
		return all, c.AllGather(ctx, tutti.Of(all), tutti.Of(all[c.Rank():][:1])) // in place
	})
	// Output: [10 11 12] [10 11 12] [10 11 12]
}

func ExampleComm_AllGatherV() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		all, mine := make([]int, 3), []int{c.Rank(), c.Rank()}[:c.Rank()]
		return all, c.AllGatherV(ctx, tutti.Of(all), tutti.Of(mine), []int{0, 1, 2})
	})
	// Output: [1 2 2] [1 2 2] [1 2 2]
}

func ExampleComm_AllToAll() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		s := []int{10 * c.Rank(), 10*c.Rank() + 1, 10*c.Rank() + 2}
		return s, c.AllToAll(ctx, tutti.Of(s), tutti.Of(s))
	})
	// Output: [0 10 20] [1 11 21] [2 12 22]
}

// Each rank routes its tokens to experts. The ranks first tell each other how many to expect.
func ExampleComm_AllToAllV() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		tokens, srcCounts, dstCounts := []int{c.Rank(), 10 + c.Rank()}, []int{1, 0, 1}, make([]int, 3)
		if err := c.AllToAll(ctx, tutti.Of(dstCounts), tutti.Of(srcCounts)); err != nil {
			return nil, err
		}
		got := make([]int, dstCounts[0]+dstCounts[1]+dstCounts[2])
		return got, c.AllToAllV(ctx, tutti.Of(got), tutti.Of(tokens), dstCounts, srcCounts)
	})
	// Output: [0 1 2] [] [10 11 12]
}

func ExampleComm_Gather() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		var all []int
		if c.Rank() == 0 {
			all = make([]int, 3)
		}
		return all, c.Gather(ctx, tutti.Of(all), tutti.Of([]int{c.Rank()}), 0)
	})
	// Output: [0 1 2] [] []
}

func ExampleComm_Scatter() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		var all tutti.Buffer
		if c.Rank() == 0 {
			all = tutti.Of([]int{7, 8, 9})
		}
		mine := make([]int, 1)
		return mine, c.Scatter(ctx, tutti.Of(mine), all, 0)
	})
	// Output: [7] [8] [9]
}

func ExampleComm_ReduceScatterV() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		counts := []int{2, 0, 1}
		share := make([]int, counts[c.Rank()])
		return share, c.ReduceScatterV(ctx, tutti.Of(share), tutti.Of([]int{1, 2, 3}), tutti.Sum, counts)
	})
	// Output: [3 6] [] [9]
}

func ExampleComm_GatherV() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		all, mine := make([]int, 3), []int{c.Rank(), c.Rank()}[:c.Rank()]
		return all, c.GatherV(ctx, tutti.Of(all), tutti.Of(mine), []int{0, 1, 2}, 0)
	})
	// Output: [1 2 2] [0 0 0] [0 0 0]
}

func ExampleComm_ScatterV() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		mine := make([]int, c.Rank())
		return mine, c.ScatterV(ctx, tutti.Of(mine), tutti.Of([]int{7, 8, 9}), []int{0, 1, 2}, 0)
	})
	// Output: [] [7] [8 9]
}

// Rank 0 collects a number from each of the others.
func ExampleComm_Recv() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		const tag = 7
		if c.Rank() > 0 {
			return "sent", c.Send(ctx, tutti.Of([]int{10 * c.Rank()}), 0, tag)
		}
		got := make([]int, 2)
		return got, errors.Join(c.Recv(ctx, tutti.Of(got[:1]), 1, tag), c.Recv(ctx, tutti.Of(got[1:]), 2, tag))
	})
	// Output: [10 20] sent sent
}

// A pipeline: each stage adds one and passes the value on.
func ExampleComm_Send() {
	show(func(ctx context.Context, c *tutti.Comm) (_ any, err error) {
		x := []int{0}
		if c.Rank() > 0 {
			err = c.Recv(ctx, tutti.Of(x), c.Rank()-1, 0)
		}
		if x[0]++; err == nil && c.Rank() < c.Size()-1 {
			err = c.Send(ctx, tutti.Of(x), c.Rank()+1, 0)
		}
		return x, err
	})
	// Output: [1] [2] [3]
}

// Each rank passes a value around a ring.
func ExampleComm_Exchange() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		got := []int{0}
		return got, c.Exchange(ctx,
			[]tutti.Message{{Buf: tutti.Of(got), Peer: (c.Rank() + 2) % 3}},
			[]tutti.Message{{Buf: tutti.Of([]int{c.Rank()}), Peer: (c.Rank() + 1) % 3}})
	})
	// Output: [2] [0] [1]
}

// One layer's gradient is reduced while the next one's is computed.
func ExampleComm_Go() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		grads := [][]float32{{0}, {0}}
		var pending []*tutti.Pending
		for layer, grad := range grads {
			grad[0] = float32(layer + 1)
			pending = append(pending, c.Go(ctx, func(ctx context.Context) error {
				return c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Sum)
			}))
		}
		return grads, errors.Join(pending[0].Wait(), pending[1].Wait())
	})
	// Output: [[3] [6]] [[3] [6]] [[3] [6]]
}

// A rank does other work for as long as its call takes.
func ExamplePending_Done() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		x := []int{1}
		pending := c.Go(ctx, func(ctx context.Context) error {
			return c.AllReduce(ctx, tutti.Of(x), tutti.Of(x), tutti.Sum)
		})
		for {
			select {
			case <-pending.Done():
				return x, pending.Wait()
			case <-time.After(time.Millisecond): // other work
			}
		}
	})
	// Output: [3] [3] [3]
}
