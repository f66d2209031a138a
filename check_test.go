package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/tutti/tutti"
)

func TestBadArgumentsAreNamed(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		s, other := make([]float32, 12), make([]float32, 12)
		of, none := tutti.Of[float32], tutti.Buffer{}
		me := c.Rank()
		var noContext context.Context
		var nobody *tutti.Comm
		_, allocErr := tutti.Alloc[float32](c, -1)
		_, hugeErr := tutti.Alloc[float64](c, math.MaxInt/4)
		_, bytesErr := c.BroadcastBytes(ctx, nil, 2)
		mapped, err := tutti.Alloc[float32](c, 12)
		errs := []error{err}
		for want, err := range map[string]error{
			"AllReduce: dst has 11 elements, but src has 12":     c.AllReduce(ctx, of(other[1:]), of(s), tutti.Sum),
			"dst has 0 elements, but src has 12":                 c.AllReduce(ctx, none, of(s), tutti.Sum),
			"dst has type int32, but src has type float32":       c.AllReduce(ctx, tutti.Of(make([]int32, 12)), of(s), tutti.Sum),
			"dst and src overlap in part":                        c.AllReduce(ctx, of(s[1:]), of(s[:11]), tutti.Sum),
			"op is Op(0)":                                        c.AllReduce(ctx, of(s), of(s), 0),
			"op is Op(99)":                                       c.Reduce(ctx, of(s), of(s), 99, 0),
			"op is Op(6)":                                        c.AllReduce(ctx, tutti.Of([]int32{1}), tutti.Of([]int32{1}), tutti.Avg+1),
			"src was made of 7 bytes":                            c.AllReduce(ctx, of(s), tutti.OfBytes(make([]byte, 7), tutti.TypeOf[float32]()), tutti.Sum),
			"buf was made of 4 bytes":                            c.Broadcast(ctx, tutti.OfBytes(make([]byte, 4), 200), 0),
			"Broadcast: root is 2, but the ranks are 0 to 1":     c.Broadcast(ctx, of(s), 2),
			"Gather: root is -1":                                 c.Gather(ctx, of(s), of(other[:6]), -1),
			"BroadcastBytes: root is 2":                          bytesErr,
			"dst has 12 elements, but needs 10":                  c.AllGather(ctx, of(s), of(other[:5])),
			"src has 12 elements, but needs 14":                  c.ReduceScatter(ctx, of(other[:7]), of(s), tutti.Sum),
			"src has 0 elements, but needs 24":                   c.Scatter(ctx, of(s), none, me),
			fmt.Sprintf("src must be elements %d to", me*6):      c.AllGather(ctx, of(s), of(s[6-me*6:][:6])),
			"not a multiple of the 2 ranks":                      c.AllToAll(ctx, of(s[:5]), of(other[:5])),
			"AllGatherV: counts has 1 entries":                   c.AllGatherV(ctx, of(s), of(other), []int{12}),
			"counts[1] is -1":                                    c.AllGatherV(ctx, of(s), of(other), []int{13, -1}),
			"counts[1] is 9223372036854775807":                   c.GatherV(ctx, of(s), of(other), []int{13, math.MaxInt}, me),
			"dst has 12 elements, but counts adds up to 11":      c.AllGatherV(ctx, of(s), of(other), []int{5, 6}),
			fmt.Sprintf("dst has 1 elements, but counts[%d", me): c.ReduceScatterV(ctx, of(other[:1]), of(s), tutti.Sum, []int{5, 7}),
			"so must dstCounts and srcCounts":                    c.AllToAllV(ctx, of(s[1:]), of(s[:11]), []int{5, 6}, []int{5, 6}),
			"both are what this rank keeps":                      c.AllToAllV(ctx, of(s), of(other), []int{5, 7}, []int{7, 5}),
			"tutti: the communicator is nil":                     nobody.Err(),
			"Send: to is 2":                                      c.Send(ctx, of(s), 2, 0),
			"Recv: from is -1":                                   c.Recv(ctx, of(s), -1, 0),
			"tag is -1":                                          c.Recv(ctx, of(s), 0, -1),
			"sends[1]: Peer is 5":                                c.Exchange(ctx, nil, []tutti.Message{{}, {Peer: 5}}),
			"sends[0] and recvs[0] overlap":                      c.Exchange(ctx, []tutti.Message{{Buf: of(s[8:])}}, []tutti.Message{{Buf: of(s)}, {Buf: of(s[1:2])}}),
			"dst has 1 buffers, but src has 0":                   c.AllReduceMany(ctx, []tutti.Buffer{of(s)}, nil, tutti.Sum),
			"dst[0] and dst[1] overlap":                          c.AllReduceMany(ctx, []tutti.Buffer{of(s[:4]), of(s[3:7])}, []tutti.Buffer{of(other[:4]), of(other[:4])}, tutti.Sum),
			"at index 1: dst and src have type int8":             c.AllReduceMany(ctx, []tutti.Buffer{of(s), tutti.Of([]int8{})}, []tutti.Buffer{of(s), tutti.Of([]int8{})}, tutti.Sum),
			"ctx is nil":                                         c.Barrier(noContext),
			"the communicator is nil":                            nobody.Barrier(ctx),
			"fn is nil":                                          c.Go(ctx, nil).Wait(),
			"Alloc: n is -1":                                     allocErr,
			"not a possible length":                              hugeErr,
			"the buffer is 0 of the 48 bytes":                    c.Free(of(mapped[:0])),
			"Free: the buffer did not come from Alloc":           c.Free(of(s)),
		} {
			errs = append(errs, wantText(err, "tutti: ", want))
		}
		return errors.Join(append(errs,
			c.Free(of(mapped)), sumsRight(ctx, c, 10), c.Close(), c.Close(), c.Err(), nobody.Close(),
			wantText(c.Barrier(ctx), "Barrier: the communicator is closed"),
			wantText(c.Send(ctx, of(s), 0, 0), "the communicator is closed"))...)
	})
}

