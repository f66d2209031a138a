// Package list has the containers of the engine's hot paths. None allocates in a steady state, and none locks.
package list

// A Node lets the T that it is a field of be in one List at a time.
type Node[T any] struct {
	next, prev *Node[T]
	item       *T // nil while it is in no list
}

// Listed reports whether n is in a list.
func (n *Node[T]) Listed() bool { return n.item != nil }

// Next returns the item after n's, or nil.
func (n *Node[T]) Next() *T {
	if n.next == nil {
		return nil
	}
	return n.next.item
}

// A List is a queue from which any item can be removed at once.
type List[T any] struct{ first, last *Node[T] }

// Empty reports whether l has no item.
func (l *List[T]) Empty() bool { return l.first == nil }

// First returns the oldest item, or nil.
func (l *List[T]) First() *T {
	if l.first == nil {
		return nil
	}
	return l.first.item
}

// Last returns the newest item, or nil.
func (l *List[T]) Last() *T {
	if l.last == nil {
		return nil
	}
	return l.last.item
}

// Push appends item, whose node is n.
func (l *List[T]) Push(n *Node[T], item *T) {
	n.item, n.prev, n.next = item, l.last, nil
	if l.last == nil {
		l.first = n
	} else {
		l.last.next = n
	}
	l.last = n
}

// PushFront is Push at the other end.
func (l *List[T]) PushFront(n *Node[T], item *T) {
	n.item, n.prev, n.next = item, nil, l.first
	if l.first == nil {
		l.last = n
	} else {
		l.first.prev = n
	}
	l.first = n
}

// Remove takes out the item whose node is n, which must be in l.
func (l *List[T]) Remove(n *Node[T]) {
	if n.prev == nil {
		l.first = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.last = n.prev
	} else {
		n.next.prev = n.prev
	}
	*n = Node[T]{}
}

// All yields the items, oldest first. The loop may remove the current one, and no other.
func (l *List[T]) All(yield func(*T) bool) {
	for n := l.first; n != nil; {
		next := n.next
		if !yield(n.item) {
			return
		}
		n = next
	}
}
