// Package contest chooses between two ways that give the same result, by timing them.
//
// It is for copies between two cores, whose speed depends on whether the cores share a cache. A virtual
// machine hides that, and it changes as processes move.
package contest

import "time"

// A Contest is the record of ways 0 and 1. The zero Contest is ready to use.
type Contest struct {
	cost    [2]float32
	latest  [2]float32
	opening int // rounds so far, until each way has had a trial
	streak  int // rounds that have gone the leader's way
	trying  int // rounds that the other way still gets
}

// The loser is tried now and then, for several rounds, since the first ones pay for cold caches. That happens
// less often the further it is behind, and so costs about 1/share of the time.
const (
	trial     = 4
	share     = 64
	minStreak = 32
	maxStreak = 192
	tiny      = 1e-9 // a cost is 0 until it is recorded
)

// Leader returns the way that has been cheaper.
func (c *Contest) Leader() int {
	if c.cost[1] < c.cost[0] {
		return 1
	}
	return 0
}

// Next returns the way to take for a round that is going to be timed.
func (c *Contest) Next() int {
	if c.opening < 2*trial {
		c.opening++
		return (c.opening - 1) / trial
	}
	leader := c.Leader()
	behind := (c.cost[1-leader]+tiny)/(c.cost[leader]+tiny) - 1
	if c.streak++; c.streak > int(min(max(trial*share*behind, minStreak), maxStreak)) {
		c.streak, c.trying = 0, trial
	}
	if c.trying > 0 {
		c.trying--
		return 1 - leader
	}
	return leader
}

// Record notes how long a way took for some bytes. It believes good news the second time, since any round
// can be lucky, and bad news slowly, since interrupts come in bursts.
func (c *Contest) Record(way int, took time.Duration, bytes int) {
	latest := float32(took) / float32(bytes)
	cost := max(latest, c.latest[way])
	if old := c.cost[way]; old > 0 {
		cost = min(cost, old*1.0625)
	}
	c.cost[way], c.latest[way] = cost, latest
}

var epoch = time.Now()

// Now reads the monotonic clock only, in half the time of time.Now.
func Now() time.Duration { return time.Since(epoch) }
