package tutti

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/progress"
)

// Local runs fn on each of n ranks, which are goroutines of this process, and closes their communicators.
// If one fn returns an error, the others' calls fail, and Local returns that first error.
func Local(ctx context.Context, n int, fn func(context.Context, *Comm) error, opts ...Option) error {
	config, err := configure(ctx, opts)
	switch {
	case err != nil:
		return inCall("Local", err)
	case n < 1:
		return inCall("Local", fmt.Errorf("n is %d; a job needs at least one rank", n))
	case fn == nil:
		return inCall("Local", errors.New("fn is nil"))
	}
	comms, err := comm.Local(ctx, n, config)
	if err != nil {
		return inCall("Local", err)
	}
	var mu sync.Mutex
	var errs []error
	var ranks sync.WaitGroup
	for rank, c := range comms {
		ranks.Go(func() {
			runRank(ctx, c, fn, func(err error) {
				mu.Lock()
				defer mu.Unlock()
				errs = append(errs, fmt.Errorf("rank %d: %w", rank, err))
			})
		})
	}
	ranks.Wait()

	// A deferred Close fails the others before its function's error is in, so theirs come last.
	own := slices.DeleteFunc(slices.Clone(errs), func(err error) bool { return errors.As(err, new(*PeerError)) })
	return cmp.Or(append(own, errs...)...)
}

// runRank reports fn's error before the other ranks can fail because of it.
func runRank(ctx context.Context, c *comm.Comm, fn func(context.Context, *Comm) error, report func(error)) {
	err := progress.ErrNoReturn
	defer func() {
		if p := recover(); p != nil {
			panic(p) // the engine may be in the middle of a call, and closing could hide the panic for ever
		}
		open := c.Siblings()
		if err != nil {
			report(err)
			for _, sibling := range open {
				sibling.Abort(err)
			}
		}
		for _, sibling := range open {
			if err := sibling.Close(); err != nil {
				report(err)
			}
		}
	}()
	err = fn(ctx, commOf(c))
}
