package engine

import "context"

// A Supervisor is a context that belongs to a thread of another language, which has to look up from a
// long wait now and then: to handle signals, or to find that its time is over.
type Supervisor interface {
	context.Context

	// Check is called at each tick of a wait, on the waiting goroutine and without the lock. It may make
	// calls of its own, and it may end the context.
	Check()
}

// remind has the goroutine of a supervised request leave its wait.
func (r *request) remind() {
	if r.supervised {
		r.due = true
		r.rouse()
	}
}

// consult hands r's goroutine to its supervisor. Meanwhile another caller may drive.
func (e *Engine) consult(s Supervisor, r *request) {
	r.due = false
	for _, other := range e.requests {
		other.rouse()
	}
	e.unlock()
	s.Check()
	e.lock()
}
