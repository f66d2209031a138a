package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// recvBriefly is a Recv whose context ends at its numbered look at that, or after a millisecond.
func recvBriefly(ctx context.Context, c *tutti.Comm, s []int32, from, tag, looks int) (arrived bool, err error) {
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	err = c.Recv(&watchedContext{Context: brief, onLook: func(n int) {
		if n >= looks {
			cancel()
		}
	}}, tutti.Of(s), from, tag)
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return false, cmp.Or(c.Err(), ctx.Err())
	}
	return err == nil, err
}

const canary = -7

// samples are places all over a buffer; to fill all of it at each poll would take too long.
func samples(s []int32) (places []*int32) {
	for i := 0; i < len(s); i += len(s)/256 + 1 {
		places = append(places, &s[i], &s[len(s)-1-i])
	}
	return places
}

// poll receives a message by brief calls, into two buffers by turns, and returns the one that has it. It checks
// that the other, whose Recv has failed, is left alone.
func poll(ctx context.Context, c *tutti.Comm, a, b []int32, from, tag int) ([]int32, error) {
	for {
		idle := samples(b)
		for _, p := range idle {
			*p = canary
		}
		arrived, err := recvBriefly(ctx, c, a, from, tag, 2+rand.IntN(8))
		if slices.ContainsFunc(idle, func(p *int32) bool { return *p != canary }) {
			return nil, errors.New("a buffer was written after its Recv had returned")
		}
		if arrived || err != nil {
			return a, err
		}
		a, b = b, a
	}
}

func TestPollingLosesNothing(t *testing.T) {
	lengths := []int{0, 1, 3000, 5000, 20_000, 60_000, 250_000, 0, 500_000, 1, 1_500_000}
	run := func(t *testing.T, transport string, source, target bool) {
		onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
			longest, mapped := slices.Max(lengths), pick(c.Rank() == 1, source, target)
			a, b := memory(t, c, longest, mapped), memory(t, c, longest, mapped)
			for i := 0; i < 2*len(lengths) && err == nil; i++ {
				n := lengths[i%len(lengths)]
				if c.Rank() == 0 {
					err = c.Send(ctx, tutti.Of(fill(a[:n], i)), 1, 0)
					continue
				}
				var got []int32
				if got, err = poll(ctx, c, a[:n], b[:n], 0, 0); err == nil {
					err = expect(got, dataOf(i))
				}
			}
			return cmp.Or(err, sumsRight(ctx, c, 1000))
		}, tutti.WithTransport(transport))
	}
	for _, way := range [][2]string{{"tcp", ""}, {"shm", ""}, {"shm", "staged"}, {"shm", "staged-stream"}, {"shm", "receiver"}, {"shm", "sender"}} {
		for mix := range 4 {
			source, target := mix&1 != 0, mix&2 != 0
			t.Run(fmt.Sprintf("%s %s from %s to %s", way[0], way[1], pick(source, "Go", "Alloc"), pick(target, "Go", "Alloc")), func(t *testing.T) {
				t.Setenv("TUTTI_COPY", way[1])
				run(t, way[0], source, target)
			})
		}
	}
}

// All messages are under way at once, so that those of one tag wait behind one that is half received, and
// those of the others pass it.
func TestPollingKeepsTheOrder(t *testing.T) {
	const tags = 3
	lengths := []int{1_200_000, 1, 0, 200_000, 700_000, 5}
	t.Setenv("TUTTI_COPY", "staged")
	onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		if c.Rank() == 0 {
			var sends []tutti.Message
			for i := range tags * len(lengths) {
				sends = append(sends, tutti.Message{Buf: tutti.Of(fill(make([]int32, lengths[i/tags]), i)), Peer: 1, Tag: i % tags})
			}
			return together(2, func(i int) error {
				if i == 0 {
					return c.Exchange(ctx, nil, sends)
				}
				return sumsRight(ctx, c, 1<<18)
			})
		}
		return together(tags+1, func(tag int) (err error) {
			if tag == tags {
				return sumsRight(ctx, c, 1<<18)
			}
			for i := tag; i < tags*len(lengths) && err == nil; i += tags {
				var got []int32
				n := lengths[i/tags]
				if got, err = poll(ctx, c, make([]int32, n), make([]int32, n), 0, tag); err == nil {
					err = expect(got, dataOf(i))
				}
			}
			return err
		})
	})
}

