package tutti_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/comm"
)

// memoryMixes say which ranks use memory from Alloc.
var memoryMixes = map[string]func(rank int) bool{
	"ordinary": func(int) bool { return false },
	"mapped":   func(int) bool { return true },
	"mixed":    func(rank int) bool { return rank%2 == 0 },
}

func blockLengths() []int {
	if testing.Short() {
		return []int{0, 1, 1001, 70_001}
	}
	return []int{0, 1, 2, 1001, 70_001, 700_003}
}

// everyCollective runs each of the even collectives on blocks of n elements, which start one element
// into a and b, and so are not aligned.
func everyCollective(ctx context.Context, c *tutti.Comm, a, b []int32, n int) error {
	me, size := c.Rank(), c.Size()
	root := n % size
	src, dst := fill(a[1:][:n*size], me), b[1:][:n*size]
	of := tutti.Of[int32]
	atRoot := func(err error) error {
		if me != root {
			return nil
		}
		return err
	}
	gathered := func(i int) int32 { return pattern(i/n, i%n) }
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"Barrier", func() error { return c.Barrier(ctx) }},
		{"AllReduce", func() error {
			return cmp.Or(c.AllReduce(ctx, of(dst), of(src), tutti.Sum), expect(dst, sumOf(size)))
		}},
		{"AllReduce in place", func() error {
			return cmp.Or(c.AllReduce(ctx, of(fill(dst, me)), of(dst), tutti.Sum), expect(dst, sumOf(size)))
		}},
		{"Reduce", func() error {
			return cmp.Or(c.Reduce(ctx, of(dst), of(src), tutti.Sum, root), atRoot(expect(dst, sumOf(size))))
		}},
		{"Broadcast", func() error {
			return cmp.Or(c.Broadcast(ctx, of(fill(dst, me)), root), expect(dst, dataOf(root)))
		}},
		{"ReduceScatter", func() error {
			return cmp.Or(c.ReduceScatter(ctx, of(dst[:n]), of(src), tutti.Sum),
				expect(dst[:n], func(i int) int32 { return sumOf(size)(me*n + i) }))
		}},
		{"AllGather", func() error { return cmp.Or(c.AllGather(ctx, of(dst), of(src[:n])), expect(dst, gathered)) }},
		{"Gather", func() error {
			return cmp.Or(c.Gather(ctx, of(dst), of(src[:n]), root), atRoot(expect(dst, gathered)))
		}},
		{"Scatter", func() error {
			return cmp.Or(c.Scatter(ctx, of(dst[:n]), of(src), root),
				expect(dst[:n], func(i int) int32 { return pattern(root, me*n+i) }))
		}},
		{"AllToAll", func() error {
			return cmp.Or(c.AllToAll(ctx, of(dst), of(src)), expect(dst, func(i int) int32 { return pattern(i/n, me*n+i%n) }))
		}},
	} {
		clear(dst)
		if err := step.run(); err != nil {
			return fmt.Errorf("%s of blocks of %d: %w", step.name, n, err)
		}
	}
	return expect(src, dataOf(me))
}

func collectivesOn(t *testing.T, mapped func(rank int) bool, lengths []int) rankFunc {
	return func(ctx context.Context, c *tutti.Comm) error {
		room := 1 + c.Size()*lengths[len(lengths)-1]
		a, b := memory(t, c, room, mapped(c.Rank())), memory(t, c, room, mapped(c.Rank()))
		for _, n := range lengths {
			if err := everyCollective(ctx, c, a, b, n); err != nil {
				return err
			}
		}
		return nil
	}
}

func TestCollectives(t *testing.T) {
	for _, ranks := range []int{1, 2, 3, 5} {
		onTransports(t, ranks, collectivesOn(t, memoryMixes["ordinary"], blockLengths()))
		for _, mix := range []string{"mapped", "mixed"} {
			t.Run(fmt.Sprintf("%s/%d", mix, ranks), func(t *testing.T) {
				onRanks(t, ranks, collectivesOn(t, memoryMixes[mix], blockLengths()))
			})
		}
	}
}

// Otherwise ranks that outnumber this machine's cores would never spin, nor get the rings and plans of a large host.
func TestCollectivesAsIfEachRankHadACore(t *testing.T) {
	comm.Dedicated.Store(true)
	defer comm.Dedicated.Store(false)
	for _, ranks := range []int{3, 8} {
		onRanks(t, ranks, collectivesOn(t, memoryMixes["mixed"], []int{0, 1, 1001, 70_001}))
	}
}

