package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// together runs fn(0) to fn(n-1) on goroutines of their own.
func together(n int, fn func(i int) error) error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = fn(i) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

var messageLengths = []int{0, 1, 3, 1000, 5000, 20_000, 300_000, 2, 1_500_000, 7}

func TestMessagesKeepTheirOrder(t *testing.T) {
	for mix, mapped := range memoryMixes {
		t.Run(mix, func(t *testing.T) {
			onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
				room := memory(t, c, 1_500_001, mapped(c.Rank()))[1:]
				for i, n := range messageLengths {
					for from := range 2 {
						var err error
						if s := room[:n]; c.Rank() == from {
							err = c.Send(ctx, tutti.Of(fill(s, i+from)), 1-from, 5)
						} else {
							err = cmp.Or(c.Recv(ctx, tutti.Of(s), from, 5), expect(s, dataOf(i+from)))
						}
						if err != nil {
							return err
						}
					}
				}
				return nil
			})
		})
	}
}

func TestExchangeInAnyOrder(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		onTransports(t, ranks, func(ctx context.Context, c *tutti.Comm) error {
			var recvs, sends []tutti.Message
			var got [][]int32
			for peer := range c.Size() {
				for tag, n := range messageLengths {
					got = append(got, make([]int32, n))
					recvs = append([]tutti.Message{{Buf: tutti.Of(got[len(got)-1]), Peer: peer, Tag: tag}}, recvs...)
					sends = append(sends, tutti.Message{Buf: tutti.Of(fill(make([]int32, n), c.Rank()+tag)), Peer: peer, Tag: tag})
				}
			}
			err := c.Exchange(ctx, recvs, sends)
			for i, s := range got {
				err = cmp.Or(err, expect(s, dataOf(i/len(messageLengths)+i%len(messageLengths))))
			}
			return err
		})
	}
}

// Sends, receives and the collectives of three communicators all share each link.
func TestEverythingAtOnce(t *testing.T) {
	const rounds, tags = 12, 3
	onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		second, err := c.Split(ctx, 0, -c.Rank())
		if err != nil {
			return err
		}
		third, err := c.Split(ctx, c.Rank()%2, 0)
		if err != nil {
			return err
		}
		comms := []*tutti.Comm{c, second, third}
		return together(len(comms)+2*tags, func(i int) (err error) {
			for round := 0; round < rounds && err == nil; round++ {
				s := make([]int32, messageLengths[(round+i%tags)%len(messageLengths)]/4)
				switch tag := i % tags; i / tags {
				case 0:
					err = sumsRight(ctx, comms[i], len(s))
				case 1:
					err = c.Send(ctx, tutti.Of(fill(s, round)), (c.Rank()+tag)%3, tag)
				case 2:
					err = cmp.Or(c.Recv(ctx, tutti.Of(s), (c.Rank()+3-tag)%3, tag), expect(s, dataOf(round)))
				}
			}
			return err
		})
	})
}

func heapInUse() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestEarlyMessagesAreBounded(t *testing.T) {
	const count, length = 10_000, 2000 // 80 MB
	for _, transport := range []string{"shm", "tcp"} {
		var sent atomic.Int64
		onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
			s := make([]int32, length)
			if c.Rank() == 0 {
				for i := 0; i < count && err == nil; i++ {
					s[0] = int32(i)
					err = c.Send(ctx, tutti.Of(s), 1, 0)
					sent.Add(1)
				}
				return err
			}
			before := heapInUse()
			for last := int64(0); last == 0 || sent.Load() > last; time.Sleep(300 * time.Millisecond) {
				last = sent.Load()
			}
			if grown := heapInUse() - before; sent.Load() == count || grown > 16<<20 {
				return fmt.Errorf("%d messages were sent before any was received, and took %d bytes", sent.Load(), grown)
			}
			for i := 0; i < count && err == nil; i++ {
				err = cmp.Or(c.Recv(ctx, tutti.Of(s), 0, 0), expect(s[:1], func(int) int32 { return int32(i) }))
			}
			return err
		}, tutti.WithTransport(transport))
	}
}

func TestReceiveCanTimeOut(t *testing.T) {
	onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		s, peer := make([]int32, 4), 1-c.Rank()
		if err := c.Recv(brief, tutti.Of(s), peer, 1); !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("Recv gave the error %v", err)
		}
		return cmp.Or(c.Barrier(ctx), c.Send(ctx, tutti.Of(fill(s, c.Rank())), peer, 1),
			c.Recv(ctx, tutti.Of(s), peer, 1), expect(s, dataOf(peer)))
	})
}

