package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/tutti/tutti"
)

// pingPong passes n elements to the other of two ranks and back, and checks them.
func pingPong(ctx context.Context, c *tutti.Comm, n, tag int) (err error) {
	s := make([]int32, n)
	for from := 0; from < 2 && err == nil; from++ {
		if c.Rank() == from {
			err = c.Send(ctx, tutti.Of(fill(s, from)), 1-from, tag)
		} else {
			err = cmp.Or(c.Recv(ctx, tutti.Of(s), from, tag), expect(s, dataOf(from)))
		}
	}
	return err
}

// refusesBadMessages makes each call for messages with each bad argument.
func refusesBadMessages(ctx context.Context, c *tutti.Comm) error {
	type arguments struct {
		comm *tutti.Comm
		ctx  context.Context
		tutti.Message
	}
	peer := 1 - c.Rank()
	good := tutti.Message{Buf: floats(2), Peer: peer}
	ended, cancel := context.WithCancel(ctx)
	cancel()
	bad := map[string]arguments{
		"the communicator is nil":          {nil, ctx, good},
		"ctx is nil":                       {c, nil, good},
		"context canceled":                 {c, ended, good},
		"tag is -1":                        {c, ctx, tutti.Message{Buf: floats(2), Peer: peer, Tag: -1}},
		fmt.Sprint("tag is ", math.MinInt): {c, ctx, tutti.Message{Buf: floats(2), Peer: peer, Tag: math.MinInt}},
		"is -1, but the ranks are 0 to 1":  {c, ctx, tutti.Message{Buf: floats(2), Peer: -1}},
		"is 2, but the ranks are 0 to 1":   {c, ctx, tutti.Message{Buf: floats(2), Peer: 2}},
		"made of 4 bytes":                  {c, ctx, tutti.Message{Buf: tutti.OfBytes(make([]byte, 4), 200), Peer: peer}},
		"made of 8 bytes":                  {c, ctx, tutti.Message{Buf: tutti.OfBytes(make([]byte, 8), 0), Peer: peer}},
	}
	for _, n := range []int{1, 7, 9001, 70_001, 3<<20 + 1} {
		buf := tutti.OfBytes(make([]byte, n), tutti.TypeOf[float32]())
		bad[fmt.Sprintf("made of %d bytes", n)] = arguments{c, ctx, tutti.Message{Buf: buf, Peer: peer}}
	}
	var errs []error
	for want, a := range bad {
		one, other := []tutti.Message{a.Message}, []tutti.Message{{Buf: floats(2), Peer: peer}}
		for _, err := range []error{
			a.comm.Send(a.ctx, a.Buf, a.Peer, a.Tag),
			a.comm.Recv(a.ctx, a.Buf, a.Peer, a.Tag),
			a.comm.Exchange(a.ctx, one, nil),
			a.comm.Exchange(a.ctx, nil, one),
			a.comm.Exchange(a.ctx, one, other),
			a.comm.Exchange(a.ctx, other, one),
			a.comm.Exchange(a.ctx, nil, append(other, one...)),
		} {
			errs = append(errs, wantText(err, want))
		}
	}
	return errors.Join(errs...)
}

func TestBadMessagesAreRefusedOnNewAndOpenLinks(t *testing.T) {
	onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
		for round := 0; round < 3 && err == nil; round++ {
			// Whatever a refused call had sent would be taken for the message that follows.
			err = cmp.Or(refusesBadMessages(ctx, c), pingPong(ctx, c, 3, 0))
		}
		return err
	})
}

func TestARefusedRecvLeavesItsMessage(t *testing.T) {
	onTransports(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		s, peer := fill(make([]int32, 2), c.Rank()), 1-c.Rank()
		return cmp.Or(pingPong(ctx, c, 2, 0), c.Send(ctx, tutti.Of(s), peer, 0), c.Barrier(ctx),
			wantText(c.Recv(ctx, tutti.OfBytes(make([]byte, 7), tutti.TypeOf[int32]()), peer, 0), "made of 7 bytes"),
			c.Recv(ctx, tutti.Of(s), peer, 0), expect(s, dataOf(peer)))
	})
}

// Each bad call has the lengths of the good one before it.
func TestACachedCallLetsNoBadOneThrough(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		of, me := tutti.Of[float32], c.Rank()
		s, whole := make([]float32, 9), make([]float32, 4)
		for range 2 {
			s[4], s[5], s[6], s[7], whole[2*me], whole[2*me+1] = 1, 2, 3, 4, float32(me), 7
			if err := errors.Join(
				c.AllReduce(ctx, of(s[:4]), of(s[4:8]), tutti.Sum),
				c.AllReduce(ctx, of(s[:4]), of(s[:4]), tutti.Sum),
				c.AllGather(ctx, of(whole), of(whole[2*me:][:2])),
				c.Broadcast(ctx, of(s[:4]), 0),
			); err != nil {
				return err
			}
			if !slices.Equal(s[:4], []float32{4, 8, 12, 16}) || !slices.Equal(whole, []float32{0, 7, 1, 7}) {
				return fmt.Errorf("the results are %v and %v", s[:4], whole)
			}
			for i, err := range []error{
				c.AllReduce(ctx, of(s[:4]), of(s[3:7]), tutti.Sum),
				c.AllReduce(ctx, of(s[3:7]), of(s[:4]), tutti.Sum),
				c.AllReduce(ctx, tutti.Of(make([]int32, 4)), of(s[:4]), tutti.Sum),
				c.AllReduce(ctx, of(s[:4]), of(s[4:8]), 0),
				c.AllGather(ctx, of(whole), of(whole[2-2*me:][:2])),
				c.Broadcast(ctx, of(s[:4]), 1<<32),
				c.Broadcast(ctx, of(s[:4]), math.MinInt),
				c.Broadcast(ctx, tutti.OfBytes(make([]byte, 4), 200), 0),
			} {
				if err == nil {
					return fmt.Errorf("bad call %d was taken", i)
				}
			}
		}
		return nil
	})
}
