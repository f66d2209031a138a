package protocol

import (
	"math/bits"
	"sync"
	"unsafe"
)

// pools has the first bytes of buffers of each power of two. A slice would cost an allocation.
var pools [bits.UintSize]sync.Pool

// Buffer returns n bytes with any contents, aligned for any element.
func Buffer(n int) []byte {
	if n == 0 {
		return nil
	}
	class := bits.Len(uint(max(n, 64) - 1))
	if b, ok := pools[class].Get().(*byte); ok {
		return unsafe.Slice(b, 1<<class)[:n]
	}
	return make([]byte, n, 1<<class)
}

// Clone returns a Buffer with the contents of b.
func Clone(b []byte) []byte { return append(Buffer(len(b))[:0], b...) }

// Recycle takes back what Buffer has returned.
func Recycle(b []byte) {
	if cap(b) > 0 {
		pools[bits.Len(uint(cap(b)))-1].Put(unsafe.SliceData(b))
	}
}
