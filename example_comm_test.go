package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/tutti/tutti"
)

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

// A program that starts its own processes tells each where it stands. Here there is only one.
func ExampleOption() {
	c, err := tutti.Join(context.Background(),
		tutti.WithRank(0, 1),
		tutti.WithAddr("127.0.0.1:29400"),
		tutti.WithToken("one secret for all ranks"),
		tutti.WithTransport("shm,tcp"),
		tutti.WithTimeout(time.Minute),
		tutti.WithLogger(slog.Default()))
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println(c.Rank(), c.Size())
	// Output: 0 1
}

// All three ranks are on this host.
func ExampleComm_LocalRank() {
	show(func(_ context.Context, c *tutti.Comm) (any, error) {
		return fmt.Sprintf("%d/%d", c.LocalRank(), c.LocalSize()), nil
	})
	// Output: 0/3 1/3 2/3
}

// Close returns a failure that no call has returned, so a program that must know checks it.
func ExampleComm_Close() {
	c, err := tutti.Join(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(c.Close())
	// Output: <nil>
}

func ExampleComm_Err() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		refused := c.Broadcast(ctx, tutti.Of([]int{0}), 99)
		return fmt.Sprint(refused != nil, c.Err()), nil // a refused argument fails nothing
	})
	// Output: true <nil> true <nil> true <nil>
}

func ExampleComm_Abort() {
	show(func(ctx context.Context, c *tutti.Comm) (any, error) {
		if c.Rank() == 2 {
			c.Abort(errors.New("the loss is NaN"))
			return "aborted", nil
		}
		err := c.Barrier(ctx)
		if peer, ok := errors.AsType[*tutti.PeerError](err); ok {
			return fmt.Sprintf("rank %d %v;", peer.Rank, peer.Err), nil
		}
		return nil, err
	})
	// Output: rank 2 gave up: the loss is NaN; rank 2 gave up: the loss is NaN; aborted
}

func ExampleMismatchError() {
	err := tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		grad := make([]float32, 1000+c.Rank())
		return c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Sum)
	})
	if mismatch, ok := errors.AsType[*tutti.MismatchError](err); ok {
		fmt.Println(mismatch.Values[0])
		fmt.Println(mismatch.Values[1])
	}
	// Output:
	// AllReduce(float32 x 1000, Sum)
	// AllReduce(float32 x 1001, Sum)
}