func TestBadSettingsListGoodOnes(t *testing.T) {
	nothing := func(context.Context, *tutti.Comm) error { return nil }
	for name, want := range map[string]string{"TUTTI_COPY": "sender", "TUTTI_ALGORITHM": "ring", "TUTTI_TRANSPORT": "shm", "TUTTI_STREAMS": "1 to 16"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, "fastest")
			if err := wantText(tutti.Local(t.Context(), 2, nothing), name, "fastest", want); err != nil {
				t.Error(err)
			}
		})
	}
	if err := errors.Join(
		wantText(tutti.Local(t.Context(), 0, nothing), "n is 0"),
		wantText(tutti.Local(t.Context(), 1, nothing, tutti.WithTimeout(0)), "WithTimeout"),
		wantText(tutti.Local(t.Context(), 1, nothing, tutti.WithRank(2, 2)), "no rank 2"),
	); err != nil {
		t.Error(err)
	}
}

func TestFreeRefusesMemoryInUse(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *tutti.Comm) error {
		s, err := tutti.Alloc[int32](c, 100)
		if err != nil {
			return err
		}
		// The send shows that the receive into s has been posted.
		pending := c.Go(ctx, func(ctx context.Context) error {
			return c.Exchange(ctx, []tutti.Message{{Buf: tutti.Of(s[50:]), Tag: 1}}, []tutti.Message{{Tag: 2}})
		})
		return errors.Join(c.Recv(ctx, tutti.Buffer{}, 0, 2), wantText(c.Free(tutti.Of(s)), "still using"),
			c.Send(ctx, tutti.Of(fill(make([]int32, 50), 3)), 0, 1), pending.Wait(),
			c.Close(), expect(s[50:], dataOf(3)), c.Free(tutti.Of(s)))
	})
}
