package elastic

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job"
)

// ErrLeft is the error of Next on a member that has been told to leave.
var ErrLeft = errors.New("it was told to stop")

// pollTime is the pause between two looks for newcomers, in a job that cannot go on without them.
const pollTime = 20 * time.Millisecond

// Start takes over the communicator that Join has returned. The first members all get the state of their rank 0, and a
// newcomer gets that of the job.
func Start(ctx context.Context, c *comm.Comm, state State) (*Run, error) {
	r, have := &Run{comm: c, state: state}, initialState
	if c.Census().Epoch > 0 {
		have = noState
	}
	if err := r.share(ctx, have); err != nil {
		return nil, err
	}
	if err := r.settle(ctx, true); err != nil {
		return nil, err
	}
	return r, nil
}

// Leave has this member leave in Next, at the end of the step whose next transaction tells the others so.
func (r *Run) Leave() { r.leaving.Store(true) }

// Next is for all members to call between two steps, when their states are equal. It lets members leave and newcomers
// enter, and waits while there are too few.
func (r *Run) Next(ctx context.Context) error {
	if r.Skip() {
		return nil
	}
	if !r.stepped {
		if err := r.poll(ctx); err != nil {
			return err
		}
	}
	return r.settle(ctx, false)
}

// Skip takes the place of Next if that has nothing to do, and reports whether it has.
func (r *Run) Skip() bool {
	skip := r.stepped && r.latest.sum == news{} && !r.short()
	r.stepped = r.stepped && !skip
	return skip
}

func (r *Run) short() bool { return r.latest.comm.Size() < r.comm.Config().Elastic }

// poll commits a transaction that has only news.
func (r *Run) poll(ctx context.Context) error {
	return r.Do(ctx, func(*comm.Comm) error { return nil })
}

// settle acts on the latest news, which is the same on all members, until a step can begin. Unless there are too
// few, the job grows at most once between two steps.
func (r *Run) settle(ctx context.Context, grown bool) (err error) {
	config, since := r.comm.Config(), time.Now()
	var stopLog func()
	for err == nil {
		switch news := r.latest.sum; {
		case news.waiting > 0 && (!grown || r.short() && news.leaving == 0): // first, as those who leave may be the last
			err, grown = r.grow(ctx), true
		case r.latest.own.leaving > 0:
			return r.quit(ErrLeft)
		case news.leaving > 0:
			err = r.poll(ctx)
		case !r.short():
			r.stepped, r.expired = false, false
			return nil
		case news.expired > 0:
			return r.quit(fmt.Errorf("tutti: the job has had %d of the %d ranks that it needs for %v, and no newcomer has come",
				r.latest.comm.Size(), config.Elastic, job.JoinTime))
		default:
			if stopLog == nil {
				stopLog = config.LogWait("the next step", func() string { return "newcomers" }, "needed", config.Elastic)
				defer stopLog()
			}
			time.Sleep(pollTime)
			r.expired = time.Since(since) > job.JoinTime
			err = r.poll(ctx)
		}
	}
	return err
}

// grow admits the newcomers, and gives them the state. A Grow that admits none may fail on only some members, so it is
// a transaction. One that admits some does so on all.
func (r *Run) grow(ctx context.Context) error {
	for {
		members := r.comm.Size()
		next, failure := r.comm.Grow(ctx)
		if failure == nil {
			if r.comm = next; next.Size() > members {
				r.committed, r.held, r.expired = 0, 0, false
				return r.share(ctx, presentState)
			}
		}
		if done, err := r.Commit(ctx, failure); done || err != nil {
			return err
		}
	}
}
