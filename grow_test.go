package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti"
)

// A growingJob is a job at an address, to which a test adds ranks.
type growingJob struct {
	t    *testing.T
	ctx  context.Context
	addr string
	opts []tutti.Option
}

func newGrowingJob(t *testing.T, opts ...tutti.Option) *growingJob {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return &growingJob{t, ctx, freeAddress(t), append(opts, tutti.WithToken(t.Name()), tutti.WithLogger(slog.New(slog.DiscardHandler)))}
}

func (j *growingJob) found(n int) []*tutti.Comm {
	comms := make([]*tutti.Comm, n)
	j.each(comms, func(rank int, _ *tutti.Comm) (*tutti.Comm, error) {
		return tutti.Join(j.ctx, slices.Concat(j.opts, []tutti.Option{tutti.WithRank(rank, n), tutti.WithAddr(j.addr)})...)
	})
	return comms
}

// each replaces each of comms by what fn returns for it.
func (j *growingJob) each(comms []*tutti.Comm, fn func(i int, c *tutti.Comm) (*tutti.Comm, error)) {
	j.t.Helper()
	if err := together(len(comms), func(i int) (err error) {
		comms[i], err = fn(i, comms[i])
		return err
	}); err != nil {
		j.t.Fatal(err)
	}
}

// add has n newcomers join with some options, and returns the communicators of all once they are in.
func (j *growingJob) add(comms []*tutti.Comm, n int, opts ...tutti.Option) []*tutti.Comm {
	j.t.Helper()
	comms = append(comms, make([]*tutti.Comm, n)...)
	j.each(comms, func(_ int, c *tutti.Comm) (_ *tutti.Comm, err error) {
		if c == nil {
			c, err = tutti.Join(j.ctx, slices.Concat(j.opts, opts)...)
		}
		for ; err == nil && c.Size() < len(comms); time.Sleep(time.Millisecond) {
			c, err = c.Grow(j.ctx)
		}
		if err == nil {
			err = sumsRight(j.ctx, c, 100_000)
		}
		return c, err
	})
	slices.SortFunc(comms, func(a, b *tutti.Comm) int { return a.Rank() - b.Rank() })
	return comms
}

// drop closes the first n, and shrinks the others.
func (j *growingJob) drop(comms []*tutti.Comm, n int) []*tutti.Comm {
	j.t.Helper()
	j.each(comms, func(i int, c *tutti.Comm) (*tutti.Comm, error) {
		if c.Abort(nil); i < n {
			return nil, c.Close()
		}
		return c.Shrink(j.ctx)
	})
	return comms[n:]
}

func (j *growingJob) wantIDs(comms []*tutti.Comm, want ...int) {
	j.t.Helper()
	for _, c := range comms {
		ids := make([]int, c.Size())
		for rank := range ids {
			ids[rank] = c.ID(rank)
		}
		if !slices.Equal(ids, want) {
			j.t.Fatalf("rank %d has the ids %v, want %v", c.Rank(), ids, want)
		}
	}
}

func TestGrowOutlivesAllFirstMembers(t *testing.T) {
	for _, transport := range []string{"shm,tcp", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			j := newGrowingJob(t, tutti.WithTransport(transport))
			comms := j.add(j.found(1), 1, tutti.WithJoin(j.addr))
			j.wantIDs(comms, 0, 1)
			comms = j.add(comms, 3, tutti.WithJoin(j.addr))
			j.wantIDs(comms, 0, 1, 2, 3, 4)
			comms = j.add(j.drop(comms, 4), 2, tutti.WithJoin(j.addr))
			j.wantIDs(comms, 4, 5, 6)
			j.drop(comms, 3)
		})
	}
}

func TestARankThatIsStartedAgainEntersAsANewcomer(t *testing.T) {
	t.Setenv("TUTTI_ELASTIC", "1")
	j := newGrowingJob(t)
	comms := j.found(2)
	for rank := range 2 {
		comms = j.add(j.drop(comms, 1), 1, tutti.WithRank(rank, 2), tutti.WithAddr(j.addr))
		j.wantIDs(comms, rank+1, rank+2)
	}
	j.drop(comms, 2)
}

func TestGrowWithNobodyWaiting(t *testing.T) {
	onRanks(t, 3, func(ctx context.Context, c *tutti.Comm) error {
		if same, err := c.Grow(ctx); same != c || err != nil {
			return fmt.Errorf("got %p and %v, want %p", same, err, c)
		}
		part, err := c.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		_, err = part.Grow(ctx)
		return errors.Join(wantText(err, "Grow", "comes from Split"), sumsRight(ctx, part, 10), part.Close())
	})
}

func TestANewcomerThatDoesNotFitIsRefused(t *testing.T) {
	t.Setenv("TUTTI_ELASTIC", "1")
	j := newGrowingJob(t)
	comms := j.found(2)
	for want, opts := range map[string][]tutti.Option{
		"TUTTI_TRANSPORT differs":      {tutti.WithTransport("tcp")},
		"was refused at " + j.addr:     {tutti.WithToken("another")},
		"no member has answered":       {tutti.WithJoin(freeAddress(t)), tutti.WithTimeout(200 * time.Millisecond)},
		`TUTTI_JOIN="b07": write a me`: {tutti.WithJoin("b07")},
	} {
		_, err := tutti.Join(j.ctx, slices.Concat(j.opts, []tutti.Option{tutti.WithJoin(j.addr)}, opts)...)
		if err := wantText(err, want); err != nil {
			t.Error(err)
		}
	}
	j.drop(j.add(comms, 1, tutti.WithJoin(j.addr)), 3)
}

func TestElasticMembersCloseTogether(t *testing.T) {
	t.Setenv("TUTTI_ELASTIC", "1")
	j := newGrowingJob(t)
	var lastIsClosing atomic.Bool
	j.each(j.found(3), func(rank int, c *tutti.Comm) (*tutti.Comm, error) {
		if rank == 2 {
			time.Sleep(100 * time.Millisecond)
			lastIsClosing.Store(true)
		}
		if err := c.Close(); err != nil || !lastIsClosing.Load() {
			return nil, fmt.Errorf("Close has returned %v, and the last rank's has begun: %v", err, lastIsClosing.Load())
		}
		return nil, nil
	})

	// One that the others still need is not held, even if it has never talked to them.
	j.each(j.found(3), func(rank int, c *tutti.Comm) (_ *tutti.Comm, err error) {
		if rank > 0 {
			err = wantPeer(c.Barrier(j.ctx), 0, "closed")
		}
		return nil, errors.Join(err, c.Close())
	})
}
