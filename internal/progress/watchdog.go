package progress

import (
	"runtime"
	"time"

	"github.com/tutti/tutti/internal/machine"
)

// Tick is the period of the watchdog. Requests count its ticks, so that no call has to read the time.
const Tick = 100 * time.Millisecond

// Watch starts the watchdog, which looks after what no caller is there for. At each tick it calls inspect with the
// lock, shows each pending request to its scope, and calls then without the lock.
func (e *Engine) Watch(inspect, then func()) {
	e.background.Go(func() {
		ticker := time.NewTicker(Tick)
		defer ticker.Stop()
		for {
			select {
			case <-e.closed:
				return
			case <-ticker.C:
			}
			stolen := machine.HighStealTime()
			e.Lock()
			e.backoff.stolen, e.backoff.threads = stolen, int32(runtime.GOMAXPROCS(0))
			inspect()
			e.Tick()
			e.Unlock()
			then()
		}
	})
}

// Tick ages all pending requests by one tick.
func (e *Engine) Tick() {
	if e.ticks++; e.tick != nil {
		close(e.tick)
		e.tick = nil
	}
	e.waiters.Trim()
	e.RunDeferred()
	for s := range e.scopes.All {
		for r := range s.requests.All {
			r.ticks++
			s.onTick(r)
			if ctx := r.ctx; ctx != nil && ctx.Err() != nil {
				r.ctx = nil
				r.task.Cancel(ctx)
			}
		}
	}
}

// nextTick returns a channel that is closed at the next tick.
func (e *Engine) nextTick() <-chan struct{} {
	if e.tick == nil {
		e.tick = make(chan struct{})
	}
	return e.tick
}

// Ticks returns how many have passed.
func (e *Engine) Ticks() int { return e.ticks }

// Ticks returns how many have passed since r began.
func (r *Request) Ticks() int { return r.ticks }
