package bench

import (
	"context"
	"errors"
	"time"

	"github.com/tutti/tutti"
)

// lengthOrder says which of seven rising lengths each call of a round has.
var lengthOrder = [...]int{3, 0, 5, 1, 6, 2, 4}

// A Training is a loop shaped like a training step: each call has the next of several buffers, of another length,
// whose source is written just before it and whose result is read just after. All ranks call its methods together.
type Training struct {
	comm      *tutti.Comm
	workloads []*Workload
}

// NewTraining prepares calls of cfg.Operation on the host. Their lengths lie a sixteenth of size apart, or one
// element if that is more, and their mean is size unless a block has fewer than four elements.
func NewTraining(c *tutti.Comm, memory Memory, cfg Config, size Size) (*Training, error) {
	t := &Training{comm: c}
	for _, place := range lengthOrder {
		w, err := newWorkload(c, memory, cfg, size, false, func(count int) int {
			step := max(1, count/16)
			return max(1, count-len(lengthOrder)/2*step) + place*step
		})
		if err != nil {
			return nil, errors.Join(err, t.Close())
		}
		t.workloads = append(t.workloads, w)
	}
	return t, nil
}

// Close frees the buffers.
func (t *Training) Close() (err error) {
	for _, w := range t.workloads {
		err = errors.Join(err, w.Close())
	}
	return err
}

// Batch times so many rounds through the buffers, with the calls and without, each after a warm-up. Timed is what
// the calls add to the loop, for one call of each round. That counts what a library leaves for the program's next
// read or write to pay. Wrong counts in every result.
func (t *Training) Batch(ctx context.Context, rounds int) (b Batch, err error) {
	var took [4]time.Duration
	for i, loop := range []struct {
		rounds      int
		communicate bool
	}{{rounds, true}, {rounds, true}, {1, false}, {rounds, false}} {
		var wrong int
		if took[i], wrong, err = t.loop(ctx, loop.rounds, loop.communicate); err != nil {
			return b, err
		}
		if loop.communicate {
			b.Wrong += wrong
		}
	}
	with, without := took[1], took[3]
	b.Timed, b.Wall = max(1, (with-without)/time.Duration(len(t.workloads))), with // a stall can make the difference negative
	return b, nil
}

// loop returns the time of the slowest rank. Without communication it writes the last sources again, so that
// the results still match, and reading them takes the same path.
func (t *Training) loop(ctx context.Context, rounds int, communicate bool) (took time.Duration, wrong int, err error) {
	if err := t.comm.Barrier(ctx); err != nil {
		return 0, 0, err
	}
	start := time.Now()
	for range rounds {
		for _, w := range t.workloads {
			if communicate {
				w.phase++
			}
			err := w.memory.Write(w.src, w.fill)
			if err == nil && communicate {
				err = w.operation.call(ctx, w)
			}
			if err != nil {
				return 0, 0, err
			}
			n, err := w.check()
			if err != nil {
				return 0, 0, err
			}
			wrong += n
		}
	}
	err = t.comm.Barrier(ctx)
	return time.Since(start), wrong, err
}
