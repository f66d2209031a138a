// Package shared keeps the memory that the ranks of a host can map from each other.
//
// Each allocation is a [Segment]: one nameless file, mapped once. Calls hold the segments that they
// use, and a held segment neither goes away nor changes its file. Looking one up takes no lock.
package shared

import (
	"errors"
	"fmt"
	"slices"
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
	holds atomic.Int64 // calls that use it, or locked

	// These change only while holds is locked.
	id   uint64
	file *File

	mu       sync.Mutex
	watchers map[Watcher]struct{}
}

// A Watcher keeps something that refers to a segment's file, such as a peer's mapping of it.
type Watcher interface {
	// Drop says that the file with this id is no longer the segment's. It may be called from any
	// goroutine, and must not wait for a call to end.
	Drop(id uint64)
}

// An entry repeats where a segment starts, so that a search stays within the list.
type entry struct {
	start uintptr
	*Segment
}

// locked is the value of Segment.holds while the segment is renewed, and after it is freed.
const locked = -1

var (
	lastID   atomic.Uint64
	registry sync.Mutex              // orders changes to segments, and is held while one is renewed
	segments atomic.Pointer[[]entry] // by address; replaced, never changed
)

// Alloc returns size bytes of zeroed memory that peers can map.
func Alloc(size int) ([]byte, error) {
	if total := machine.Describe().Memory; total > 0 && size > total {
		return nil, fmt.Errorf("%d bytes are more than this host's memory (%d bytes)", size, total)
	}
	file, err := Create(size, true)
	if err != nil {
		return nil, err
	}
	if err := file.leavesRoom(); err != nil {
		return nil, errors.Join(err, file.destroy())
	}
	s := &Segment{start: buffer.Address(file.Mem), size: size, id: lastID.Add(1), file: file}
	registry.Lock()
	defer registry.Unlock()
	list := all()
	list = slices.Insert(slices.Clone(list), after(list, s.start), entry{s.start, s})
	segments.Store(&list)
	return file.Mem[:size:size], nil
}

// Free releases what Alloc returned. It takes an empty slice of other memory as nothing.
func Free(p []byte) error {
	registry.Lock()
	defer registry.Unlock()
	var s *Segment
	if list := all(); after(list, buffer.Address(p)) > 0 {
		if s = list[after(list, buffer.Address(p))-1].Segment; s.Offset(p) >= s.size {
			s = nil
		}
	}
	switch {
	case s == nil && len(p) == 0:
		return nil
	case s == nil:
		return errors.New("the buffer did not come from Alloc, or has been freed already")
	case len(p) != s.size:
		return fmt.Errorf("the buffer is %d of the %d bytes that Alloc returned; pass all of them", len(p), s.size)
	case !s.holds.CompareAndSwap(0, locked):
		return errors.New("a call is still using the buffer")
	}
	list := slices.DeleteFunc(slices.Clone(all()), func(e entry) bool { return e.Segment == s })
	segments.Store(&list)
	s.dropWatchers()
	return s.file.destroy()
}

func all() []entry {
	if list := segments.Load(); list != nil {
		return *list
	}
	return nil
}

// after returns the index of the first segment that starts after addr.
func after(list []entry, addr uintptr) int {
	low, high := 0, len(list) // sort.Search would cost a call for each probe
	for low < high {
		if middle := int(uint(low+high) / 2); list[middle].start > addr {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low
}

// Find returns the segment that contains p, or nil.
func Find(p []byte) *Segment {
	list := all()
	if len(list) == 0 || len(p) == 0 {
		return nil
	}
	i := after(list, buffer.Address(p))
	if i == 0 || list[i-1].Offset(p) > list[i-1].size-len(p) {
		return nil
	}
	return list[i-1].Segment
}

// Hold keeps the segment that contains p as it is until Release. It returns nil for other memory.
func Hold(p []byte) *Segment {
	for {
		s := Find(p)
		if s == nil {
			return nil
		}
		switch n := s.holds.Load(); {
		case n == locked:
			registry.Lock() // waits for whoever locked it
			s = Find(p)
			if s != nil {
				s.holds.Add(1)
			}
			registry.Unlock()
			return s
		case s.holds.CompareAndSwap(n, n+1):
			return s
		}
	}
}

// Release ends a Hold. It does nothing on nil.
func (s *Segment) Release() {
	if s != nil {
		s.holds.Add(-1)
	}
}

// A Mark is a place in a segment, by which a later call can hold that again without a search.
type Mark struct {
	*Segment
	addr uintptr
	id   uint64
}

// Mark marks the start of p, which lies in a held segment.
func (s *Segment) Mark(p []byte) Mark { return Mark{s, buffer.Address(p), s.id} }

// Hold holds the segment if addr is the marked place and the segment has the same file, and reports whether it does.
func (m *Mark) Hold(addr uintptr) bool {
	if addr != m.addr {
		return false
	}
	if n := m.holds.Load(); n == locked || !m.holds.CompareAndSwap(n, n+1) {
		return false
	}
	if m.id != m.Segment.id {
		m.Release()
		return false
	}
	return true
}

// Renew moves the segment's contents to fresh pages at the same address, so that a peer that still
// maps the old ones can no longer change it. Nothing may write to it meanwhile, so it refuses a held one.
func (s *Segment) Renew() error {
	registry.Lock()
	defer registry.Unlock()
	if !s.holds.CompareAndSwap(0, locked) {
		if s.holds.Load() == locked {
			return nil // it has been freed
		}
		return errors.New("another call is using the same allocation")
	}
	defer s.holds.Store(0)
	if err := s.file.renew(); err != nil {
		return err
	}
	s.dropWatchers()
	s.id = lastID.Add(1)
	return nil
}

// ID returns a number that names the file of a held segment, and no other in this process.
func (s *Segment) ID() uint64 { return s.id }

// File returns the file of a held segment.
func (s *Segment) File() *File { return s.file }

// Offset returns where p starts in the segment.
func (s *Segment) Offset(p []byte) int { return int(buffer.Address(p) - s.start) }

// Watch has w told, once, when the segment is freed or renewed.
func (s *Segment) Watch(w Watcher) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watchers == nil {
		s.watchers = map[Watcher]struct{}{}
	}
	s.watchers[w] = struct{}{}
}

// Unwatch undoes Watch.
func (s *Segment) Unwatch(w Watcher) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watchers, w)
}

func (s *Segment) dropWatchers() {
	s.mu.Lock()
	watchers := s.watchers
	s.watchers = nil
	s.mu.Unlock()
	for w := range watchers {
		w.Drop(s.id)
	}
}
