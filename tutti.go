// Package tutti moves and reduces tensors between the processes of a training job.
//
// Each process is a rank. It calls [Join], and then the same collectives in the same order as all
// others, on views that [Of] makes of its slices:
//
//	c, err := tutti.Join(ctx)
//	...
//	defer c.Close()
//	err = c.AllReduce(ctx, tutti.Of(grad), tutti.Of(grad), tutti.Avg)
//
// Start the ranks with "tutti run -n 4 -- program", with a cluster's own launcher, or as goroutines with
// [Local]. Each pair of ranks uses the fastest transport that it has.
//
// # Results
//
// All ranks get the same bits, and the same job gives the same bits again. 16-bit floats are summed in
// float32 and rounded once. With TUTTI_REPRODUCIBLE=1, a reduction equals a plain loop over the ranks in order.
//
// A call works in place if dst is src, or if the shorter of them is this rank's block of the longer. Each rank may
// choose that for itself, and any other overlap is an error. In the calls whose names end in V, blocks lie back to
// back and may be empty.
//
// # Failures
//
// No call hangs on a rank that is dead, frozen or cut off: it returns a [*PeerError]. Ranks that make
// different calls get a [*MismatchError]. A collective that fails or is cancelled fails its communicator
// on all ranks, and leaves dst undefined; [Comm.Shrink] lets the survivors go on. An argument that is
// refused leaves the communicator usable.
//
// Structs may gain fields in later versions, so name the fields in literals.
package tutti

import (
	"context"

	"github.com/tutti/tutti/internal/comm"
)

// Join makes this process a rank of the job that its launcher started, and returns the communicator of
// all ranks. With no launcher, the job has this one rank.
//
// If the job is running already, the process is a newcomer, and Join returns once the members have called [Comm.Grow].
//
// It waits for the other ranks until ctx ends or, if ctx has no deadline, for at most 30 minutes. Once Join
// has returned, ctx has no effect.
func Join(ctx context.Context, opts ...Option) (*Comm, error) {
	config, err := configure(ctx, opts)
	if err != nil {
		return nil, inCall("Join", err)
	}
	c, err := comm.Join(ctx, config)
	if err != nil {
		return nil, inCall("Join", err)
	}
	return commOf(c), nil
}
