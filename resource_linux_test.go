package tutti_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/tutti/tutti"
)

// holdings counts this process's descriptors and its mappings of shared memory.
func holdings() (descriptors, mappings int) {
	fds, _ := os.ReadDir("/proc/self/fd")
	maps, _ := os.ReadFile("/proc/self/maps")
	return len(fds), bytes.Count(maps, []byte("memfd:tutti"))
}

func TestNothingIsLeftBehind(t *testing.T) {
	work := func(ctx context.Context, c *tutti.Comm) error {
		s, err := tutti.Alloc[int32](c, 1<<16)
		if err = cmp.Or(err, sumsRight(ctx, c, 1<<16), c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum)); c.Rank() == 1 {
			err = errors.New("on purpose")
		} else {
			_ = c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum)
		}
		return errors.Join(err, c.Free(tutti.Of(s)))
	}
	onTransports(t, 1, func(ctx context.Context, c *tutti.Comm) error { return c.Barrier(ctx) }) // starts Go's poller
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	descriptors, mappings := holdings()
	for _, transport := range []string{"shm", "tcp"} {
		if err := wantText(tutti.Local(t.Context(), 4, work, tutti.WithTransport(transport)), "on purpose"); err != nil {
			t.Fatal(err)
		}
	}
	if d, m := holdings(); d > descriptors || m > mappings {
		t.Errorf("%d descriptors and %d mappings have become %d and %d", descriptors, mappings, d, m)
	}
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

func TestSteadyCallsDoNotAllocate(t *testing.T) {
	const rounds = 300
	for mix, mapped := range memoryMixes {
		t.Run(mix, func(t *testing.T) {
			onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
				a, b := memory(t, c, 1<<16, mapped(c.Rank())), memory(t, c, 1<<16, mapped(c.Rank()))
				var before uint64
				for round := -rounds; round < rounds && err == nil; round++ {
					if round == 0 {
						before = allocations()
					}
					small, peer := tutti.Of(a[:2]), 1-c.Rank()
					err = cmp.Or(c.AllReduce(ctx, small, small, tutti.Sum), c.AllReduce(ctx, tutti.Of(b), tutti.Of(a), tutti.Max),
						c.Broadcast(ctx, tutti.Of(a), 1), c.Barrier(ctx), c.Send(ctx, small, peer, 0), c.Recv(ctx, small, peer, 0))
				}
				// Heartbeats allocate a little. One allocation in any of the calls would be two in each round.
				if n := allocations() - before; err == nil && n >= rounds {
					return fmt.Errorf("%d rounds made %d allocations", rounds, n)
				}
				return cmp.Or(err, c.Barrier(ctx))
			})
		})
	}
}

func TestMemoryStaysFlat(t *testing.T) {
	cycles, calls := 10_000, 1_000_000
	if testing.Short() {
		cycles, calls = 500, 10_000
	}
	onRanks(t, 2, func(_ context.Context, c *tutti.Comm) (err error) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*patience) // on a loaded machine each call can lose its core
		defer cancel()
		s := tutti.Of(make([]float32, 64))
		var before int
		for cycle := -100; cycle < cycles && err == nil; cycle++ {
			if cycle == 0 {
				before = heapInUse()
			}
			var child *tutti.Comm
			child, err = c.Split(ctx, 0, cycle)
			for call := 0; call < calls/cycles && err == nil; call++ {
				part := s.Slice(0, call%8)
				err = pick(call%10 == 0, c, child).AllReduce(ctx, part, part, tutti.Sum)
			}
			err = cmp.Or(err, child.Close())
		}
		if grown := heapInUse() - before; err == nil && grown > 256<<10 {
			return fmt.Errorf("the heap grew by %d bytes", grown)
		}
		return cmp.Or(err, c.Barrier(ctx))
	})
}

func TestManyRanksKeepFewConnections(t *testing.T) {
	const ranks, logRanks = 256, 8
	if testing.Short() {
		t.Skip("takes seconds")
	}
	before, _ := holdings()
	onRanks(t, ranks, func(ctx context.Context, c *tutti.Comm) error {
		err := cmp.Or(sumsRight(ctx, c, 1), sumsRight(ctx, c, 1<<16), c.Barrier(ctx))
		if c.Rank() == 0 {
			now, _ := holdings()
			t.Logf("%d ranks hold %d descriptors each", ranks, (now-before)/ranks)
			if now-before > ranks*6*logRanks {
				t.Error("that is too many")
			}
		}
		return cmp.Or(err, c.Barrier(ctx))
	}, tutti.WithTransport("tcp"))
}
