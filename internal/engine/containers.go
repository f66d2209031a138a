package engine

import (
	"math/bits"
	"unsafe"
)

// links lets the T whose first field it is be in one list at a time.
type links[T any] struct{ next, prev *T }

// linksOf finds that field. A method in a type constraint would be safer, but is called indirectly.
func linksOf[T any](item *T) *links[T] { return (*links[T])(unsafe.Pointer(item)) }

// A list is a queue from which any item can be removed at once, and which allocates nothing.
type list[T any] struct{ first, last *T }

func (l *list[T]) push(item *T) {
	linksOf(item).prev = l.last
	if l.last == nil {
		l.first = item
	} else {
		linksOf(l.last).next = item
	}
	l.last = item
}

func (l *list[T]) remove(item *T) {
	at := linksOf(item)
	if at.prev == nil {
		l.first = at.next
	} else {
		linksOf(at.prev).next = at.next
	}
	if at.next == nil {
		l.last = at.prev
	} else {
		linksOf(at.next).prev = at.prev
	}
	*at = links[T]{}
}

// removeIf removes the items for which drop returns true.
func (l *list[T]) removeIf(drop func(*T) bool) {
	for item := l.first; item != nil; {
		next := linksOf(item).next
		if drop(item) {
			l.remove(item)
		}
		item = next
	}
}

// A pool keeps used objects for reuse. Unlike a sync.Pool it needs no atomics, and the garbage
// collector does not empty it.
type pool[T any] struct{ free []*T }

// poolLimit lets what a burst of messages needed be collected.
const poolLimit = 4096

func (p *pool[T]) get() *T {
	n := len(p.free) - 1
	if n < 0 {
		return new(T)
	}
	item := p.free[n]
	p.free = p.free[:n]
	return item
}

// put takes back an item that its user has reset.
func (p *pool[T]) put(item *T) {
	if len(p.free) < poolLimit {
		p.free = append(p.free, item)
	}
}

// stashes keeps buffers for messages that came early, by powers of two.
type stashes struct {
	free  [bits.UintSize][][]byte
	bytes int
}

// stashLimit is the most bytes that are kept while not in use.
const stashLimit = 16 << 20

func (s *stashes) get(size int) []byte {
	class := bits.Len(uint(size - 1))
	n := len(s.free[class]) - 1
	if n < 0 {
		return make([]byte, size, 1<<class)
	}
	b := s.free[class][n]
	s.free[class][n] = nil
	s.free[class] = s.free[class][:n]
	s.bytes -= cap(b)
	return b[:size]
}

func (s *stashes) put(b []byte) {
	if b != nil && s.bytes+cap(b) <= stashLimit {
		class := bits.Len(uint(cap(b) - 1))
		s.free[class] = append(s.free[class], b)
		s.bytes += cap(b)
	}
}
