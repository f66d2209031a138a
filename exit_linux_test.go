package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
)

// onThreeProcesses runs fn over each transport, in a subtest. In these tests rank 2 is the one that exits.
func onThreeProcesses(t *testing.T, name string, fn func(ctx context.Context, p process) error) {
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(name+" over "+transport, func(t *testing.T) {
			t.Parallel()
			onProcesses(t, 3, []string{"TUTTI_TRANSPORT=" + transport}, fn)
		})
	}
}

// goOnWithoutRank2 shows that ranks 0 and 1 still have a communicator that works.
func goOnWithoutRank2(ctx context.Context, p process) error {
	p.awaitExit(2)
	return cmp.Or(p.Err(), pingPong(ctx, p.Comm, 1, 9), pingPong(ctx, p.Comm, 1<<20, 9), p.Close())
}

func TestAnExitFailsNobodyWhoHasAllThatItNeeds(t *testing.T) {
	onThreeProcesses(t, "no link", func(ctx context.Context, p process) error {
		if p.Rank() == 2 {
			p.await("joined0")
			p.await("joined1")
			return nil
		}
		p.mark(fmt.Sprint("joined", p.Rank()), 0)
		return goOnWithoutRank2(ctx, p)
	})
	onThreeProcesses(t, "messages that are received later", func(ctx context.Context, p process) error {
		lengths := []int{0, 1, 1000, 5000, 3}
		err := p.Barrier(ctx)
		if p.Rank() == 0 {
			p.awaitExit(2)
		}
		for i := range 20 {
			s := make([]int32, lengths[i%len(lengths)])
			if p.Rank() == 2 {
				err = cmp.Or(err, p.Send(ctx, tutti.Of(fill(s, i)), 0, i%3))
			} else if p.Rank() == 0 {
				err = cmp.Or(err, p.Recv(ctx, tutti.Of(s), 2, i%3), expect(s, dataOf(i)))
			}
		}
		if err != nil || p.Rank() == 2 {
			return err
		}
		return goOnWithoutRank2(ctx, p)
	})
	onThreeProcesses(t, "a Broadcast that the others make later", func(ctx context.Context, p process) error {
		s, err := fill(make([]int32, 100), p.Rank()), p.Barrier(ctx)
		if p.Rank() == 2 {
			return cmp.Or(err, p.Broadcast(ctx, tutti.Of(s), 2))
		}
		p.awaitExit(2)
		return cmp.Or(err, p.Broadcast(ctx, tutti.Of(s), 2), expect(s, dataOf(2)), goOnWithoutRank2(ctx, p))
	})
	onThreeProcesses(t, "a Gather that waits for another rank", func(ctx context.Context, p process) error {
		all, err := make([]int32, 3), p.Barrier(ctx)
		if p.Rank() == 1 {
			p.awaitExit(2)
		}
		err = cmp.Or(err, p.GatherV(ctx, tutti.Of(all), tutti.Of([]int32{int32(p.Rank())}), []int{1, 1, 1}, 0))
		if p.Rank() == 0 {
			err = cmp.Or(err, expect(all, func(i int) int32 { return int32(i) }))
		}
		if err != nil || p.Rank() == 2 {
			return err
		}
		return goOnWithoutRank2(ctx, p)
	})
	onThreeProcesses(t, "a Recv from another rank", func(ctx context.Context, p process) error {
		switch err := p.Barrier(ctx); p.Rank() {
		case 0:
			return cmp.Or(err, p.Recv(ctx, floats(1), 1, 0), p.Close())
		case 1:
			p.awaitExit(2)
			return cmp.Or(err, p.Send(ctx, floats(1), 0, 0), p.Close())
		default:
			return err
		}
	})
	onThreeProcesses(t, "a Close that has begun", func(ctx context.Context, p process) error {
		s, err := tutti.Alloc[int32](p.Comm, 1<<18)
		err = cmp.Or(err, p.AllReduce(ctx, tutti.Of(fill(s, p.Rank())), tutti.Of(s), tutti.Sum), expect(s, sumOf(3)))
		if err != nil || p.Rank() == 2 {
			return err
		}
		return p.Close()
	})
	onThreeProcesses(t, "nobody closes", func(ctx context.Context, p process) error {
		s, err := fill(make([]int32, 100), p.Rank()), sumsRight(ctx, p.Comm, 1<<18)
		if p.Rank() < 2 {
			p.awaitExit(2)
		}
		return cmp.Or(err, p.Broadcast(ctx, tutti.Of(s), 2), expect(s, dataOf(2)))
	})
}

