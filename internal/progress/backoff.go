package progress

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/reduce"
)

// A Policy is what the way of waiting depends on.
type Policy struct {
	Oversubscribed bool // ranks outnumber cores, so one that spins keeps another from running
	Throttled      bool // by a CPU quota, which yielding spends as fast as working does
	Dedicated      bool // spin even where this process has more ranks than threads; for tests
	Idle           bool // the engine waits for requests, so its naps are long
}

// SetPolicy changes how e waits.
func (e *Engine) SetPolicy(p Policy) { e.policy = p }

// A driver with nothing to do spins, since most answers come within microseconds. Then it yields its core between
// looks, which costs little if nobody else wants it. Then it sleeps, which costs some 30 µs to wake from.
const (
	inlineSpins   = 256 // about a microsecond
	tightSpins    = 64  // before it pauses between looks, which lets a core's other thread run but adds 30 ns on an EPYC
	spins         = 320 // about 10 µs
	yieldTime     = time.Millisecond
	throttledTime = 30 * time.Microsecond
	minYields     = 16 // a yield may last a time slice; then the clock is no guide

	// Where the hypervisor steals time, a sleeper wakes so late that its peer has gone to sleep too, and so on by
	// turns. With a tenth of an EPYC's time stolen, that made whole runs of all-reduces 10 to 40 times as slow.
	stolenTime = 10 * time.Millisecond

	// A yield to a thread that computes loses a whole time slice, where a sleeper would have got the core back on
	// waking. After two such, a rank that has a core of its own only spins and sleeps for a while. One alone may have
	// been an interrupt, or the hypervisor.
	slowYieldsWithin = 16 // yields
	noYieldFor       = time.Second
	noYieldSpinTime  = 100 * time.Microsecond
)

// engines counts the ranks that compete for this process's threads.
var engines atomic.Int32

// backoff is what an engine has learned of its machine.
type backoff struct {
	threads int32 // GOMAXPROCS, as of the last tick
	stolen  bool  // likewise, whether the hypervisor steals time

	noYieldUntil time.Duration
	suspect      int // for so many more yields, a slow one is the second
}

// idleness is how long a driver has had nothing to do.
type idleness struct {
	spins, yields int
	since         time.Duration
}

func (e *Engine) oversubscribed() bool {
	return e.policy.Oversubscribed || engines.Load() > e.backoff.threads && !e.policy.Dedicated
}

// Spin lets a caller that has no request yet look for its answer once more, after so many times, and reports whether
// it should. Most answers come sooner than a request would repay, but other requests must not be kept waiting.
func (e *Engine) Spin(times int) bool {
	return times < inlineSpins && e.pending == 0 && e.contenders.Load() == 0 && !e.oversubscribed()
}

// pause lets time pass in the way that suits how much has passed.
func (e *Engine) pause(ctx context.Context, w *waiter) {
	idle, b := &w.idle, &e.backoff
	oversubscribed := e.oversubscribed() || w.request != nil && w.request.Oversubscribed
	if idle.spins < spins && !oversubscribed {
		if idle.spins++; idle.spins > tightSpins {
			reduce.Pause()
		} else if idle.spins == tightSpins && e.displaced.First() != e.displaced.Last() {
			e.outside(runtime.Gosched) // where many goroutines wait, more are likely to need this thread
		}
		return
	}
	t := now()
	if idle.yields == 0 {
		idle.since = t
	}
	patience, least := yieldTime, minYields
	switch {
	case e.policy.Throttled:
		patience = throttledTime
	case !oversubscribed && t < b.noYieldUntil:
		patience, least = noYieldSpinTime, 0
	case b.stolen:
		patience = stolenTime
	}
	if e.connecting() || idle.yields >= least && t-idle.since >= patience {
		e.sleep(ctx, w)
		return
	}
	if idle.yields++; least == 0 {
		reduce.Pause()
		return
	}
	rivals, threads := engines.Load(), b.threads
	e.outside(func() {
		if rivals > threads || rivals == threads && idle.yields%8 == 0 {
			runtime.Gosched() // with a thread to spare this would only wake it
		}
		if rivals <= threads {
			machine.Yield()
		}
	})
	b.noteYield(t, now())
}

func (b *backoff) noteYield(began, ended time.Duration) {
	if ended-began <= yieldTime {
		b.suspect = max(b.suspect-1, 0)
		return
	}
	if b.suspect > 0 {
		b.noYieldUntil = ended + noYieldFor
	}
	b.suspect = slowYieldsWithin
}
