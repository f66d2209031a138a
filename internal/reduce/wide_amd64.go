package reduce

// goesWide is whether this processor is known to gain by addWide. On Zen 5 it takes 3% off an all-reduce of 64 KiB within
// a chiplet, and a sixth off one of ordinary memory between two. Only tests change it.
var goesWide = isZen5

const (
	minWide   = 8 << 10
	wideBlock = 256
	wideAhead = 2 << 10
)

// addWide is addPair with AVX-512, for whole blocks of at least minWide bytes, where dst2 is another core's. It claims
// those lines ahead of time. It stops before the first block that has a NaN, and returns the bytes that it has done.
//
//go:noescape
func addWide(dst, dst2, a, b *byte, size int) int
