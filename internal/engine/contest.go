package engine

import (
	"math/bits"
	"time"
)

// Which way suits a message from ordinary memory, while the sender has nothing else to do, depends on
// where the two ranks run. Cores that share a cache stage twice as fast as the kernel copies; cores that do
// not can be half as fast. A virtual machine hides which is the case, and it changes. So the receiver times
// both ways, for each peer and size, and keeps trying the loser now and then. The result is the same.
type contest struct {
	cost     [2]float32 // nanoseconds for a byte, of routeStaged and routeKernel
	messages uint32
}

type contests [bits.UintSize]contest

// rematch is how many messages go the better way for one that tries the other.
const rematch = 48

// An entry is one message that is being timed.
type entry struct {
	contest *contest
	way     int
	began   time.Time
}

func (p *peer) contestFor(size int) *contest {
	if p.contests == nil {
		p.contests = new(contests)
	}
	return &p.contests[bits.Len(uint(size))]
}

func (c *contest) enter(e *entry) route {
	*e = entry{c, c.next(), time.Now()}
	return routeStaged + route(e.way)
}

func (c *contest) next() (way int) {
	if c.messages++; c.messages <= 4 { // the first of each pays for cold caches
		return int(c.messages-1) / 2
	}
	if (c.cost[1] < c.cost[0]) != (c.messages%rematch == 0) {
		return 1
	}
	return 0
}

func (e *entry) finish(size int) { e.contest.record(e.way, float32(time.Since(e.began))/float32(size)) }

// record believes good news at once, and bad news slowly: any message can meet an interrupt.
func (c *contest) record(way int, cost float32) {
	if old := c.cost[way]; old > 0 {
		cost = min(cost, old*1.25)
	}
	c.cost[way] = cost
}
