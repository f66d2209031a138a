package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// patience bounds what should be quick, generously enough for a loaded machine.
const patience = 2 * time.Minute

type rankFunc = func(ctx context.Context, c *tutti.Comm) error

// onRanks runs fn on n ranks, and fails the test if any returns an error.
func onRanks(t *testing.T, n int, fn rankFunc, opts ...tutti.Option) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := tutti.Local(ctx, n, fn, opts...); err != nil {
		t.Fatal(err)
	}
}

// onTransports does so over each transport, in a subtest.
func onTransports(t *testing.T, n int, fn rankFunc, opts ...tutti.Option) {
	t.Helper()
	for _, transport := range []string{"shm,tcp", "tcp"} {
		t.Run(fmt.Sprintf("%s/%d", transport[:3], n), func(t *testing.T) {
			onRanks(t, n, fn, append(opts, tutti.WithTransport(transport))...)
		})
	}
}

// pattern is element i of a rank's data.
func pattern(rank, i int) int32 { return int32(rank*1_000_003 + i*7 + 1) }

// memory returns n elements, from Alloc if mapped is set. Those are freed when the test ends.
func memory(t *testing.T, c *tutti.Comm, n int, mapped bool) []int32 {
	if !mapped {
		return make([]int32, n)
	}
	s, err := tutti.Alloc[int32](c, n)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := c.Free(tutti.Of(s)); err != nil {
			t.Error(err)
		}
	})
	return s
}

func fill(s []int32, rank int) []int32 {
	for i := range s {
		s[i] = pattern(rank, i)
	}
	return s
}

func expect(s []int32, want func(i int) int32) error {
	for i, got := range s {
		if got != want(i) {
			return fmt.Errorf("element %d of %d is %d, want %d", i, len(s), got, want(i))
		}
	}
	return nil
}

func dataOf(rank int) func(int) int32 { return func(i int) int32 { return pattern(rank, i) } }

func sumOf(ranks int) func(int) int32 {
	var first int32
	for rank := range ranks {
		first += pattern(rank, 0)
	}
	return func(i int) int32 { return first + int32(ranks)*(pattern(0, i)-pattern(0, 0)) }
}

// sumsRight all-reduces n elements and checks them.
func sumsRight(ctx context.Context, c *tutti.Comm, n int) error {
	s := fill(make([]int32, n), c.Rank())
	if err := c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum); err != nil {
		return err
	}
	return expect(s, sumOf(c.Size()))
}

// wantText returns an error unless err's message has all of parts.
func wantText(err error, parts ...string) error {
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			return fmt.Errorf("got the error %q, want one with %q", fmt.Sprint(err), part)
		}
	}
	return nil
}

// wantPeer returns an error unless err is a *PeerError for a rank, and its message has all of parts.
func wantPeer(err error, rank int, parts ...string) error {
	if peer, ok := errors.AsType[*tutti.PeerError](err); !ok || peer.Rank != rank {
		return fmt.Errorf("got the error %q, want a *PeerError for rank %d", fmt.Sprint(err), rank)
	}
	return wantText(err, parts...)
}