func TestCollectivesOverTLS(t *testing.T) {
	t.Setenv("TUTTI_TLS", "1")
	onRanks(t, 3, collectivesOn(t, memoryMixes["ordinary"], blockLengths()), tutti.WithTransport("tcp"))
}

func TestEachWayOfCopying(t *testing.T) {
	for _, route := range []string{"staged-stream", "receiver-stream", "sender-cached", "sender-stream", "auto-stream"} {
		for mix, mapped := range memoryMixes {
			t.Run(route+"/"+mix, func(t *testing.T) {
				t.Setenv("TUTTI_COPY", route)
				onRanks(t, 2, collectivesOn(t, mapped, []int{1, 17, 70_001}))
			})
		}
	}
}

func TestOverTwoGiB(t *testing.T) {
	if testing.Short() {
		t.Skip("takes 4 GiB of memory")
	}
	const n = 1<<31 + 12345
	onRanks(t, 2, func(ctx context.Context, c *tutti.Comm) error {
		s := bytes.Repeat([]byte{byte(c.Rank() + 1)}, n)
		s[n-1] = 100
		if err := c.AllReduce(ctx, tutti.Of(s), tutti.Of(s), tutti.Sum); err != nil {
			return err
		}
		if threes := bytes.Count(s, []byte{3}); threes != n-1 || s[n-1] != 200 {
			return fmt.Errorf("%d of %d sums are right, and the last is %d", threes, n-1, s[n-1])
		}
		if c.Rank() == 0 {
			s[n-1] = 7
			return c.Send(ctx, tutti.Of(s), 1, 0)
		}
		if err := c.Recv(ctx, tutti.Of(s), 0, 0); err != nil || s[n-1] != 7 {
			return errors.Join(err, fmt.Errorf("the last byte of the message is %d", s[n-1]))
		}
		return nil
	})
}

func TestAllReduceMany(t *testing.T) {
	lengths := []int{3, 0, 100_000, 1}
	for range 40 {
		lengths = append(lengths, 9001) // more than one batch
	}
	onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		var results [][]int32
		var dst, src []tutti.Buffer
		for i, n := range lengths {
			in := fill(make([]int32, n), c.Rank())
			out := in
			if i%2 == 0 {
				out = make([]int32, n)
			}
			results, dst, src = append(results, out), append(dst, tutti.Of(out)), append(src, tutti.Of(in))
		}
		err := cmp.Or(c.AllReduceMany(ctx, dst, src, tutti.Sum), c.AllReduceMany(ctx, nil, nil, tutti.Sum))
		for _, out := range results {
			err = cmp.Or(err, expect(out, sumOf(3)))
		}
		return err
	})
}

func TestBroadcastBytes(t *testing.T) {
	onTransports(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		for root, want := range [][]byte{[]byte("hello"), {}, bytes.Repeat([]byte("tutti"), 100_000)} {
			data := []byte("ignored")
			if c.Rank() == root {
				data = want
			}
			got, err := c.BroadcastBytes(ctx, data, root)
			if err != nil || !bytes.Equal(got, want) {
				return errors.Join(err, fmt.Errorf("got %d bytes from rank %d, want %d", len(got), root, len(want)))
			}
		}
		return nil
	})
}

func TestSplit(t *testing.T) {
	onTransports(t, 5, func(ctx context.Context, c *tutti.Comm) error {
		color := []int{7, 3, 7, -1, 7}[c.Rank()]
		child, err := c.Split(ctx, color, []int{1, 0, 0, 0, 1}[c.Rank()])
		if err != nil {
			return err
		}
		if color < 0 {
			if child != nil {
				return errors.New("a negative color got a communicator")
			}
			return c.Barrier(ctx)
		}
		got, want := [2]int{child.Rank(), child.Size()}, [][2]int{{1, 3}, {0, 1}, {0, 3}, {}, {2, 3}}[c.Rank()]
		if got != want || child.LocalRank() != got[0] || child.LocalSize() != got[1] {
			return fmt.Errorf("rank and size are %v, and locally %d and %d; want %v", got, child.LocalRank(), child.LocalSize(), want)
		}
		// The child outlives its parent.
		return cmp.Or(c.Barrier(ctx), c.Close(), sumsRight(ctx, child, 5000), child.Close())
	})
}
