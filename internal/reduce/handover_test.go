package reduce

import (
	"testing"
	"time"
)

// The times are microseconds to fill a ring with 1 MiB, as measured while cached stores were in the lead.
func TestNonTemporalStoresWinOnlyBetweenChiplets(t *testing.T) {
	for _, c := range []struct {
		zen            int
		apart          bool
		cached, stream time.Duration
	}{{3, false, 35, 56}, {3, true, 140, 85}, {4, false, 35, 35}, {4, true, 240, 35}} {
		if wins := handoverCost(c.stream, true, c.zen == 3) < handoverCost(c.cached, false, c.zen == 3); wins != c.apart {
			t.Errorf("%+v: that non-temporal stores win is %v", c, wins)
		}
	}
}