func TestAnExitFailsAllRanksOnceOneNeedsIt(t *testing.T) {
	mapped := func(c *tutti.Comm) tutti.Buffer {
		s, _ := tutti.Alloc[float32](c, 1<<18)
		return tutti.Of(s)
	}
	calls := map[string]rankFunc{
		"Recv": func(ctx context.Context, c *tutti.Comm) error { return c.Recv(ctx, floats(1), 2, 0) },
		"Send": func(ctx context.Context, c *tutti.Comm) error { return c.Send(ctx, floats(1<<22), 2, 0) },
		"Recv beside a busy link": func(ctx context.Context, c *tutti.Comm) error {
			go func() {
				self := func() []tutti.Message { return []tutti.Message{{Buf: floats(1 << 18), Peer: 0}} }
				for in, out := self(), self(); c.Exchange(ctx, in, out) == nil; {
				}
			}()
			return c.Recv(ctx, floats(1), 2, 0)
		},
		"all Barrier":   func(ctx context.Context, c *tutti.Comm) error { return c.Barrier(ctx) },
		"all AllReduce": func(ctx context.Context, c *tutti.Comm) error { return sumsRight(ctx, c, 1<<18) },
		"all AllReduce of Alloc memory": func(ctx context.Context, c *tutti.Comm) error {
			b := mapped(c)
			return c.AllReduce(ctx, b, b, tutti.Sum)
		},
		// The GPU's code and the store wait in ways of their own.
		"Failed": func(ctx context.Context, c *tutti.Comm) error {
			select {
			case <-bridge.Engine(c).Failed():
			case <-ctx.Done():
			}
			return c.Err()
		},
	}
	for name, call := range calls {
		for _, when := range []string{"before", "after"} {
			onThreeProcesses(t, name+" "+when, func(ctx context.Context, p process) error {
				if err := p.Barrier(ctx); err != nil {
					return err
				}
				if p.Rank() == 2 {
					p.await("ready0")
					p.await("ready1")
					time.Sleep(50 * time.Millisecond)
					return nil
				}
				if p.mark(fmt.Sprint("ready", p.Rank()), 0); when == "after" {
					p.awaitExit(2)
				}
				err := pick(p.Rank() == 0 || name[:3] == "all", untilFailed, call)(ctx, p.Comm)
				if err := wantPeer(err, 2, "exited"); err != nil {
					return err
				}
				next, err := p.Shrink(ctx)
				if err != nil {
					return err
				}
				return cmp.Or(sumsRight(ctx, next, 100), next.Close())
			})
		}
	}
}

// The sender's last words are an RTS, or the start of a message.
func TestAMessageThatAnExitCutsShortIsAnError(t *testing.T) {
	for _, n := range []int{1 << 20, 1 << 23} {
		onThreeProcesses(t, fmt.Sprint(n), func(ctx context.Context, p process) error {
			err := p.Barrier(ctx)
			switch p.Rank() {
			case 1:
				return cmp.Or(err, wantPeer(untilFailed(ctx, p.Comm), 2, "exited"))
			case 2:
				time.AfterFunc(200*time.Millisecond, func() { os.Exit(0) })
				return errors.Join(err, p.Send(ctx, floats(n), 0, 0), errors.New("the Send has returned"))
			}
			p.awaitExit(2)
			return cmp.Or(err, p.Err(), wantPeer(p.Recv(ctx, floats(n), 2, 0), 2, "exited", "call Shrink"))
		})
	}
}

func TestAFrozenRankFailsThoseWhoDoNotNeedIt(t *testing.T) {
	onProcesses(t, 3, []string{"TUTTI_TIMEOUT=3s"}, func(ctx context.Context, p process) error {
		err := p.Barrier(ctx)
		if p.Rank() == 2 {
			p.mark("ready", 0)
			p.await("exit0")
			return err
		}
		if p.Rank() == 0 {
			p.await("ready")
			p.freeze(2)
			defer p.thaw(2)
			defer p.await("exit1")
		}
		return cmp.Or(err, wantPeer(untilFailed(ctx, p.Comm), 2))
	})
}
