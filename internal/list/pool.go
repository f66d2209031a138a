package list

// A Pool keeps used objects for reuse. Unlike a sync.Pool it needs no atomics, and the garbage collector does not
// empty it.
type Pool[T any] struct{ free []*T }

// poolLimit lets what a burst of messages needed be collected.
const poolLimit = 4096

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
func (p *Pool[T]) Put(item *T) {
	if len(p.free) < poolLimit {
		p.free = append(p.free, item)
	}
}
