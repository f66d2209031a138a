package reduce

import "time"

// HandoverCost turns the time of a Copy whose result another core will read into a figure by which the two kinds of
// store can be compared. It is the lower for the kind that has both cores done sooner.
func HandoverCost(took time.Duration, stream bool) time.Duration {
	return handoverCost(took, stream, onlyZen3)
}

// handoverCost weighs non-temporal stores for the reader's way to memory. The weight lies midway between the ratios of
// cached stores' time to theirs within a chiplet, where cached ones are better, and between two. Those are 0.6 and 1.6
// on Zen 3, and 1 and 7 on Zen 4, whose weight serves all other processors too.
func handoverCost(took time.Duration, stream, zen3 bool) time.Duration {
	if stream && !zen3 {
		return 3 * took
	}
	return took
}
