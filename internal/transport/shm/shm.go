// Package shm links two ranks of one host through shared memory.
//
// The rings lie in a memfd that is passed over the ranks' Unix socket. The socket stays open: it wakes
// a sleeping peer, hands over further memory, and closes when the peer dies.
package shm

import "math/bits"

// Transport makes shared-memory links. It works only on Linux.
type Transport struct {
	// Peers is how many ranks of this host a rank may come to talk to. Rings shrink as it grows.
	Peers int
}

// Name returns "shm".
func (Transport) Name() string { return "shm" }

// The bytes of a ring of bodies. A host's rings have about ringBudget in all, so that they stay in the
// cache: on an AMD EPYC, 8 ranks all-reduce 1 MiB a third faster with rings of 128 KiB than of 512 KiB.
const (
	minRing    = 64 << 10
	maxRing    = 512 << 10
	ringBudget = 8 << 20
)

func (t Transport) ringSize() int {
	return floorPowerOfTwo(min(max(ringBudget/max(t.Peers*(t.Peers+1), 1), minRing), maxRing))
}

func floorPowerOfTwo(n int) int { return 1 << (bits.Len(uint(n)) - 1) }
