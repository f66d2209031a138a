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

	Oversubscribed bool // ranks outnumber cores
	CoreCache      int  // bytes of the cache that a core has to itself
}

// Name returns "shm".
func (Transport) Name() string { return "shm" }

// The bytes of a ring of bodies.
//
// A writer should find its lines gone from the reader's own cache, so a ring is twice as large as that, or a rank's
// rings four times. With 1 MiB of it in an AMD EPYC, a round trip of 64 KiB takes 6 µs through rings of 2 MiB, and 14 µs
// through rings of 512 KiB.
//
// Ranks that share cores wipe each other's caches anyway. Then a host's rings should fit the last cache: 8 ranks
// all-reduce 1 MiB a third faster with rings of 128 KiB than of 512 KiB.
const (
	minRing              = 64 << 10
	maxCoreCache         = 2 << 20 // a larger one is shared by several cores
	oversubscribedRing   = 512 << 10
	oversubscribedBudget = 8 << 20
)

func (t Transport) ringSize() int {
	peers := max(t.Peers, 1)
	size := min(oversubscribedBudget/(peers*(peers+1)), oversubscribedRing)
	if !t.Oversubscribed {
		size = max(size, 4*min(t.CoreCache, maxCoreCache)/max(peers, 2))
	}
	return floorPowerOfTwo(max(size, minRing))
}

func floorPowerOfTwo(n int) int { return 1 << (bits.Len(uint(n)) - 1) }
