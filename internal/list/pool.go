package list

// A Pool keeps used objects for reuse. Unlike a sync.Pool it needs no atomics, and only Trim makes it smaller.
type Pool[T any] struct{ free []*T }

// Get returns an object as Put took it, or a new one.
func (p *Pool[T]) Get() *T {
	n := len(p.free) - 1
	if n < 0 {
		return new(T)
	}
	item := p.free[n]
	p.free = p.free[:n]
	return item
}

// Put takes back an object.
func (p *Pool[T]) Put(item *T) { p.free = append(p.free, item) }

// Trim is for each tick of a watchdog. It lets go of a small share of what a burst of messages has left, so that the
// next step's burst allocates little, and an only burst is collected in the end.
func (p *Pool[T]) Trim() {
	const kept, share = 4096, 64
	if extra := len(p.free) - kept; extra > 0 {
		p.free = p.free[:len(p.free)-1-extra/share]
	}
	// Get leaves its pointer behind, so those lie next too.
	for rest := p.free[len(p.free):cap(p.free)]; len(rest) > 0 && rest[0] != nil; rest = rest[1:] {
		rest[0] = nil
	}
}
