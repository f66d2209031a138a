package reduce

// minVectorCopy is the length below which Go's own copy is as fast.
const minVectorCopy = 1024

// byString is whether REP MOVSB is this processor's best cached copy, from minString bytes. On Zen 5 it takes a sixth
// off a round trip of 64 KiB, and a quarter off one of 1 MiB. Only tests change it.
var byString = isZen5

const minString = 8 << 10

// FullSpeed returns the length from which a copy between two cores gains little by being longer. Both figures are
// the best chunks for a round trip of 64 KiB: on Zen 5, and on Zen 4, where a copy then goes in thirds.
func FullSpeed() int {
	if byString {
		return 12 << 10
	}
	return 16 << 10
}

// Copy copies src to the start of dst, which it must not overlap partly. With stream set, it uses
// non-temporal stores, and fences them.
func Copy(dst, src []byte, stream bool) {
	if CopyPart(dst, src, stream); stream {
		fence()
	}
}

// CopyPart is Copy without the fence, which waits for memory. A run of them ends in a Copy or a [Fence].
func CopyPart(dst, src []byte, stream bool) {
	dst = dst[:len(src):len(dst)]
	if len(src) < minVectorCopy || active == plainGo {
		copy(dst, src)
		return
	}
	at := toLine(dst)
	if at > 0 {
		copy(dst[:at], src)
	}
	if third := thirdOf(len(src) - at); third > 0 && !stream && inStep(&dst[0], &src[0]) {
		copyThirds(&dst[at], &src[at], third)
		at += 3 * third
	}
	for len(src)-at >= copyBlock {
		n := min(len(src)-at, maxStep) &^ (copyBlock - 1)
		copyStep(&dst[at], &src[at], n, stream)
		at += n
	}
	if at < len(src) {
		copy(dst[at:], src[at:])
	}
}

const copyBlock = 128

// copyStep copies n bytes, a multiple of copyBlock, to the start of a cache line. Its entry is
// where the scheduler can preempt a long Copy.
//
//go:noinline
func copyStep(dst, src *byte, n int, stream bool) {
	switch {
	case stream:
		copyStreaming(dst, src, n)
	case byString && n >= minString-copyBlock: // a line may have been cut off its start
		copyString(dst, src, n)
	default:
		copyCached(dst, src, n)
	}
}

//go:noescape
func copyCached(dst, src *byte, n int)

//go:noescape
func copyString(dst, src *byte, n int)

//go:noescape
func copyStreaming(dst, src *byte, n int)

// fence orders earlier non-temporal stores before all later stores.
func fence()
