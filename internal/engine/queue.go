package engine

import "sync"

// A queue runs functions one after another, off their callers' goroutines. It has a goroutine only
// while it has work.
type queue struct {
	mu      sync.Mutex
	waiting []func()
	idle    chan struct{} // closed when the goroutine ends; nil if there is none
}

// Enqueue runs fn after the functions that were queued on c before it. Close waits for it.
func (c *Comm) Enqueue(fn func()) {
	q := &c.group.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, fn)
	if q.idle == nil {
		q.idle = make(chan struct{})
		go q.work()
	}
}

func (q *queue) work() {
	// If a function ends the goroutine, as a failing test does, another one goes on.
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if len(q.waiting) > 0 {
			go q.work()
			return
		}
		close(q.idle)
		q.idle = nil
	}()
	for fn := q.next(); fn != nil; fn = q.next() {
		fn()
	}
}

func (q *queue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		return nil
	}
	fn := q.waiting[0]
	q.waiting[0], q.waiting = nil, q.waiting[1:]
	return fn
}

// wait returns when the queue is empty.
func (q *queue) wait() {
	q.mu.Lock()
	idle := q.idle
	q.mu.Unlock()
	if idle != nil {
		<-idle
	}
}
