package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

func TestCloseWaitsForWhatQueuedFunctionsQueue(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		inner := make(chan *tutti.Pending, 1)
		c.Go(ctx, func(ctx context.Context) error {
			time.Sleep(50 * time.Millisecond) // Close has begun by then
			inner <- c.Go(ctx, func(ctx context.Context) error {
				time.Sleep(20 * time.Millisecond)
				return c.Barrier(ctx)
			})
			return nil
		})
		return errors.Join(c.Close(), (<-inner).Wait())
	})
}

func TestWaitRunsOnlyItsOwnFunction(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *tutti.Comm) error {
		for range 20 {
			returned := false
			var waiter sync.WaitGroup
			waiter.Go(func() {
				c.Go(ctx, func(context.Context) error { runtime.Goexit(); return nil })
				returned = c.Go(ctx, func(context.Context) error { return nil }).Wait() == nil
			})
			if waiter.Wait(); !returned {
				return errors.New("an earlier function has ended the goroutine that waited")
			}
		}
		return nil
	})
}

func TestAWaitCostsTheSameAtAnyPlaceInTheQueue(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *tutti.Comm) error {
		depth := 0
		release := make(chan struct{})
		last := c.Go(ctx, func(context.Context) error { <-release; return nil })
		for range 100_000 {
			last = c.Go(ctx, func(context.Context) error { return nil })
		}
		var before, during runtime.MemStats
		runtime.ReadMemStats(&before)
		time.AfterFunc(100*time.Millisecond, func() {
			runtime.ReadMemStats(&during)
			depth = int(during.StackInuse) - int(before.StackInuse)
			close(release)
		})
		if err := last.Wait(); err != nil || depth > 4<<20 {
			return fmt.Errorf("the wait took %d bytes of stack, and returned %v", depth, err)
		}
		return nil
	})
}
