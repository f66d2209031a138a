// Package contest chooses between two ways that give the same result, by timing them.
//
// It is for copies between two cores, whose speed depends on whether the cores share a cache. A virtual
// machine hides that, and it changes as processes move.
package contest

import "time"

// A Contest is the record of ways 0 and 1. The zero Contest is ready to use.
type Contest struct {
	cost, latest [2]float32 // 0 until recorded

	opening  int // rounds so far, until each way has had a trial
	champion int // the leader before the last round
	streak   int // rounds that it has had since the last trial
	patience int // and how many it gets
	trying   int // rounds that the other way still gets
}

// The loser is tried for several rounds, since the first ones pay for cold caches. That happens soon after
// the lead has changed, and then half as often each time.
const (
	trial       = 4
	minPatience = 16
)

// Leader returns the way that has been cheaper.
func (c *Contest) Leader() int {
	if c.cost[1] < c.cost[0] {
		return 1
	}
	return 0
}

// Next returns the way to take for a round that is going to be timed. The loser waits no more than
// maxPatience rounds for a trial.
func (c *Contest) Next(maxPatience int) int {
	if c.opening < 2*trial {
		c.opening++
		return (c.opening - 1) / trial
	}
	leader := c.Leader()
	if leader != c.champion || c.patience == 0 {
		c.champion, c.streak, c.patience, c.trying = leader, 0, minPatience, 0
	}
	if c.streak >= min(c.patience, c.affordable()) {
		c.streak, c.patience, c.trying = 0, min(2*c.patience, maxPatience), trial
	}
	if c.trying > 0 {
		c.trying--
		return 1 - leader
	}
	c.streak++
	return leader
}

// affordable returns after how many rounds a trial wastes a hundredth of the time. A close loser is thus tried often,
// and soon found out when the cores have moved.
func (c *Contest) affordable() int {
	low, high := min(c.cost[0], c.cost[1]), max(c.cost[0], c.cost[1])
	if low == 0 {
		return c.patience
	}
	return max(int(100*trial*(high-low)/low), minPatience)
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
