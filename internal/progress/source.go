package progress

import (
	"context"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport"
)

// A Link is what an engine polls, and sleeps on.
type Link interface {
	// Poll does what can be done without waiting. With drain set it also takes what nobody has asked for. busy says
	// that a request is still waiting for it.
	Poll(drain bool) (moved, busy bool)

	// Arm, Ready and Disarm are those of a transport.Link. They are called only while the source is watched.
	Arm() transport.Wakeup
	Ready() bool
	Disarm(fired bool)

	// Fail says that the link cannot be slept on.
	Fail(error)
}

// A Source is an engine's record of a Link.
type Source struct {
	engine *Engine
	link   Link
	id     int32 // 0 unless it is watched
	active bool

	armed  transport.Wakeup // what the poller is watching for, if polled
	polled bool
	fds    []int // the descriptors that it has been given
}

// Init ties s to a link, which may not be open yet.
func (s *Source) Init(e *Engine, link Link) { s.engine, s.link = e, link }

// Watch says that the link is open: from now on it ends a sleep.
func (s *Source) Watch() {
	e := s.engine
	e.lastID++
	s.id, e.sources[e.lastID], e.stirred = e.lastID, s, true
}

// Unwatch must come before the link's descriptors close. Closing would not do while a child shares them.
func (s *Source) Unwatch() {
	s.engine.poller.forget(s)
	delete(s.engine.sources, s.id)
	s.id = 0
}

// Activate has the driver poll the link until that is no longer busy.
func (s *Source) Activate() {
	if s.engine.stirred = true; !s.active {
		s.active = true
		s.engine.active = append(s.engine.active, s)
	}
}

// connecting reports whether a link that is needed is being opened. That takes other goroutines.
func (e *Engine) connecting() bool {
	return slices.ContainsFunc(e.active, func(s *Source) bool { return s.id == 0 })
}

const (
	// nap bounds a sleep, and so how late a cancelled context is noticed. Being told would allocate.
	nap = 20 * time.Millisecond

	// A peer changes a ring and then looks for a sleeper with no fence between, which would stall each message for a
	// cache miss. So the sleeper waits out the peer's store buffer: about a microsecond, several times what a store
	// takes to leave a core. If one should take longer, the sleeper wakes late, at the end of its nap.
	settlePauses = 48
)

// A Reminder is a Task whose peers may have to be woken by other means before it is worth sleeping for. That is
// done once for each request.
type Reminder interface{ Remind() }

// sleep waits for any link, for another goroutine, or for one nap. All links are drained first, so that no peer waits
// for this rank while it sleeps.
func (e *Engine) sleep(ctx context.Context, w *waiter) {
	if e.poll(true) {
		w.idle = idleness{}
		return
	}
	if r := w.request; r != nil && !r.reminded {
		if t, ok := r.task.(Reminder); ok {
			r.reminded = true
			t.Remind()
		}
	}
	if !e.arm() {
		e.disarm()
		return
	}
	if other := e.sleeper; other != nil { // the poller takes one goroutine, so that one drives again
		e.displaced.Push(&w.standby, w)
		e.displaced.Remove(&other.standby)
		e.driver = other
		return
	}
	w.enlist()
	e.sleeper = w
	e.poller.prepare(e.sleepTime(ctx))
	e.mu.Unlock()
	fired := e.poller.wait()
	e.Lock()
	e.sleeper = nil
	e.disarm()
	for _, id := range fired {
		if s := e.sources[id]; s != nil {
			s.polled = false
			if s.link.Disarm(true); !s.active {
				s.link.Poll(true)
			}
		}
	}
}

func (e *Engine) sleepTime(ctx context.Context) time.Duration {
	limit := nap
	if e.policy.Idle && ctx.Done() == nil {
		limit = Tick
	}
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, max(time.Until(deadline), 0)+50*time.Microsecond) // the context's own timer has to fire first
	}
	return limit
}

// arm asks all links for a wake-up, and reports whether there still is nothing to do.
func (e *Engine) arm() (quiet bool) {
	e.armed, e.stirred = true, false
	for _, s := range e.sources {
		if err := e.poller.watch(s, s.link.Arm()); err != nil {
			s.link.Fail(err)
		}
	}
	for range settlePauses {
		reduce.Pause()
	}
	quiet = true
	for _, s := range e.sources {
		if s.link.Ready() {
			if quiet = false; !s.active {
				s.link.Poll(true)
			}
		}
	}
	return quiet && e.runnable.Empty() && len(e.deferred) == 0
}

func (e *Engine) disarm() {
	if e.armed {
		e.armed = false
		for _, s := range e.sources {
			s.link.Disarm(false)
		}
	}
}
