package reduce

import "golang.org/x/sys/cpu"

const minStreamed = 1024

// fastStrings is whether REP MOVSB is the best cached copy. Go's copy uses it only on Intel's processors. AVX-VNNI also
// marks AMD's from Zen 5, where it takes about a fifth off a gather or scatter of 64 KiB in the training loop.
// On Zen 3 it is slower than Go's loop.
var fastStrings = cpu.X86.HasERMS && cpu.X86.HasAVXVNNI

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
	if !stream || len(src) < minStreamed || active == plainGo {
		copyCached(dst, src)
		return
	}
	at := toLine(dst)
	if at > 0 {
		copy(dst[:at], src)
	}
	for len(src)-at >= copyBlock {
		n := min(len(src)-at, maxStep) &^ (copyBlock - 1)
		streamStep(&dst[at], &src[at], n)
		at += n
	}
	if at < len(src) {
		copy(dst[at:], src[at:])
	}
}

//go:noinline
func copyStep(dst, src []byte) {
	if !fastStrings || &dst[0] == &src[0] {
		copy(dst, src)
		return
	}
	at := toLine(dst)
	copy(dst[:at], src)
	copyString(&dst[at], &src[at], len(src)-at)
}

//go:noescape
func copyString(dst, src *byte, n int)

const copyBlock = 128

// streamStep copies n bytes, a multiple of copyBlock, to the start of a cache line. Its entry is
// where the scheduler can preempt a long Copy.
//
//go:noinline
func streamStep(dst, src *byte, n int) { copyStreaming(dst, src, n) }

//go:noescape
func copyStreaming(dst, src *byte, n int)

// fence orders earlier non-temporal stores before all later stores.
func fence()