// hasBegun looks into a buffer that another goroutine may be filling, which the race detector must not see.
//
//go:norace
func hasBegun(s []int32) bool { return s[0] != 0 }

// beginToReceive gives up a Recv of s from rank 0 as soon as the first bytes are there, if they come to s.
func beginToReceive(ctx context.Context, c *tutti.Comm, s []int32, meanwhile func()) (arrived bool, err error) {
	brief, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	meanwhile = sync.OnceFunc(meanwhile)
	err = c.Recv(&watchedContext{Context: brief, onLook: func(n int) {
		if n > 1 {
			meanwhile()
		}
		if hasBegun(s) {
			cancel()
		}
	}}, tutti.Of(s), 0, 0)
	return err == nil, c.Err()
}

func TestWhatFollowsARecvThatWasGivenUp(t *testing.T) {
	const n = 1 << 22
	whole := func(ctx context.Context, c *tutti.Comm) error {
		s := make([]int32, n)
		return cmp.Or(c.Recv(ctx, tutti.Of(s), 0, 0), expect(s, dataOf(0)))
	}
	sequels := map[string]rankFunc{
		"Recv": whole,
		"Recv after a pause": func(ctx context.Context, c *tutti.Comm) error {
			return cmp.Or(c.Recv(ctx, floats(1), 0, 1), whole(ctx, c))
		},
		"Exchange": func(ctx context.Context, c *tutti.Comm) error {
			s := make([]int32, n)
			return cmp.Or(c.Exchange(ctx, []tutti.Message{{Buf: floats(1), Tag: 1}, {Buf: tutti.Of(s)}}, nil), expect(s, dataOf(0)))
		},
		"another length": func(ctx context.Context, c *tutti.Comm) error {
			return wantText(c.Recv(ctx, tutti.Of(make([]int32, 5)), 0, 0), "room for int32 x 5")
		},
		"Abort": func(ctx context.Context, c *tutti.Comm) error {
			c.Abort(errors.New("on purpose"))
			return wantText(whole(ctx, c), "on purpose")
		},
	}
	t.Setenv("TUTTI_COPY", "staged")
	for name, sequel := range sequels {
		t.Run(name, func(t *testing.T) {
			onTransports(t, 2, func(ctx context.Context, parent *tutti.Comm) error {
				c, err := parent.Split(ctx, 0, 0)
				if err != nil {
					return err
				}
				if c.Rank() == 0 {
					_ = cmp.Or(c.Send(ctx, tutti.Of(fill(make([]int32, n), 0)), 1, 0), c.Send(ctx, floats(1), 1, 1)) // rank 1 judges
				} else if arrived, failure := beginToReceive(ctx, c, make([]int32, n), func() {}); !arrived {
					err = cmp.Or(failure, sequel(ctx, c))
				}
				if err != nil {
					return err
				}
				err = pingPong(ctx, parent, n, 0) // the link is none the worse
				c.Abort(nil)
				return err
			})
		})
	}
}

func TestGivingUpAheadOfAWaitingRecvLosesNothing(t *testing.T) {
	const n = 1 << 22
	t.Setenv("TUTTI_COPY", "staged")
	posted := make(chan struct{}, 1)
	onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		first, second := make([]int32, n), make([]int32, n)
		if c.Rank() == 0 {
			<-posted
			return cmp.Or(c.Send(ctx, tutti.Of(fill(first, 0)), 1, 0), c.Barrier(ctx))
		}
		patient, cancel := context.WithCancel(ctx)
		defer cancel()
		result := make(chan error)
		arrived, err := beginToReceive(ctx, c, first, func() {
			time.AfterFunc(50*time.Millisecond, func() {
				time.AfterFunc(50*time.Millisecond, func() { posted <- struct{}{} })
				result <- c.Recv(patient, tutti.Of(second), 0, 0)
			})
		})
		if arrived {
			cancel()
			<-result
			return cmp.Or(err, expect(first, dataOf(0)), c.Barrier(ctx))
		}
		return cmp.Or(err, <-result, expect(second, dataOf(0)), c.Barrier(ctx))
	})
}
