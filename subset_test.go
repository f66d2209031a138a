package tutti_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
)

// PyTorch's new_group lets a rank run ahead of the groups that it is not in.
func TestALateRankFindsAllItsSubsetsPending(t *testing.T) {
	const groups = 200
	onRanks(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		join := func(key int) {
			part, err := bridge.Engine(c).Subset(ctx, uint64(key), []int{0, 1 + key%2})
			if err == nil {
				defer part.Close()
				err = bridge.Comm(part).Barrier(ctx)
			}
			if err != nil {
				t.Errorf("rank %d, group %d: %v", c.Rank(), key, err)
			}
		}
		var calls sync.WaitGroup
		if c.Rank() == 0 {
			time.Sleep(300 * time.Millisecond)
		}
		for key := 0; key < groups && !t.Failed(); key++ {
			switch c.Rank() {
			case 0:
				join(key)
			case 1 + key%2:
				calls.Go(func() { join(key) })
			}
		}
		calls.Wait()
		return c.Barrier(ctx)
	})
}
