//go:build !amd64

package reduce

// Copy copies src to the start of dst, which it must not overlap partly. Only amd64 has
// non-temporal stores for stream to ask for.
func Copy(dst, src []byte, stream bool) { copyCached(dst[:len(src):len(dst)], src) }

//go:noinline
func copyStep(dst, src []byte) { copy(dst, src) }

func fence() {}

// Only amd64 has a shortcut for small sums.

func takesPair(n int) bool { return false }

func addPair(dst, dst2, a, b *byte, size int) { panic("unreachable") }

// CopyPart is Copy.
func CopyPart(dst, src []byte, stream bool) { Copy(dst, src, stream) }
