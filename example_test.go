package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"log"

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

// Run as "tutti run -n 4 -- program", this averages over four processes.
func ExampleJoin() {
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	grad := []float32{0.5, 1}
	if err := c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Avg); err != nil {
		log.Fatal(err)
	}
	fmt.Println(c.Rank(), c.Size(), grad)
	// Output: 0 1 [0.5 1]
}

func ExampleLocal() {
	err := tutti.Local(context.Background(), 4, func(ctx context.Context, c *tutti.Comm) error {
		n := []int{c.Rank()}
		err := c.AllReduce(ctx, tutti.Of(n), tutti.Of(n), tutti.Sum)
		if c.Rank() == 0 {
			fmt.Println(n)
		}
		return err
	})
	fmt.Println(err)
	// Output:
	// [6]
	// <nil>
}

func ExampleAlloc() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		grad, err := tutti.Alloc[float32](c, 1<<20)
		if err != nil {
			return nil, err
		}
		defer c.Free(tutti.Of(grad))
		grad[0] = 2
		err = c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Sum)
		return grad[0], err
	})
	// Output: 6 6 6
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

func ExampleComm_Split() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		team, err := c.Split(ctx, c.Rank()%2, c.Rank())
		if err != nil {
			return nil, err
		}
		return fmt.Sprintf("%d/%d", team.Rank(), team.Size()), team.Close()
	})
	// Output: 0/2 0/1 1/2
}

// Rank 1 gives up, and the others go on without it.
func ExampleComm_Shrink() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		if c.Rank() == 1 {
			c.Abort(errors.New("out of memory"))
			return "gone", nil
		}
		peer, ok := errors.AsType[*tutti.PeerError](c.Barrier(ctx))
		if !ok {
			return nil, errors.New("no rank was lost")
		}
		c, err := c.Shrink(ctx)
		if err != nil {
			return nil, err
		}
		return fmt.Sprintf("lost-%d:%d/%d", peer.Rank, c.Rank(), c.Size()), nil
	})
	// Output: lost-1:0/2 gone lost-1:1/2
}
