package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

func floats(n int) tutti.Buffer { return tutti.Of(make([]float32, n)) }

// A mismatch is a call in which odd, which is true on the last rank only, makes a difference.
type mismatch struct {
	call func(ctx context.Context, c *tutti.Comm, odd bool) error
	text []string
}

func pick[T any](odd bool, usual, other T) T {
	if odd {
		return other
	}
	return usual
}

var mismatches = map[string]mismatch{
	"count": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		b := floats(pick(odd, 1024, 1000))
		return c.AllReduce(ctx, b, b, tutti.Sum)
	}, []string{"call #2 differs", "AllReduce(float32 x 1024, Sum)", "rank 2 has AllReduce(float32 x 1000, Sum)"}},
	"count and so algorithm": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		b := floats(pick(odd, 1<<20, 0))
		return c.AllReduce(ctx, b, b, tutti.Sum)
	}, []string{"AllReduce(no elements, Sum)"}},
	"count of mapped memory": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		s, err := tutti.Alloc[float32](c, pick(odd, 1<<16, 1<<15))
		return cmp.Or(err, c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum), c.Free(tutti.Of(s)))
	}, []string{"x 65536", "x 32768"}},
	"type": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		b := pick(odd, floats(8), tutti.Of(make([]int32, 8)))
		return c.AllReduce(ctx, b, b, tutti.Sum)
	}, []string{"float32", "int32"}},
	"reduction": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		return c.AllReduce(ctx, floats(8), floats(8), pick(odd, tutti.Sum, tutti.Max))
	}, []string{"Sum", "Max"}},
	"operation": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		if odd {
			return c.Barrier(ctx)
		}
		return c.AllGather(ctx, floats(3), floats(1))
	}, []string{"Barrier()", "AllGather(float32 x 1)"}},
	"root, and all wait": {func(ctx context.Context, c *tutti.Comm, _ bool) error {
		return c.Broadcast(ctx, floats(8), (c.Rank()+1)%3)
	}, []string{"Broadcast(float32 x 8, root "}},
	"root, and none waits": {func(ctx context.Context, c *tutti.Comm, _ bool) error {
		return c.Broadcast(ctx, floats(8), c.Rank())
	}, []string{"Broadcast(float32 x 8, root "}},
	"root, and one has heard nothing wrong": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		return c.Reduce(ctx, floats(8), floats(8), tutti.Sum, pick(odd, 0, 1))
	}, []string{"root 0", "root 1"}},
	"list of counts": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		return c.AllGatherV(ctx, floats(6), floats(c.Rank()+1), pick(odd, []int{1, 2, 3}, []int{2, 1, 3}))
	}, []string{"AllGatherV(float32 x 6 in parts"}},
	"count of one pair": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		return c.GatherV(ctx, floats(3), floats(pick(odd, 1, 0)), []int{1, 1, 1}, 0)
	}, []string{"rank 0 has GatherV(float32 x 1 between these two, root 0)", "rank 2 has GatherV("}},
	"lengths of tensors": {func(ctx context.Context, c *tutti.Comm, odd bool) error {
		list := []tutti.Buffer{floats(pick(odd, 1, 2)), floats(pick(odd, 2, 1))}
		return c.AllReduceMany(ctx, list, list, tutti.Sum)
	}, []string{"AllReduceMany(float32 x 3 in parts"}},
}

func TestMismatchesReachAllRanks(t *testing.T) {
	// What a rank does next if its own call succeeded.
	sequels := map[string]rankFunc{
		"call":  func(ctx context.Context, c *tutti.Comm) error { return c.Barrier(ctx) },
		"close": func(_ context.Context, c *tutti.Comm) error { return c.Close() },
		"idle":  untilFailed,
	}
	for name, m := range mismatches {
		for sequel, next := range sequels {
			t.Run(name+"/"+sequel, func(t *testing.T) {
				t.Parallel()
				onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
					err := c.Barrier(ctx)
					if err == nil {
						err = m.call(ctx, c, c.Rank() == 2)
					}
					if err == nil {
						err = next(ctx, c)
					}
					if _, ok := errors.AsType[*tutti.MismatchError](err); !ok {
						return fmt.Errorf("got the error %v", err)
					}
					c.Abort(nil)
					return wantText(err, m.text...)
				})
			})
		}
	}
}

// untilFailed makes no call, and returns the communicator's error once it has one.
func untilFailed(ctx context.Context, c *tutti.Comm) error {
	for c.Err() == nil && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	return c.Err()
}

func TestWrongMessageGivesBothSides(t *testing.T) {
	for _, n := range []int{10, 1 << 20} {
		onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
			if c.Rank() == 0 {
				err = cmp.Or(c.Send(ctx, floats(n), 1, 4), c.Close())
			} else {
				err = c.Recv(ctx, tutti.Of(make([]int64, 5)), 0, 4)
			}
			if _, ok := errors.AsType[*tutti.MismatchError](err); !ok && (err != nil || c.Rank() == 1) {
				return fmt.Errorf("got the error %v", err)
			}
			if err == nil {
				return nil // the short message was delivered before it was looked at
			}
			return wantText(err, "tag 4", fmt.Sprintf("float32 x %d to send", n), "room for int64 x 5")
		})
	}
}

