package kernels

import (
	"unsafe"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A Barrier has a launch copy some bytes, and then wait for the same launch of the other ranks, before its moves.
// The zero Barrier is none.
type Barrier struct {
	State     driver.Ptr // this rank's BarrierState
	Number    uint64     // rises with each barrier
	Hold      driver.Ptr // the wait ends early if this word exceeds 1
	Dst, Src  driver.Ptr
	Bytes     uint32
	Me, Ranks uint16
}

// A BarrierState is GPU memory that all ranks can write to. It starts as zeros, but for Peers.
type BarrierState struct {
	Reached [32]uint64     // the number of each rank's latest barrier
	Peers   [32]driver.Ptr // each rank's state
	Counter uint32         // for an Ending
}

// Offsets in a BarrierState.
const (
	BarrierPeers   = unsafe.Offsetof(BarrierState{}.Peers)
	BarrierCounter = unsafe.Offsetof(BarrierState{}.Counter)
)

// An Ending has a launch wait for Hold, and then write Finished, after all its other work. The zero Ending is none.
type Ending struct {
	Counter        driver.Ptr // a zeroed uint32 on the GPU, which one launch uses at a time
	Hold, Finished Flag
}

// After has the batch's first launch begin with a barrier. It must precede Add.
func (b *Batch) After(barrier Barrier) { b.work.Barrier = barrier }

// Then has the batch's last launch end with e. It must follow Add, in a batch that has a barrier. If that is the same
// launch, it has either made its results or waited for the release, and is spared a read of the host's memory.
func (b *Batch) Then(e Ending) {
	if b.work.Ending = e; b.work.Barrier.State != 0 {
		b.work.Ending.Hold = Flag{}
	}
}
