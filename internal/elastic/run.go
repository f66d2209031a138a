// Package elastic keeps data-parallel training going while members are lost and newcomers enter.
//
// The work is a series of transactions. Each is some collectives, which the caller can repeat, and then [Run.Commit].
// A transaction is either committed on all survivors, with the results of one set of ranks, or on none, and then they
// repeat it without the lost.
//
// A member holds a transaction once all its calls have succeeded, and commits when a barrier shows that all do. If
// that fails, the survivors agree on whether each of them holds it. If so they commit. If not, nobody can have passed
// the barrier, not even a rank that is lost since. So no two processes ever apply different results.
package elastic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/plan"
)

// A Run is one member's part. Only Leave may be called beside another method. After any error the member has left.
type Run struct {
	comm    *comm.Comm
	state   State
	leaving atomic.Bool
	lost    *fault.PeerError // the latest loss
	expired bool             // this member has waited too long for newcomers

	committed, held uint64 // transactions of this epoch
	attempt, latest round  // the one that is held, and the one that was committed last
	stepped         bool   // one was committed since Next
}

// A round is who took part in a transaction, and what they told each other.
type round struct {
	comm     *comm.Comm // only for its ranks; it may be closed
	own, sum news
}

// news travels with each transaction, so that the end of a step needs no call of its own.
type news struct{ waiting, leaving, expired int64 }

// Comm returns the communicator for the present transaction.
func (r *Run) Comm() *comm.Comm { return r.comm }

// Participants returns the communicator of the latest transaction that was committed. It is the same on all members,
// but may be closed, and so is good only for its ranks.
func (r *Run) Participants() *comm.Comm { return r.latest.comm }

// Do makes fn's calls a transaction, and repeats it until it is committed.
func (r *Run) Do(ctx context.Context, fn func(*comm.Comm) error) error {
	for {
		if done, err := r.Commit(ctx, fn(r.comm)); done || err != nil {
			return err
		}
	}
}

// Commit ends a transaction, whose calls may still be queued, and reports whether it stands. If not, the caller
// repeats it on the new [Run.Comm]. failure is the caller's own error, or that of one of the calls.
func (r *Run) Commit(ctx context.Context, failure error) (bool, error) {
	if r.Confirm(ctx, failure) {
		return true, nil
	}
	return r.Recover(ctx, failure)
}

// Confirm is the first half of Commit, and all of it unless something has failed.
func (r *Run) Confirm(ctx context.Context, failure error) bool {
	c := r.comm
	if failure != nil {
		c.Abort(failure)
	}
	err := c.InTurn(ctx, func() error {
		told := []int64{int64(c.Waiting()), count(r.leaving.Load()), count(r.expired)}
		own := news{told[0], told[1], told[2]}
		if err := call(ctx, c, plan.Request{Operation: plan.AllReduce, Op: elem.Sum}, buffer.Of(told, elem.Int64)); err != nil {
			return err
		}
		r.held, r.attempt = r.committed+1, round{c, own, news{told[0], told[1], told[2]}}
		r.setVoters()
		return call(ctx, c, plan.Request{Operation: plan.Barrier}, buffer.View{})
	})
	if err != nil {
		c.Abort(err) // if it was refused
		return false
	}
	r.commit()
	return true
}

// Recover is the second half of Commit.
func (r *Run) Recover(ctx context.Context, failure error) (bool, error) {
	lost, ok := errors.AsType[*fault.PeerError](r.comm.Err())
	if !ok {
		return false, r.quit(cmp.Or(failure, r.comm.Usable(), r.comm.Err()))
	}
	next, reached, err := r.comm.ShrinkAt(ctx, r.held)
	if err != nil {
		return false, r.quit(fmt.Errorf("%w; before that, %w", err, lost))
	}
	if next.Rank() == 0 {
		next.Config().Log.Warn(fmt.Sprintf("tutti: going on with %d of %d ranks: %v", next.Size(), r.comm.Size(), lost))
	}
	if r.comm, r.lost = next, lost; reached <= r.committed {
		r.held = r.committed
		r.setVoters()
		return false, nil
	}
	r.commit()
	return true, nil
}

func (r *Run) commit() {
	r.committed, r.latest, r.stepped = r.held, r.attempt, true
	r.setVoters()
}

// setVoters has all newcomers count from their first transaction after the one that has given them the state. No
// member commits that before all hold it, so no two are more than one stage apart.
func (r *Run) setVoters() {
	const first = 2
	switch {
	case r.held < first:
		r.comm.SetVoters(job.EldersVote)
	case r.committed < first:
		r.comm.SetVoters(job.BothVote)
	case r.held == first:
		r.comm.SetVoters(job.AllVote)
	}
}

// quit takes this member out of the job, tells the others why, and returns that cause.
func (r *Run) quit(cause error) error {
	r.comm.Abort(cause)
	r.comm.Acknowledge()
	_ = r.comm.Close() // the cause says more
	return cause
}

// Abort leaves the job at once. The others go on, and are told the cause.
func (r *Run) Abort(cause error) { _ = r.quit(cause) }

// Close leaves the job. The loss of a participant of the latest transaction is an error, since nobody has taken over
// what that one was to do next, such as saving the result.
func (r *Run) Close() error {
	if errors.Is(r.comm.Usable(), comm.ErrClosed) {
		return nil
	}
	_ = r.comm.Close() // Err has that too
	lost, ok := errors.AsType[*fault.PeerError](r.comm.Err())
	switch {
	case r.comm.Size() < r.latest.comm.Size():
		lost = r.lost
	case !ok:
		return r.comm.Err()
	case lost.Rank == r.comm.Rank(): // the others train on, and have missed this one
		return nil
	}
	return fmt.Errorf("tutti: after the last step, %w; what it had left to do is not done", lost)
}

func count(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

// call makes a collective in place.
func call(ctx context.Context, c *comm.Comm, r plan.Request, buf buffer.View) error {
	k := comm.Call{Request: r, Dst: buf}
	if r.Operation == plan.AllReduce {
		k.Src = buf
	}
	if err := c.Check(&k); err != nil {
		return err
	}
	return c.Collective(ctx, &k)
}
