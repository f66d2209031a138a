package progress

import (
	"context"
	"time"
)

// A hand-off wakes a thread, which costs its caller several microseconds, and more where the two share a core. That
// is wasted if the caller is back at once, as in a loop of short calls beside a long Recv, or of calls that are started
// and then waited for. So after a streak of hand-offs that the next, or a caller, has followed quickly, a timer
// stands in for them. Work that is then really left goes on about a millisecond late, once.
const (
	quickSuccession = 100 * time.Microsecond
	longStreak      = 8
	standInTime     = 500 * time.Microsecond
)

type handOffs struct {
	last    time.Duration
	streak  int
	judged  bool // it is known how soon the last was followed
	timer   *time.Timer
	set     bool // the timer is
	driven  bool // a caller has taken over since then
	runners int  // goroutines that have been launched, and have yet to look for a function

	passive *Request // the latest that was started as a passive task, while it is pending
}

// unhurried reports whether the one pending task can be left until somebody asks for it, as nothing depends on it. The
// next tick ends that, and so does Hurry.
func (e *Engine) unhurried() bool {
	r := e.handOffs.passive
	return r != nil && e.pending == 1 && r.ticks == 0 && r.waiters.Empty() && r.done == nil && r.dependents == nil
}

// Hurry has a passive task driven after all, for a peer that is held up.
func (e *Engine) Hurry() { e.handOffs.passive = nil }

// takeOver makes w the driver, if it waits for a task.
func (e *Engine) takeOver(w *waiter) {
	if w.request.task == nil {
		return
	}
	if e.driver != nil {
		e.displace()
	}
	e.driver, e.handOffs.driven = w, true
	if !e.handOffs.judged {
		e.handOffs.judge(now())
	}
}

// judge notes that something has followed the last hand-off at time t.
func (h *handOffs) judge(t time.Duration) {
	if h.streak++; t-h.last > quickSuccession {
		h.streak = 0
	}
	h.judged = true
}

// displace takes the driving from whoever has it, who need not notice.
func (e *Engine) displace() {
	w := e.driver
	e.disarm() // or peers would go on waking it
	e.displaced.Push(&w.standby, w)
	e.driver = nil
	w.enlist()
}

// leave is the end of a wait.
func (e *Engine) leave(w *waiter) {
	if e.driver == w {
		e.driver = nil
	} else if w.standby.Listed() {
		e.displaced.Remove(&w.standby)
	}
	if w.onEnd.Listed() {
		if w.request.waiters.Remove(&w.onEnd); w.request.task != nil {
			e.handOffs.streak = 0 // a displaced waiter had something coming
		}
	}
}

// settle finds a goroutine for the work that the lock's holder leaves.
func (e *Engine) settle() {
	e.RunDeferred()
	if e.armed && e.stirred {
		e.displace()
	}
	orphaned := e.pending > 0 && e.driver == nil && !e.unhurried()
	if !orphaned && e.startable.Empty() || e.postpone() {
		return
	}
	e.launch()
	if !orphaned {
		return
	}
	if w := e.displaced.Last(); w != nil {
		e.displaced.Remove(&w.standby)
		e.driver = w
		e.wake(w)
		return
	}
	w := new(waiter)
	e.driver = w
	e.background.Go(func() {
		e.Lock()
		defer e.Unlock()
		for e.driver == w && e.pending > 0 {
			e.step(context.Background(), w)
		}
		e.leave(w)
	})
}

// postpone counts a hand-off, and reports whether the timer stands in for it.
func (e *Engine) postpone() bool {
	h, t := &e.handOffs, now()
	if !h.judged {
		h.judge(t)
	}
	if h.last, h.judged = t, false; h.streak < longStreak {
		return false
	}
	if !h.set {
		if h.set, h.driven = true, false; h.timer == nil {
			h.timer = time.AfterFunc(standInTime, e.standIn)
		} else {
			h.timer.Reset(standInTime)
		}
	}
	return true
}

func (e *Engine) standIn() {
	e.Lock()
	defer e.Unlock()
	h := &e.handOffs
	if h.set = false; !h.driven {
		h.streak = 0
	}
	e.launch()
}

// launch sees to it that a goroutine is on its way to the startable functions. A waiter may yet get there first.
func (e *Engine) launch() {
	if e.startable.Empty() || e.handOffs.runners > 0 {
		return
	}
	e.handOffs.runners++
	go func() {
		e.Lock()
		defer e.Unlock()
		for e.handOffs.runners--; !e.startable.Empty(); {
			r := e.startable.First()
			if r.queued.Next() != nil {
				e.launch() // this one may block
			}
			e.claim(r)
		}
	}()
}
