package shm

import (
	"testing"
	"time"
)

func TestTheTunerFollowsTheFasterWay(t *testing.T) {
	var c tuner
	secondsShare := func(times ...time.Duration) (n int) {
		for i := range 1000 {
			way := c.next(100)
			took := times[way]
			if i%100 == 50 {
				took *= 1000 // an interrupt
			}
			if i%100 == 70 {
				took /= 10 // all was there already
			}
			c.record(way, took, 10)
			n += way
		}
		return n * 100 / 1000
	}
	if near, far, again := secondsShare(10, 20), secondsShare(40, 20), secondsShare(10, 20); near > 6 || far < 90 || again > 15 {
		t.Errorf("the second way took %d%%, %d%% and %d%% of the rounds; it was the faster only in the middle", near, far, again)
	}
}

func TestACloseLoserIsTriedOften(t *testing.T) {
	tries := func(loser time.Duration) (n int) {
		var c tuner
		for range 10_000 {
			way := c.next(1000)
			c.record(way, [2]time.Duration{100, loser}[way], 10)
			n += way
		}
		return n
	}
	if near, far := tries(110), tries(400); near < 500 || far > 100 {
		t.Errorf("of 10000 rounds, a close loser had %d and a clear one %d", near, far)
	}
}