func TestCancellingFailsAllRanks(t *testing.T) {
	onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		switch c.Rank() {
		case 0:
			return wantPeer(sumsRight(ctx, c, 1<<20), 1, "gave up: context deadline exceeded")
		case 1:
			brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			if err := sumsRight(brief, c, 1<<20); !errors.Is(err, context.DeadlineExceeded) {
				return fmt.Errorf("got the error %v", err)
			}
			return wantText(c.Barrier(ctx), "deadline exceeded")
		}
		return cmp.Or(wantPeer(untilFailed(ctx, c), 1), wantPeer(c.Close(), 1))
	})
}

func TestAbortThenShrink(t *testing.T) {
	cause := errors.New("the loss is NaN")
	onTransports(t, 4, func(ctx context.Context, c *tutti.Comm) error {
		other, err := c.Split(ctx, 0, 0)
		if err = cmp.Or(err, other.Barrier(ctx)); err != nil {
			return err
		}
		s := memory(t, c, 1<<18, true)
		if c.Rank() == 2 {
			time.AfterFunc(20*time.Millisecond, func() { c.Abort(cause) })
			if err := c.Recv(ctx, floats(1), 0, 0); !errors.Is(err, cause) {
				return fmt.Errorf("got the error %v", err)
			}
		} else if err := wantPeer(c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum), 2, cause.Error()); err != nil {
			return err
		}
		if err := sumsRight(ctx, other, 1<<18); err != nil {
			return err
		}
		next, err := c.Shrink(ctx)
		if err != nil {
			return err
		}
		return cmp.Or(next.AllReduce(ctx, tutti.Of(fill(s, next.Rank())), tutti.Of(s), tutti.Sum), expect(s, sumOf(4)),
			wantText(c.Barrier(ctx), "closed"))
	})
}

func TestNobodyWaitsForARankThatClosed(t *testing.T) {
	for name, call := range map[string]rankFunc{
		"Barrier": func(ctx context.Context, c *tutti.Comm) error { return c.Barrier(ctx) },
		"Recv":    func(ctx context.Context, c *tutti.Comm) error { return c.Recv(ctx, floats(1), 1, 0) },
		"Send":    func(ctx context.Context, c *tutti.Comm) error { return c.Send(ctx, floats(1<<22), 1, 0) },
	} {
		for _, talked := range []bool{false, true} {
			t.Run(fmt.Sprint(name, talked), func(t *testing.T) {
				t.Parallel()
				onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
					child, err := c.Split(ctx, 0, 0)
					if err == nil && talked {
						err = child.Barrier(ctx)
					}
					if err != nil {
						return err
					}
					if c.Rank() == 1 {
						_ = child.Close() // it may learn that it was needed
						return c.Barrier(ctx)
					}
					return cmp.Or(wantPeer(call(ctx, child), 1, "has closed"), c.Barrier(ctx), wantPeer(call(ctx, c), 1, "has closed"))
				})
			})
		}
	}
}

func TestCloseLosesNoMessage(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		closed := make(chan struct{})
		onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
			s := make([]int32, 1000)
			if c.Rank() == 0 {
				defer close(closed)
				return cmp.Or(c.Send(ctx, tutti.Of(fill(s, 9)), 1, 0), c.Close())
			}
			<-closed
			return cmp.Or(c.Recv(ctx, tutti.Of(s), 0, 0), expect(s, dataOf(9)))
		}, tutti.WithTransport(transport))
	}
}

func TestCloseEndsAPendingReceive(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		var wg sync.WaitGroup
		var err error
		wg.Go(func() { err = c.Recv(ctx, floats(1), c.Rank(), 0) })
		closeErr := cmp.Or(sumsRight(ctx, c, 1<<18), c.Close())
		wg.Wait()
		return cmp.Or(closeErr, wantText(err, "the communicator is closed"))
	})
}

func TestLocalReturnsTheFirstError(t *testing.T) {
	cause := errors.New("no such file")
	err := tutti.Local(t.Context(), 3, func(ctx context.Context, c *tutti.Comm) error {
		if c.Rank() == 1 {
			defer func() {
				c.Close()
				time.Sleep(20 * time.Millisecond) // the others' errors come in first
			}()
			return cmp.Or(c.Barrier(ctx), cause)
		}
		return cmp.Or(c.Barrier(ctx), c.Barrier(ctx))
	})
	if !errors.Is(err, cause) || err.Error() != "rank 1: no such file" {
		t.Errorf("got the error %v", err)
	}
}

func TestShrinkLeavesOutARankThatClosed(t *testing.T) {
	for _, quitter := range []int{0, 2} {
		onRanks(t, 3, func(ctx context.Context, c *tutti.Comm) error {
			child, err := c.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			if c.Rank() == quitter {
				_ = child.Close() // the others may have called Shrink by now
				return c.Barrier(ctx)
			}
			if child, err = child.Shrink(ctx); err != nil || child.Size() != 2 {
				return errors.Join(err, errors.New("no communicator of two ranks"))
			}
			return cmp.Or(sumsRight(ctx, child, 10), c.Barrier(ctx))
		})
	}
}
