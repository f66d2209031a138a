package engine

import (
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/contest"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/reduce"
)

// A task is the state of one blocking operation.
type task interface {
	// advance does a bounded amount of work without waiting.
	advance() (moved, done bool)

	// awaited appends the ranks that the task is waiting for.
	awaited(ranks []int) []int

	// withdraw ends the task if no peer could tell, and reports whether it has.
	withdraw() bool

	// abandon frees what the task holds, after its communicator has failed.
	abandon()
}

// A request is a task and the goroutine that waits for it.
type request struct {
	comm      *Comm
	task      task
	done      bool
	err       error
	ticks     int  // of the watcher, since it began
	following bool // its goroutine is waiting for wake
	wake      chan struct{}

	supervised, due bool // its context is a Supervisor, and is to be consulted
}

func (r *request) begin(c *Comm, t task) *request {
	r.comm, r.task, r.done, r.err, r.ticks = c, t, false, nil, 0
	return r
}

func (r *request) finish(err error) {
	r.done, r.err = true, err
	r.rouse()
}

func (r *request) rouse() {
	if r.following {
		r.following = false
		r.wake <- struct{}{}
	}
}

// await returns when r is done. It is called with the lock, and returns with it.
func (e *Engine) await(ctx context.Context, r *request) error {
	if _, done := r.task.advance(); done && r.comm.group.err() == nil {
		return nil
	}
	e.requests = append(e.requests, r)
	supervisor, _ := ctx.(Supervisor)
	r.supervised, r.due = supervisor != nil, false
	if r.comm.group.err() != nil {
		e.doomed = append(e.doomed, r.comm.group)
		e.reap()
	}
	for !r.done {
		if e.driver == nil {
			e.drive(ctx, r)
		} else {
			e.follow(ctx, r)
		}
		if !r.done && r.due {
			e.consult(supervisor, r)
		}
		if !r.done && ctx.Err() != nil && e.giveUp(r, cancellation(ctx, r.awaited())) {
			ctx, r.supervised = context.Background(), false
		}
	}
	if e.driver == nil && len(e.requests) > 0 {
		e.requests[0].rouse() // to take over
	}
	return r.err
}

