package contest

import (
	"testing"
	"time"
)

func TestFollowsTheFasterWay(t *testing.T) {
	var c Contest
	secondsShare := func(times ...time.Duration) (n int) {
		for i := range 1000 {
			way := c.Next(100)
			took := times[way]
			if i%100 == 50 {
				took *= 1000 // an interrupt
			}
			if i%100 == 70 {
				took /= 10 // all was there already
			}
			c.Record(way, took, 10)
			n += way
		}
		return n * 100 / 1000
	}
	if near, far, again := secondsShare(10, 20), secondsShare(40, 20), secondsShare(10, 20); near > 6 || far < 90 || again > 15 {
		t.Errorf("the second way took %d%%, %d%% and %d%% of the rounds; it was the faster only in the middle", near, far, again)
	}
}
