//go:build linux

package cudart

import "unsafe"

// at returns the program's object at an address, which is nil for NULL.
func at[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

// list returns the program's array at an address.
func list[T any](addr uintptr, n int) []T { return unsafe.Slice(at[T](addr), n) }