func TestQueuedCallsProgressByThemselves(t *testing.T) {
	onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		var order []int
		var last *tutti.Pending
		for i := range 5 {
			last = c.Go(ctx, func(ctx context.Context) error {
				order = append(order, i)
				return sumsRight(ctx, c, 100_000*i)
			})
		}
		for computing := true; computing; { // and never calling into the communicator
			select {
			case <-last.Done():
				computing = false
			default:
			}
		}
		if err := last.Wait(); err != nil || fmt.Sprint(order) != "[0 1 2 3 4]" {
			return errors.Join(err, fmt.Errorf("the functions ran in the order %v", order))
		}
		c.Go(ctx, c.Barrier)
		return c.Close() // waits for it
	})
}

func TestTwoCollectivesAtOnce(t *testing.T) {
	refused := make(chan struct{})
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		if c.Rank() == 1 {
			<-refused
			return cmp.Or(c.Barrier(ctx), sumsRight(ctx, c, 10))
		}
		err := together(2, func(int) error {
			err := c.Barrier(ctx)
			if err != nil {
				close(refused)
			}
			return err
		})
		return cmp.Or(wantText(err, "another collective is running"), sumsRight(ctx, c, 10))
	})
}

// Messages of up to 256 KiB take a short cut, which either end leaves when the other is late, or has
// more to do. Whichever leaves it, and wherever, the bytes are the same.
func TestMessagesSurviveHesitation(t *testing.T) {
	t.Run("mostly mapped", func(t *testing.T) { hesitate(t, true) })
	t.Run("mostly ordinary", func(t *testing.T) { hesitate(t, false) })
}

func hesitate(t *testing.T, mapped bool) {
	const longest = 70_000
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		rooms := [][]int32{memory(t, c, 2*longest, mapped), memory(t, c, 2*longest, !mapped)}
		both, own := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, uint64(c.Rank())))
		var err error
		for i := 0; i < 1500 && err == nil; i++ {
			n, from, room := 4000+both.IntN(longest-4000)>>both.IntN(5), both.IntN(2), rooms[own.IntN(10)/9]
			s, small, peer := room[own.IntN(longest):][:n], tutti.Of(make([]int32, 1)), 1-c.Rank()
			if c.Rank() == from {
				fill(s, i)
			}
			sends, stray := c.Rank() == from, both.IntN(8) == 0
			if stray && !sends { // a frame that the sender does not expect
				err = c.Send(ctx, small, peer, 1)
			}
			if own.IntN(30) == 0 {
				time.Sleep(time.Millisecond)
			}
			if sends {
				err = c.Send(ctx, tutti.Of(s), peer, 0)
				clear(s)
			} else {
				err = cmp.Or(err, c.Recv(ctx, tutti.Of(s), peer, 0), expect(s, dataOf(i)))
			}
			if stray && sends {
				err = cmp.Or(err, c.Recv(ctx, small, peer, 1))
			}
		}
		return err
	})
}

// The sends queue up behind a full link, and the credit runs out while they wait there.
func TestABurstBeyondTheCredit(t *testing.T) {
	const count = 30_000
	burst := func(ctx context.Context, c *tutti.Comm) error {
		values, sends := fill(make([]int32, count*100), 0), make([]tutti.Message, count)
		for i := range sends {
			sends[i] = tutti.Message{Buf: tutti.Of(values[i*100:][:100]), Peer: 1}
		}
		return cmp.Or(c.Barrier(ctx), c.Exchange(ctx, nil, sends))
	}
	t.Run("arrives in order", func(t *testing.T) {
		onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
			if c.Rank() == 0 {
				return cmp.Or(burst(ctx, c), c.Send(ctx, tutti.Buffer{}, 1, 1))
			}
			got, err := make([]int32, count*100), c.Barrier(ctx)
			impatient, cancel := context.WithTimeout(ctx, 300*time.Millisecond) // meanwhile the burst is set aside
			defer cancel()
			if early := c.Recv(impatient, tutti.Buffer{}, 0, 1); !errors.Is(early, context.DeadlineExceeded) {
				return fmt.Errorf("the whole burst was taken before any of it was received (%v)", early)
			}
			for i := 0; i < count && err == nil; i++ {
				err = c.Recv(ctx, tutti.Of(got[i*100:][:100]), 0, 0)
			}
			return cmp.Or(err, expect(got, dataOf(0)), c.Recv(ctx, tutti.Buffer{}, 0, 1))
		})
	})
	t.Run("fails if its receiver closes", func(t *testing.T) {
		onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
			if c.Rank() == 0 {
				return wantPeer(burst(ctx, c), 1, "has closed the communicator")
			}
			err := c.Barrier(ctx)
			_ = c.Close() // it may hear of the sender's failure
			return err
		})
	})
}
