// Package elastic is for data-parallel training that loses no step when ranks die, and takes newcomers in as it goes.
//
//	run, err := elastic.Join(ctx, state)
//	...
//	defer run.Close()
//	for state.Step < steps {
//		err = run.Do(ctx, func(c *tutti.Comm) error {
//			gradient(grad, state, c.Rank(), c.Size())
//			return c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Avg)
//		})
//		...
//		state.Update(grad)
//		err = run.Next(ctx)
//		...
//	}
//
// "tutti run --elastic MIN" replaces the ranks that are lost. Each member must hold the whole state, so this does not
// cover sharded models. After any error the process is no member any more.
package elastic

import (
	"context"
	"errors"
	"io"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elastic"
)

// A State is all that a newcomer needs: the weights, the optimizer's values, the number of the step.
type State interface {
	// Save writes the state. An error of w must be returned.
	Save(w io.Writer) error

	// Load replaces the state by what another member's Save has written. After an error of r it is called again.
	Load(r io.Reader) error
}

// ErrLeft is the error of [Run.Next] after [Run.Leave].
var ErrLeft = errors.New("tutti: this rank has left the job, as it was told to")

// A Run is one member's part in the training. Only Leave may be called beside another method.
type Run struct{ inner *elastic.Run }

// Join is [tutti.Join]. It also gives the first members the state of their rank 0, and a newcomer that of the job.
// A newcomer's Join returns when the members' [Run.Next] does.
func Join(ctx context.Context, state State, opts ...tutti.Option) (*Run, error) {
	if state == nil {
		return nil, errors.New("tutti: Join: the state is nil")
	}
	c, err := tutti.Join(ctx, opts...)
	if err != nil {
		return nil, err
	}
	inner, err := elastic.Start(ctx, bridge.Engine(c), state)
	if err != nil {
		return nil, err
	}
	return &Run{inner}, nil
}

// Do calls fn with the communicator of the members, and again without those that are lost meanwhile. When it returns
// nil, the last call of fn has succeeded on all survivors, and no process has gone on with the results of another.
//
// So fn must leave the state alone, and set up all that its collectives overwrite. It may queue them with
// [tutti.Comm.Go], and need not wait for those. If it returns an error of its own, this member counts as lost.
func (r *Run) Do(ctx context.Context, fn func(*tutti.Comm) error) error {
	return r.inner.Do(ctx, func(c *comm.Comm) error { return fn(bridge.Comm(c)) })
}

// Next is for all members to call between two steps. It admits newcomers, sends them the state, and lets members
// leave. While the job has fewer than TUTTI_ELASTIC it waits, for at most 30 minutes. With nothing to do, it makes no call.
func (r *Run) Next(ctx context.Context) error {
	if err := r.inner.Next(ctx); err != elastic.ErrLeft {
		return err
	}
	return ErrLeft
}

// Rank returns this member's rank in the latest Do, Next or Join.
func (r *Run) Rank() int { return r.inner.Participants().Rank() }

// Size returns how many members took part in that.
func (r *Run) Size() int { return r.inner.Participants().Size() }

// Leave has this member leave at the end of a step, where [Run.Next] returns [ErrLeft].
func (r *Run) Leave() { r.inner.Leave() }

// Close leaves the job. It is an error if a member was lost after the latest Do, since that may have been the one to
// save the result. Under "tutti run --elastic" it waits until all members are closing. Closing twice does nothing.
func (r *Run) Close() error { return r.inner.Close() }
