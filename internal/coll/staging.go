package coll

import (
	"errors"
	"log/slog"
	"time"

	"github.com/tutti/tutti/internal/shared"
)

// A stagingBuffer is mapped memory that stands in for a rank's own buffers in a fusion. It has a slot for each rank.
// The owner puts a piece of that rank's share there, and finds the result in its place.
//
// So a cache line goes to a peer and back once for an operand and its result, where a link's rings would move it twice
// as often: each writer has to take its lines back from the reader.
type stagingBuffer []byte

// Tuned with 2 and with 8 ranks on two cores of an Ice Lake Xeon.
const (
	stagingSize     = 512 << 10
	maxSlot         = 128 << 10
	maxStagingRanks = 16
)

// slotSize returns the bytes of a slot among so many ranks: whole pages.
func slotSize(ranks int) int { return min(stagingSize/min(ranks, maxStagingRanks)&^(page-1), maxSlot) }

func (b stagingBuffer) slot(rank, size int) []byte { return b[rank*size:][:size] }

// A StagingPool has the staging buffers of all of a rank's teams.
type StagingPool struct {
	Log *slog.Logger

	free    []stagingBuffer
	taken   int
	refused time.Time // when the process last could have no more shared memory
}

const (
	maxStagingBuffers = 4 // each holds a descriptor; further calls at the same time run their plans
	stagingRetry      = time.Second
)

// get returns nil if there is none to be had.
func (p *StagingPool) get() (b stagingBuffer) {
	if n := len(p.free) - 1; n >= 0 {
		b, p.free = p.free[n], p.free[:n]
	} else if b = p.create(); b == nil {
		return nil
	}
	p.taken++
	return b
}

func (p *StagingPool) create() stagingBuffer {
	if p.taken == maxStagingBuffers || time.Since(p.refused) < stagingRetry {
		return nil
	}
	b, err := shared.Alloc(stagingSize)
	if err != nil {
		p.Log.Debug("no staging buffer", "error", err)
		p.refused = time.Now()
	}
	return b
}

// put takes back a buffer. One from a failed call is destroyed, since a peer may yet write to it.
func (p *StagingPool) put(b stagingBuffer, failed bool) {
	if p.taken--; failed {
		_ = shared.Free(b) // nobody holds it
	} else {
		p.free = append(p.free, b)
	}
}

// Close frees the buffers.
func (p *StagingPool) Close() (err error) {
	for _, b := range p.free {
		err = errors.Join(err, shared.Free(b))
	}
	p.free = nil
	return err
}
