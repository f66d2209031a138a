package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/progress"
	"github.com/tutti/tutti/internal/shared"
)

// limit lowers one of the process's limits until the test ends, or restore is called.
func limit(t *testing.T, resource int, to uint64) (restore func()) {
	var before unix.Rlimit
	if err := cmp.Or(unix.Getrlimit(resource, &before), unix.Setrlimit(resource, &unix.Rlimit{Cur: to, Max: before.Max})); err != nil {
		t.Fatal(err)
	}
	restore = func() { _ = unix.Setrlimit(resource, &before) }
	t.Cleanup(restore)
	return restore
}

func TestARankThatCannotMakeALinkBlamesNoPeer(t *testing.T) {
	a, b := pair(t, quiet)
	limit(t, unix.RLIMIT_FSIZE, 1<<20)
	var errs [2]error
	both(t, a, b, func(c *Comm) error {
		errs[c.Rank()] = c.Collective(t.Context(), sum(1))
		return nil
	})
	own := func(err error) bool { return errors.Is(err, unix.EFBIG) && !errors.As(err, new(*fault.PeerError)) }
	if !own(errs[0]) && !own(errs[1]) {
		t.Errorf("the ranks got the errors %q", errs)
	}
}

// sumRight makes a call of sum on two ranks, and checks its result.
func sumRight(ctx context.Context, c *Comm, call *Call) error {
	src := buffer.As[float32](call.Src.Bytes())
	for i := range src {
		src[i] = float32(i * (c.Rank() + 1))
	}
	if err := c.Collective(ctx, call); err != nil {
		return err
	}
	for i, got := range buffer.As[float32](call.Dst.Bytes()) {
		if got != float32(3*i) {
			return fmt.Errorf("element %d of %d is %v on rank %d", i, len(src), got, c.Rank())
		}
	}
	return nil
}

func allocated(t *testing.T, n int) buffer.View {
	mem, err := shared.Alloc(4 * n)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = shared.Free(mem) })
	return buffer.FromBytes(mem, elem.Float32)
}

func TestStagingServesCallsOfAnyLength(t *testing.T) {
	a, b := pair(t, quiet)
	for _, n := range []int{2 << 10, 1<<16 - 1, 1 << 16, 1<<16 + 1, 3<<16 + 1025} {
		both(t, a, b, func(c *Comm) error { return sumRight(t.Context(), c, sum(n)) })
	}
}

// With no descriptor left a rank can neither make a staging buffer nor take a peer's memory, as when the kernel
// refuses it another mapping.
func TestMemoryThatCannotBeMappedIsCopied(t *testing.T) {
	const n = 1 << 20
	for _, mapped := range [][2]bool{{true, true}, {true, false}, {false, false}} {
		t.Run(fmt.Sprint(mapped), func(t *testing.T) {
			calls := [2]*Call{sum(n), sum(n)}
			for rank, call := range calls {
				if mapped[rank] {
					call.Dst, call.Src = allocated(t, n), allocated(t, n)
				}
			}
			a, b := pair(t, quiet)
			both(t, a, b, func(c *Comm) error { return sumRight(t.Context(), c, sum(1)) })
			defer limit(t, unix.RLIMIT_NOFILE, 0)()
			both(t, a, b, func(c *Comm) error {
				call, other := calls[c.Rank()], 1-c.Rank()
				err := cmp.Or(sumRight(t.Context(), c, call),
					c.Exchange(t.Context(), []Message{{Buf: call.Dst, Peer: other}}, []Message{{Buf: call.Src, Peer: other}}))
				if got := buffer.As[float32](call.Dst.Bytes())[n-1]; err == nil && got != float32((n-1)*(other+1)) {
					err = fmt.Errorf("rank %d has received %v", c.Rank(), got)
				}
				return err
			})
		})
	}
}

func TestAShareThatOneRankCannotMapIsLeftToThePlan(t *testing.T) {
	const n = 1 << 20
	fresh, known := sum(n), sum(n)
	known.Dst, known.Src, fresh.Dst, fresh.Src = allocated(t, n), allocated(t, n), allocated(t, n), allocated(t, n)
	a, b := pair(t, quiet)
	for _, first := range []*Call{sum(n), fresh} {
		calls := [2]*Call{first, known}
		if first == fresh {
			defer limit(t, unix.RLIMIT_NOFILE, 0)()
		}
		both(t, a, b, func(c *Comm) error { return sumRight(t.Context(), c, calls[c.Rank()]) })
	}
}

func TestCloseEndsACallOfAnotherGoroutine(t *testing.T) {
	a, _ := pair(t, quiet)
	ended := make(chan error)
	go func() { ended <- a.Collective(t.Context(), sum(1<<20)) }()
	whileWaiting(a, func(*progress.Request) {})
	_ = a.Close() // whichever of the two returns first reports the failure
	if err := <-ended; !errors.Is(err, ErrClosed) {
		t.Errorf("got the error %v", err)
	}
}
