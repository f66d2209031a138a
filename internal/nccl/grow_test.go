package nccl

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/uniqueid"
)

// The tests of package bindings grow with processes. This one is for the race detector, and for settings that differ.
func TestGrowAfterAMismatch(t *testing.T) {
	t.Setenv("TUTTI_IFACE", "lo")
	const members, size = 2, 4
	comms, err := comm.Local(t.Context(), members, job.Config{})
	if err != nil {
		t.Fatal(err)
	}
	var parents [members]Parent
	for _, differ := range []bool{true, false} {
		id, err := parents[1].NewID(comms[1])
		if err != nil {
			t.Fatal(err)
		}
		var ranks sync.WaitGroup
		for rank := range size {
			ranks.Go(func() {
				config, err := job.FromEnv(func(c *job.Config) { c.Rank, c.Size, c.Reproducible = rank, size, differ && rank == size-1 })
				var grown *comm.Comm
				if err == nil && rank < members {
					grown, err = parents[rank].Grow(t.Context(), comms[rank], new(uniqueid.ID), config)
				} else if err == nil {
					grown, err = Enter(t.Context(), &id, config)
				}
				if mismatch, ok := errors.AsType[*fault.MismatchError](err); differ && (!ok || mismatch.What != "TUTTI_REPRODUCIBLE") || !differ && err != nil {
					t.Errorf("rank %d, with settings that differ %v: %v", rank, differ, err)
				}
				if grown != nil {
					expectRanks(t, grown, size)
				}
			})
		}
		ranks.Wait()
	}
	var ranks sync.WaitGroup
	for _, c := range comms {
		ranks.Go(func() { expectRanks(t, c, members) })
	}
	ranks.Wait()
}

// expectRanks also closes c.
func expectRanks(t *testing.T, c *comm.Comm, size int) {
	all, err := allGather(context.Background(), c, []byte{byte(c.Rank())})
	if err = errors.Join(err, c.Close()); err != nil || len(all) != size || all[size-1][0] != byte(size-1) {
		t.Errorf("rank %d gathered %v: %v", c.Rank(), all, err)
	}
}
