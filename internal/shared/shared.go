// Package shared keeps the memory that the ranks of a host can map from each other.
//
// Each allocation is a [Segment]: one nameless file, mapped once. Calls hold the segments that they
// use, and a held segment cannot be freed. Looking one up takes no lock.
package shared

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/machine"
)

// A Segment is one allocation.
type Segment struct {
	start uintptr
	size  int          // what was asked for; the mapping may be longer
	_     [128]byte    // every rank of the process reads those two, and one writes the rest
	holds atomic.Int64 // calls that use it, or freed

	current atomic.Pointer[backing] // changes only while all users are paused
}

// A Watcher keeps something that refers to a segment's file, such as a peer's mapping of it.
type Watcher interface {
	// Drop says that the file with this id is gone. It may be called from any
	// goroutine, and must not wait for a call to end.
	Drop(id uint64)
}

// freed is the value of Segment.holds after Free.
const freed = -1

var (
	lastID   atomic.Uint64
	registry sync.Mutex // orders changes to segments, and is held while one is renewed
	segments atomic.Pointer[index]

	// top is the complement of the lowest address that a segment has had. Go's heap and the main one of C lie below that,
	// so one comparison tells most other memory apart.
	top atomic.Uintptr
)

// Alloc returns size bytes of zeroed memory that peers can map.
func Alloc(size int) ([]byte, error) {
	if total := machine.Describe().Memory; total > 0 && size > total {
		return nil, fmt.Errorf("%d bytes are more than this host's memory (%d bytes)", size, total)
	}
	file, err := createWithinLimit(size)
	if err != nil {
		return nil, err
	}
	if err := file.leavesRoom(); err != nil {
		return nil, errors.Join(err, file.destroy())
	}
	s := &Segment{start: buffer.Address(file.Mem), size: size}
	s.current.Store(newBacking(file))
	registry.Lock()
	defer registry.Unlock()
	top.Store(max(top.Load(), ^s.start))
	segments.Store(segments.Load().with(s))
	return file.Mem[:size:size], nil
}

// Free releases what Alloc returned. It takes an empty slice of other memory as nothing.
func Free(p []byte) error {
	registry.Lock()
	defer registry.Unlock()
	s := segments.Load().find(buffer.Address(p))
	if s != nil && s.Offset(p) >= s.size {
		s = nil
	}
	switch {
	case s == nil && len(p) == 0:
		return nil
	case s == nil:
		return errors.New("the buffer did not come from Alloc, or has been freed already")
	case len(p) != s.size:
		return fmt.Errorf("the buffer is %d of the %d bytes that Alloc returned; pass all of them", len(p), s.size)
	case !s.holds.CompareAndSwap(0, freed):
		return errors.New("a call is still using the buffer")
	}
	segments.Store(segments.Load().without(s))
	return s.current.Load().destroy()
}

// Find returns the segment that contains p, or nil.
func Find(p []byte) *Segment {
	if ^buffer.Address(p) > top.Load() {
		return nil
	}
	s := segments.Load().find(buffer.Address(p))
	if s == nil || len(p) == 0 || s.Offset(p) > s.size-len(p) {
		return nil
	}
	return s
}

// Hold keeps the segment that contains p from being freed until Release. It returns nil for other memory.
func Hold(p []byte) *Segment {
	if ^buffer.Address(p) > top.Load() {
		return nil
	}
	return hold(p)
}

func hold(p []byte) *Segment {
	for s := Find(p); s != nil; {
		switch n := s.holds.Load(); {
		case n == freed:
			return nil
		case s.holds.CompareAndSwap(n, n+1):
			return s
		}
	}
	return nil
}

// Release ends a Hold. It does nothing on nil.
func (s *Segment) Release() {
	if s != nil {
		s.holds.Add(-1)
	}
}

// ID returns a number that names the file of a held segment, and no other in this process. Like File and Watch, it
// needs the lock of a User.
func (s *Segment) ID() uint64 { return s.current.Load().id }

// File returns the file of a held segment.
func (s *Segment) File() *File { return s.current.Load().file }

// Offset returns where p starts in the segment.
func (s *Segment) Offset(p []byte) int { return int(buffer.Address(p) - s.start) }

// Watch has w told, once, when the segment's present file goes.
func (s *Segment) Watch(w Watcher) {
	b := s.current.Load()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watchers == nil {
		b.watchers = map[Watcher]struct{}{}
	}
	b.watchers[w] = struct{}{}
}

// Unwatch undoes Watch. A file that the segment had before, and that is still pinned, may tell w all the same.
func (s *Segment) Unwatch(w Watcher) {
	b := s.current.Load()
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.watchers, w)
}
