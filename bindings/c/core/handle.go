//go:build cgo && linux

package main

// #include <stdint.h>
import "C"

import (
	"sync"
	"sync/atomic"
)

// A table gives C numbers for Go's objects. No number is used twice, in any table.
type table[T any] struct {
	what    string
	entries sync.Map
}

var lastHandle atomic.Uint64

func (t *table[T]) add(v T) C.uint64_t {
	handle := C.uint64_t(lastHandle.Add(1))
	t.entries.Store(handle, v)
	return handle
}

func (t *table[T]) get(handle C.uint64_t) (T, error) { return t.found(t.entries.Load(handle)) }

func (t *table[T]) take(handle C.uint64_t) (T, error) {
	return t.found(t.entries.LoadAndDelete(handle))
}

func (t *table[T]) found(entry any, ok bool) (v T, err error) {
	if !ok {
		return v, refuse("the %s is not open", t.what)
	}
	return entry.(T), nil
}
