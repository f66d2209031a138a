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
	mu      sync.RWMutex
	entries map[C.uint64_t]T
}

var lastHandle atomic.Uint64

func (t *table[T]) add(v T) C.uint64_t {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[C.uint64_t]T{}
	}
	handle := C.uint64_t(lastHandle.Add(1))
	t.entries[handle] = v
	return handle
}

func (t *table[T]) get(handle C.uint64_t) (T, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.find(handle)
}

func (t *table[T]) take(handle C.uint64_t) (T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer delete(t.entries, handle)
	return t.find(handle)
}

func (t *table[T]) find(handle C.uint64_t) (v T, err error) {
	v, ok := t.entries[handle]
	if !ok {
		err = refuse("the %s is not open", t.what)
	}
	return v, err
}
