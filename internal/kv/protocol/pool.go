package protocol

import (
	"math/bits"
	"sync"
)

// pools has buffers of each power of two.
var pools [bits.UintSize]sync.Pool

// Buffer returns n bytes with any contents, aligned for any element.
func Buffer(n int) []byte {
	if n == 0 {
		return nil
	}
	class := bits.Len(uint(max(n, 64) - 1))
	if b, ok := pools[class].Get().(*[]byte); ok {
		return (*b)[:n]
	}
	return make([]byte, n, 1<<class)
}

// Recycle takes back what Buffer has returned.
func Recycle(b []byte) {
	if cap(b) > 0 {
		pools[bits.Len(uint(cap(b)-1))].Put(&b)
	}
}
