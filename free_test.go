package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// A watchedContext tells a test how far a call has got, by the number of looks that it has taken at its context.
type watchedContext struct {
	context.Context
	looks  atomic.Int64
	onLook func(n int)
}

func (w *watchedContext) Err() error {
	w.onLook(int(w.looks.Add(1)))
	return w.Context.Err()
}

func (w *watchedContext) Done() <-chan struct{} {
	w.onLook(int(w.looks.Add(1)))
	return w.Context.Done()
}

// whileWaiting starts call, and runs during at the call's numbered look at its context, or once it has stopped
// looking. It returns when during has, with a function that waits for the call.
func whileWaiting(ctx context.Context, look int, call func(context.Context) error, during func()) (wait func() error) {
	reached, done, result := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	reach := sync.OnceFunc(func() { close(reached) })
	watched := &watchedContext{Context: ctx, onLook: func(n int) {
		if n == 2 {
			time.AfterFunc(100*time.Millisecond, reach)
		}
		if n == look {
			reach()
			select {
			case <-done:
			case <-time.After(10 * time.Millisecond): // during may need a lock that the call has
			}
		}
	}}
	go func() {
		result <- call(watched)
		reach()
	}()
	<-reached
	during()
	close(done)
	return func() error { return <-result }
}

func TestFreeRefusesWhatAWaitingCallUses(t *testing.T) {
	// Each call leaves rank 1's data, or the sum, in rank 0's s.
	calls := map[string]func(ctx context.Context, c *tutti.Comm, s []int32) error{
		"Recv": func(ctx context.Context, c *tutti.Comm, s []int32) error {
			if c.Rank() == 1 {
				return c.Send(ctx, tutti.Of(s), 0, 0)
			}
			return cmp.Or(c.Recv(ctx, tutti.Of(s), 1, 0), expect(s, dataOf(1)))
		},
		"Exchange": func(ctx context.Context, c *tutti.Comm, s []int32) error {
			long, short := []tutti.Message{{Buf: tutti.Of(s), Peer: 1 - c.Rank()}}, []tutti.Message{{Buf: floats(1), Peer: 1 - c.Rank()}}
			if c.Rank() == 1 {
				return c.Exchange(ctx, short, long)
			}
			return cmp.Or(c.Exchange(ctx, long, short), expect(s, dataOf(1)))
		},
		"Broadcast": func(ctx context.Context, c *tutti.Comm, s []int32) error {
			return cmp.Or(c.Broadcast(ctx, tutti.Of(s), 1), expect(s, dataOf(1)))
		},
		"AllReduce": func(ctx context.Context, c *tutti.Comm, s []int32) error {
			return cmp.Or(c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum), expect(s, sumOf(2)))
		},
	}
	for name, call := range calls {
		for _, n := range []int{1, 1000, 5000, 50_000, 600_000} {
			t.Run(fmt.Sprint(name, "/", n), func(t *testing.T) {
				t.Parallel()
				proceed := make(chan struct{}, 1)
				onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
					s, err := tutti.Alloc[int32](c, n)
					for look := 2; look <= 4 && err == nil; look++ {
						// The first call opens the link and fills the caches.
						if err = call(ctx, c, fill(s, c.Rank())); err != nil {
							break
						}
						if fill(s, c.Rank()); c.Rank() == 1 {
							select {
							case <-proceed:
							case <-ctx.Done():
							}
							err = call(ctx, c, s)
							continue
						}
						wait := whileWaiting(ctx, look, func(ctx context.Context) error { return call(ctx, c, s) }, func() {
							err = wantText(c.Free(tutti.Of(s)), "a call is still using the buffer")
						})
						if err != nil {
							return fmt.Errorf("Free, at look %d: %w", look, err)
						}
						proceed <- struct{}{}
						err = wait()
					}
					return errors.Join(err, c.Free(tutti.Of(s)))
				})
			})
		}
	}
}
