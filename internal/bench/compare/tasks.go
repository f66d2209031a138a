//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
)

// A task is n pieces of work for two ranks, whose time should grow no faster than n.
type task struct {
	name, title string
	n           int
	aim         time.Duration // for 10 n; 0 for none
	files       int           // descriptors that a piece may hold

	// run is one rank's part. It returns the number of wrong values.
	run func(ctx context.Context, c *tutti.Comm, n int) (wrong int, err error)
}

var tasks = []task{
	{name: "exchange", title: "messages of one `Exchange`, in random order", n: 6000, aim: time.Second, run: exchangeShuffled},
	{name: "waiting", title: "goroutines that wait in `Recv`", n: 2000, run: waitInRecv},
	{name: "alloc", title: "`Alloc`, then `Free`", n: 1000, files: 1, run: allocThenFree},
	{name: "split", title: "`Split`, then `Close`", n: 500, run: splitThenClose},
	{name: "uneven", title: "`AllToAllV`, new counts in each call", n: 2000, run: unevenCalls(true)},
	{name: "uneven-unchanged", title: "`AllToAllV`, unchanged counts", n: 2000, run: unevenCalls(false)},
}

func (t task) batch(ctx context.Context, c *tutti.Comm, n int) (b bench.Batch, err error) {
	runtime.GC() // of the last run's garbage
	if err := c.Barrier(ctx); err != nil {
		return b, err
	}
	start := time.Now()
	b.Wrong, err = t.run(ctx, c, n)
	b.Timed = time.Since(start)
	return b, err
}

// sequence returns the n numbers from first on.
func sequence(first, n int) []int {
	values := make([]int, n)
	for i := range values {
		values[i] = first + i
	}
	return values
}

// outOfSequence counts the values that are not those from first on.
func outOfSequence(values []int, first int) (wrong int) {
	for i, v := range values {
		if v != first+i {
			wrong++
		}
	}
	return wrong
}

// shuffled returns a message for each value, whose tag is its index, in random order.
func shuffled(values []int, peer int) []tutti.Message {
	messages := make([]tutti.Message, len(values))
	for i, tag := range rand.Perm(len(values)) {
		messages[i] = tutti.Message{Buf: tutti.Of(values[tag : tag+1]), Peer: peer, Tag: tag}
	}
	return messages
}

func exchangeShuffled(ctx context.Context, c *tutti.Comm, n int) (int, error) {
	if c.Rank() == 0 {
		return 0, c.Exchange(ctx, nil, shuffled(sequence(1, n), 1))
	}
	got := make([]int, n)
	err := c.Exchange(ctx, shuffled(got, 0), nil)
	return outOfSequence(got, 1), err
}

// waitInRecv has rank 0 send once all of rank 1's goroutines have started.
func waitInRecv(ctx context.Context, c *tutti.Comm, n int) (int, error) {
	if c.Rank() == 0 {
		err := c.Barrier(ctx)
		for _, m := range shuffled(sequence(1, n), 1) {
			if err == nil {
				err = c.Send(ctx, m.Buf, m.Peer, m.Tag)
			}
		}
		return 0, err
	}
	got := make([]int, n)
	wait := startRecvs(ctx, c, shuffled(got, 0))
	if err := c.Barrier(ctx); err != nil {
		return 0, err
	}
	err := wait()
	return outOfSequence(got, 1), err
}

// startRecvs receives each message on a goroutine of its own, and returns once all of those run.
func startRecvs(ctx context.Context, c *tutti.Comm, messages []tutti.Message) (wait func() error) {
	var started, done sync.WaitGroup
	started.Add(len(messages))
	errs := make([]error, len(messages))
	for i, m := range messages {
		done.Go(func() {
			started.Done()
			errs[i] = c.Recv(ctx, m.Buf, m.Peer, m.Tag)
		})
	}
	started.Wait()
	return func() error {
		done.Wait()
		return errors.Join(errs...)
	}
}

// allocThenFree holds all n allocations at once.
func allocThenFree(_ context.Context, c *tutti.Comm, n int) (wrong int, err error) {
	held := make([][]int, n)
	for i := range held {
		if held[i], err = tutti.Alloc[int](c, 512); err != nil {
			return 0, err
		}
		held[i][0] += i + 1
	}
	for i, values := range held {
		wrong += outOfSequence(values[:1], i+1)
		if err := c.Free(tutti.Of(values)); err != nil {
			return 0, err
		}
	}
	return wrong, nil
}

// splitThenClose holds all n communicators at once, and makes a call on each.
func splitThenClose(ctx context.Context, c *tutti.Comm, n int) (wrong int, err error) {
	parts, sums := make([]*tutti.Comm, n), make([]int, n)
	for i := range parts {
		if parts[i], err = c.Split(ctx, 0, 0); err != nil {
			return 0, err
		}
		mine := []int{1, i}[c.Rank():][:1]
		if err := parts[i].AllReduce(ctx, tutti.Of(sums[i:i+1]), tutti.Of(mine), tutti.Sum); err != nil {
			return 0, err
		}
	}
	for _, part := range parts {
		if err := part.Close(); err != nil {
			return 0, err
		}
	}
	return outOfSequence(sums, 1), nil
}

// unevenCalls makes calls whose blocks have 1 to 63 elements: drawn anew for each call, or always their mean.
func unevenCalls(change bool) func(context.Context, *tutti.Comm, int) (int, error) {
	const most = 63
	return func(ctx context.Context, c *tutti.Comm, n int) (wrong int, err error) {
		seed := []uint64{rand.Uint64()} // so that no run finds the calls of the last in a cache
		if err := c.Broadcast(ctx, tutti.Of(seed), 0); err != nil {
			return 0, err
		}
		random, me := rand.New(rand.NewPCG(seed[0], 0)), c.Rank()
		dst, values := make([]int, 2*most), sequence(0, 2*n+2*most)
		counts := [2][]int{{most/2 + 1, most/2 + 1}, {most/2 + 1, most/2 + 1}} // by sender, then by receiver
		dstCounts := make([]int, 2)
		for i := range n {
			for sender, sent := range counts {
				if change {
					sent[0], sent[1] = 1+random.IntN(most), 1+random.IntN(most)
				}
				dstCounts[sender] = sent[me]
			}
			src, got := values[me*n+i:][:counts[me][0]+counts[me][1]], dst[:dstCounts[0]+dstCounts[1]]
			if err := c.AllToAllV(ctx, tutti.Of(got), tutti.Of(src), dstCounts, counts[me]); err != nil {
				return 0, err
			}
			for sender, sent := range counts {
				wrong += outOfSequence(got[:sent[me]], sender*n+i+me*sent[0])
				got = got[sent[me]:]
			}
		}
		return wrong, nil
	}
}
