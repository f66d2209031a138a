package reduce

// minCopyStep is the length below which Go's own copy is the fastest.
const minCopyStep = 8 << 10

// copyCached is copy for slices of one length, in steps between which the scheduler can preempt it.
func copyCached(dst, src []byte) {
	for len(src) >= minCopyStep {
		n := min(len(src), maxStep)
		copyStep(dst[:n], src[:n])
		dst, src = dst[n:], src[n:]
	}
	copy(dst, src)
}
