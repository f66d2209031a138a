// Package contest chooses between two ways that give the same result, by timing them.
//
// It is for copies between two cores, whose speed depends on whether the cores share a cache. A virtual
// machine hides that, and it changes as processes move.
package contest

import "time"

// A Contest is the record of ways 0 and 1. The zero Contest is ready to use.
type Contest struct {
	cost   [2]float32
	rounds uint32
}

// rematch is how many rounds go the better way for one that tries the other.
const rematch = 32

// Leader returns the way that has been cheaper.
func (c *Contest) Leader() int {
	if c.cost[1] < c.cost[0] {
		return 1
	}
	return 0
}

// Next returns the way to take for a round that is going to be timed.
func (c *Contest) Next() int {
	if c.rounds++; c.rounds <= 4 { // the first of each pays for cold caches
		return int(c.rounds-1) / 2
	}
	if c.rounds%rematch == 0 {
		return 1 - c.Leader()
	}
	return c.Leader()
}

// Record notes how long a way took for some bytes. It believes good news at once, and bad news slowly,
// since any round can meet an interrupt.
func (c *Contest) Record(way int, took time.Duration, bytes int) {
	cost := float32(took) / float32(bytes)
	if old := c.cost[way]; old > 0 {
		cost = min(cost, old*1.25)
	}
	c.cost[way] = cost
}

var epoch = time.Now()

// Now reads the monotonic clock only, in half the time of time.Now.
func Now() time.Duration { return time.Since(epoch) }
