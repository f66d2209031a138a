package reduce

import "unsafe"

// A core fetches only so far ahead in one stream, which is not far enough for lines that lie in another core's cache.
// So a run of middling length is walked in three places at once. On Zen 3 and Zen 4 that takes up to an eighth off a round
// trip of 64 KiB, and up to a quarter off an all-reduce of fresh data. Longer runs gain nothing.
const (
	minThirds = 16 << 10
	maxThirds = 128 << 10
)

// inThirds is whether this processor is known to gain by that. Only tests change it.
var inThirds = onlyZen3 || isZen4 && !isZen5

const page = 4 << 10

// thirdOf returns the length of each of the three streams in a run, or 0 if it should be one. They are a third of a page
// out of step, or else they would compete for the same cache sets, and take half as long again.
func thirdOf(size int) int {
	const skew = page / 3 &^ (cacheLine - 1)
	if size < minThirds || size > maxThirds || !inThirds {
		return 0
	}
	most := size/3 - skew
	if most%page >= skew {
		return most&^(page-1) + 2*skew
	}
	return most&^(page-1) + skew
}

// inStep reports whether two runs begin at about the same place in their pages, as that skew assumes.
func inStep(a, b *byte) bool {
	const slack = 256
	return (uintptr(unsafe.Pointer(a))-uintptr(unsafe.Pointer(b))+slack)%page <= 2*slack
}

// addThirds is addPair for three times third bytes, which are whole lines.
//
//go:noescape
func addThirds(dst, dst2, a, b *byte, third int)

// copyThirds is the same for copyCached. As there, dst must begin a line.
//
//go:noescape
func copyThirds(dst, src *byte, third int)
