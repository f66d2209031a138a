package buffer

import "unsafe"

// Raw returns the bytes of s. It is the inverse of [As].
func Raw[T any](s []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(zero)))
}