// awaited returns the ranks that r is waiting for, in order.
func (r *request) awaited() []int {
	ranks := r.task.awaited(nil)
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// cancel ends r, and its communicator too unless that can be helped.
func (e *Engine) cancel(r *request, cause error) {
	if r.comm.group.err() == nil && r.task.withdraw() {
		e.requests = slices.DeleteFunc(e.requests, func(other *request) bool { return other == r })
		r.finish(cause)
		return
	}
	r.comm.group.abort(cause)
	e.reap()
}

// follow waits while another goroutine drives.
func (e *Engine) follow(ctx context.Context, r *request) {
	if e.progress(false); r.done {
		return
	}
	if r.wake == nil {
		r.wake = make(chan struct{}, 1)
	}
	r.following = true
	e.unlock()
	roused := false
	select {
	case <-r.wake:
		roused = true
	case <-ctx.Done():
	}
	e.lock()
	if !roused && !r.following {
		<-r.wake
	}
	r.following = false
}

// progress gives each active link and each request a turn, and reports whether anything moved.
func (e *Engine) progress(drain bool) (moved bool) {
	kept := 0
	for i := 0; i < len(e.active); i++ {
		p := e.active[i]
		moved = p.progress(drain) || moved
		if p.isActive = !p.idle() && p.state != closed; p.isActive {
			e.active[kept] = p
			kept++
		}
	}
	e.active = e.active[:kept]
	e.reap()

	kept = 0
	for i, r := range e.requests {
		taskMoved, done := r.task.advance()
		moved = moved || taskMoved || done
		if e.requests[i] = nil; done {
			r.finish(nil)
		} else {
			e.requests[kept] = r
			kept++
		}
	}
	e.requests = e.requests[:kept]
	e.reap()
	return moved
}

// How a driver waits when nothing moves. It spins, since most answers come within microseconds. Then it
// yields its core between looks, which costs little if nobody else wants it. Then it sleeps, which costs
// some 30 µs to wake from.
const (
	spinRounds    = 128 // about 10 µs of looking at all links and requests,
	awaitRounds   = 8   // or so many times
	awaitSpins    = 560 // so many looks at one link
	yieldTime     = time.Millisecond
	throttledTime = 30 * time.Microsecond // yielding spends a CPU quota
	minYields     = 16                    // a yield may last a time slice; then the clock is no guide

	// On an overbooked host a sleeper wakes so late that its peer has gone to sleep too, and so on by turns. With a
	// tenth of an EPYC's time stolen, that made whole runs of all-reduces 10 to 40 times as slow.
	overbookedTime = 10 * time.Millisecond

	// A yield to a thread that computes loses a whole time slice, where a sleeper would have got the core
	// back on waking. After two such, a rank that has a core of its own only spins and sleeps for a while.
	// One alone may have been an interrupt, or the hypervisor.
	waryWithin = 16 // yields
	waryFor    = time.Second
	waryTime   = 100 * time.Microsecond

	// nap bounds a sleep, and so how late a cancelled context is noticed. Being told would allocate.
	nap = 20 * time.Millisecond
)

// drive makes progress for all requests until r is done or ctx ends.
func (e *Engine) drive(ctx context.Context, r *request) {
	e.driver = r
	var w waiting
	for {
		moved := e.progress(false)
		if r.done {
			break
		}
		if e.mu.wanted() {
			e.letOthersIn()
		}
		if moved {
			w = waiting{}
		} else {
			e.wait(&w)
		}
		if r.done || r.due || ctx.Err() != nil {
			break
		}
	}
	e.driver = nil
}

// waiting is how long a driver has had nothing to do.
type waiting struct {
	spins, yields int
	since         time.Duration
}

// wait lets time pass in the way that suits how much has passed.
func (e *Engine) wait(w *waiting) {
	if w.spins < spinRounds && !e.crowded() {
		w.spins += e.spin()
		return
	}
	now := contest.Now()
	if w.yields == 0 {
		w.since = now
	}
	patience, least := yieldTime, minYields
	switch {
	case e.crowding.throttled:
		patience = throttledTime
	case !e.crowded() && now < e.wary.until:
		patience, least = waryTime, 0
	case e.overbooked:
		patience = overbookedTime
	}
	if e.connecting() || w.yields >= least && now-w.since >= patience {
		if e.sleep() {
			*w = waiting{}
		}
		return
	}
	if w.yields++; least == 0 {
		e.spin()
		return
	}
	e.mu.Unlock()
	e.yield(w.yields)
	e.lock()
	e.wary.note(now, contest.Now())
}

// wariness is what a rank has learned of whether it can afford to yield.
type wariness struct {
	until   time.Duration // it does not yield before this time
	suspect int           // for so many more yields, a slow one is the second
}

func (w *wariness) note(began, ended time.Duration) {
	if ended-began <= yieldTime {
		w.suspect = max(w.suspect-1, 0)
		return
	}
	if w.suspect > 0 {
		w.until = ended + waryFor
	}
	w.suspect = waryWithin
}

// crowded reports whether a rank that spins would keep another from running.
func (e *Engine) crowded() bool {
	return e.crowding.here || enginesInProcess.Load() > e.threads.Load()
}

// spin waits a moment, and returns how many spinRounds that was. If all depends on one link's next frame,
// the link watches for it, which notices it sooner.
func (e *Engine) spin() int {
	if len(e.active) == 1 {
		if p := e.active[0]; p.express != nil && p.left == 0 && !p.attached && p.queue.first == nil {
			p.express.Await(awaitSpins)
			return spinRounds / awaitRounds
		}
	}
	reduce.Pause()
	return 1
}

// yield offers the core to the ranks that share it, be they goroutines or processes. n counts the
// yields of one wait, from 1.
func (e *Engine) yield(n int) {
	rivals, threads := enginesInProcess.Load(), e.threads.Load()
	if rivals > threads || rivals == threads && n%8 == 0 {
		runtime.Gosched() // with a thread to spare this would only wake it
	}
	if rivals <= threads {
		machine.Yield()
	}
}

// connecting reports whether a link that is needed is being opened. That takes other goroutines.
func (e *Engine) connecting() bool {
	return slices.ContainsFunc(e.active, func(p *peer) bool { return p.link == nil })
}

// sleep waits for any link, for another goroutine, or for one nap. All links are drained first, so
// that no peer waits for this rank while it sleeps. It reports whether draining moved anything.
func (e *Engine) sleep() (moved bool) {
	moved = e.progress(true)
	for i := 0; i < len(e.known) && !moved; i++ {
		moved = e.known[i].relieve()
	}
	if moved {
		return true
	}
	if e.failForExits(); e.driver.done {
		return true
	}
	if f, ok := e.driver.task.(*farewell); ok {
		f.nudge()
	}
	ready := false
	for _, p := range e.known {
		if p.link != nil {
			wakeup, now := p.link.Arm(p.queue.first != nil && !p.mute)
			if err := e.poller.watch(p, wakeup); err != nil {
				p.broken(linkError(err))
			}
			p.stirred = now
			ready = ready || now
		}
	}
	if !ready {
		e.poller.prepare(max(nap, e.doze))
		e.asleep = true
		e.mu.Unlock()
		fired := e.poller.wait()
		e.lock()
		e.asleep = false
		for _, rank := range fired {
			e.peers[rank].polled, e.peers[rank].fired = false, true
		}
	}
	for _, p := range e.known {
		if p.link != nil {
			p.link.Disarm(p.fired)
			if (p.fired || p.stirred) && !p.isActive {
				p.progress(true)
			}
		}
		p.fired, p.stirred = false, false
	}
	return false
}
