package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// Rank 2 is frozen while it writes into one part of rank 0's allocation, and wakes after Shrink or Close.
// All the while ranks 0 and 1 have a call on another part, and on a communicator of their own.
func TestARankThatWasCutOffWritesNothingLate(t *testing.T) {
	const n, struck = 1 << 20, 1 << 22
	const (
		late       = iota // rank 1 makes the other call only when all is over
		throughout        // both repeat it
		paused            // rank 1 stands still in it, with a window that it has yet to use
	)
	type otherCall struct {
		when int
		call func(ctx context.Context, c *tutti.Comm, dst, src []int32, round int) error
	}
	// Rank 0 only reads its allocation: a program must not write to it during Shrink.
	recv := func(source func(src []int32) []int32) func(context.Context, *tutti.Comm, []int32, []int32, int) error {
		return func(ctx context.Context, c *tutti.Comm, dst, src []int32, round int) error {
			if c.Rank() == 1 {
				return c.Send(ctx, tutti.Of(fill(source(src), round)), 0, 0)
			}
			return cmp.Or(c.Recv(ctx, tutti.Of(dst), 1, 0), expect(dst, dataOf(round)))
		}
	}
	mapped, ordinary := func(s []int32) []int32 { return s }, func(s []int32) []int32 { return make([]int32, len(s)) }
	send := func(ctx context.Context, c *tutti.Comm, dst, src []int32, _ int) error {
		if c.Rank() == 0 {
			return c.Send(ctx, tutti.Of(src), 1, 0)
		}
		clear(dst)
		return cmp.Or(c.Recv(ctx, tutti.Of(dst), 0, 0), expect(dst, dataOf(0)))
	}
	allReduce := func(length int, source func([]int32) []int32) func(context.Context, *tutti.Comm, []int32, []int32, int) error {
		return func(ctx context.Context, c *tutti.Comm, dst, src []int32, round int) error {
			if dst, src = dst[:length], src[:length]; c.Rank() == 1 {
				src = fill(source(src), round)
			}
			return cmp.Or(c.AllReduce(ctx, tutti.Of(dst), tutti.Of(src), tutti.Sum),
				expect(dst, func(i int) int32 { return pattern(0, i) + pattern(round, i) }))
		}
	}
	cases := map[string]otherCall{
		"a waiting Recv":                      {late, recv(mapped)},
		"a waiting Send":                      {late, send},
		"a waiting AllReduce":                 {late, allReduce(n, mapped)},
		"a short waiting AllReduce":           {late, allReduce(1<<14, mapped)},
		"an AllReduce that waits for a slice": {late, allReduce(n, ordinary)},
		"many Recvs":                          {throughout, recv(mapped)},
		"many Recvs from a slice":             {throughout, recv(ordinary)},
		"a Recv under way":                    {paused, recv(mapped)},
		"a Recv under way from a slice":       {paused, recv(ordinary)},
		"an AllReduce under way":              {paused, allReduce(n, mapped)},
		"many Sends":                          {throughout, send},
		"many AllReduces":                     {throughout, allReduce(n, mapped)},
		"many short AllReduces":               {throughout, allReduce(1<<14, mapped)},
	}

	// repeat makes the other call until stop says so on rank 0, and three times more.
	repeat := func(ctx context.Context, c *tutti.Comm, other otherCall, dst, src []int32, stop func() bool) (err error) {
		for round, stopped := 3, []int32{0}; err == nil && stopped[0] < 3; round++ {
			if err = other.call(ctx, c, dst, src, round%1000); c.Rank() == 0 && stop() {
				stopped[0]++
			}
			err = cmp.Or(err, c.Broadcast(ctx, tutti.Of(stopped), 0))
		}
		return err
	}
	rank := func(ctx context.Context, p process, other otherCall, shrink bool) error {
		pair, err := p.Split(ctx, pick(p.Rank() == 2, 0, -1), 0)
		all, allocErr := tutti.Alloc[int32](p.Comm, 2*n+struck)
		if err = cmp.Or(err, allocErr); err != nil {
			return err
		}
		dst, src, target := all[:n], fill(all[n:2*n], 0), all[2*n:]
		if p.Rank() == 2 {
			for s := fill(make([]int32, struck), 2); p.Send(ctx, tutti.Of(s), 0, 0) == nil; {
			}
			return nil
		}
		for round := range 3 {
			if err := other.call(ctx, pair, dst, src, round); err != nil {
				return err
			}
		}
		result := make(chan error, 1)
		go func() {
			switch {
			case other.when == late && p.Rank() == 1:
				p.await("over")
			case other.when == paused && p.Rank() == 0:
				p.await("paused")
			case other.when != late:
				p.await("failed")
			}
			result <- repeat(ctx, pair, other, dst, src, func() bool { return p.marked("over") })
		}()

		if p.Rank() == 0 {
			for i := 0; err == nil; i++ {
				if err = p.Recv(ctx, tutti.Of(target), 2, 0); i == 2 {
					time.AfterFunc(20*time.Millisecond, func() { p.freeze(2) })
				}
			}
			p.mark("failed", 0)
			if time.Sleep(100 * time.Millisecond); other.when == paused {
				p.freeze(1)
				p.mark("paused", 0)
				time.Sleep(100 * time.Millisecond)
			}
		} else {
			err = untilFailed(ctx, p.Comm)
		}
		if err := wantPeer(err, 2); err != nil {
			return err
		}
		if err = nil; !shrink {
			_ = p.Close() // it reports the failure if no call has
		} else if next, shrinkErr := p.Shrink(ctx); shrinkErr != nil {
			return shrinkErr
		} else {
			err = next.Close()
		}
		if p.Rank() == 1 {
			return cmp.Or(err, <-result, pair.Close())
		}
		for i := range target {
			target[i] = canary
		}
		p.thaw(1)
		p.thaw(2)
		p.await("exit2")
		p.mark("over", 0)
		if late := expect(target, func(int) int32 { return canary }); late != nil {
			return fmt.Errorf("rank 2 has written late: %w", late)
		}
		if err = errors.Join(err, <-result, expect(src, dataOf(0)), pair.Close(), p.Free(tutti.Of(all))); err != nil {
			return err
		}
		if _, mappings := holdings(); mappings > 0 {
			return fmt.Errorf("%d mappings are left", mappings)
		}
		return nil
	}
	for name, other := range cases {
		for _, end := range []string{"Shrink", "Close"} {
			if other.when == paused && end == "Shrink" || testing.Short() && other.when != paused && end == "Close" {
				continue // Shrink would wait for a paused rank
			}
			t.Run(end+" beside "+name, func(t *testing.T) {
				t.Parallel()
				onProcesses(t, 3, []string{"TUTTI_TIMEOUT=3s"}, func(ctx context.Context, p process) error {
					return rank(ctx, p, other, end == "Shrink")
				})
			})
		}
	}
}
