package reduce

// copyCached is copy for slices of one length, in steps between which the scheduler can preempt it.
func copyCached(dst, src []byte) {
	for len(src) > maxStep {
		copyStep(dst[:maxStep], src)
		dst, src = dst[maxStep:], src[maxStep:]
	}
	copy(dst, src)
}

//go:noinline
func copyStep(dst, src []byte) { copy(dst, src) }
