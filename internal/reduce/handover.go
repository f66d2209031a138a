package reduce

import "time"

// HandoverCost turns the time of a Copy whose result another core will read into a figure by which the two kinds of
// store can be compared. It is the lower for the kind that has both cores done sooner.
func HandoverCost(took time.Duration, stream bool) time.Duration {
	if stream {
		return took * streamWeight(isZen && !isZen4)
	}
	return took
}

// streamWeight stands for the reader's way to memory. It lies midway between the ratios of cached to non-temporal stores
// within a chiplet, where the first are better, and between two. Those are 0.6 and 1.6 on Zen 3, and 1 and 7 on Zen 4.
func streamWeight(beforeZen4 bool) time.Duration {
	if beforeZen4 {
		return 1
	}
	return 3
}
