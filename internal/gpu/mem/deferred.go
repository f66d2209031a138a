package mem

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// To free, unmap, unpin or unload something, the driver waits for all streams of the process, refuses some work
// meanwhile, and cannot be interrupted. That would never end if a stream waited for a proxy's copy, or for what comes
// after the caller's next call. So such a disposal is put off until no stream waits for anything outside the GPU.
//
// Invariants:
//   - A wait is noted before the driver hears of it, and stays noted until its flag is there or its pages go.
//   - A disposal runs under the lock, and only if no wait is noted. It may wait for kernels, which end by themselves.
//   - A graph that may wait for a later call of this process can be launched at any time. While there is one, disposals
//     run only within the program's own calls: between launches, or for want of room.
var deferred struct {
	sync.Mutex
	waits   []Level
	graphs  []Graph
	backlog []disposal
	behind  atomic.Bool // the backlog is not empty
}

// A Graph may wait for a later call of this process.
type Graph interface {
	// MayRun reports whether it has been launched and has yet to end, or another rank's thread may launch it.
	MayRun() bool
}

type disposal struct {
	do     func() error
	memory driver.Ptr // the allocation that it frees, if any
}

// A Deferring driver puts its disposals off.
type Deferring struct{ driver.Driver }

func (g Deferring) Alloc(bytes int) (driver.Ptr, error) {
	return makeRoomFor(func() (driver.Ptr, error) { return g.Driver.Alloc(bytes) })
}

func (g Deferring) Map(h *driver.Handle) (driver.Ptr, error) {
	return makeRoomFor(func() (driver.Ptr, error) { return g.Driver.Map(h) })
}

// roomPatience is how long a call that finds no room waits for the streams that hold disposals back. They may be
// waiting for what comes after that very call.
var roomPatience = 30 * time.Second

// makeRoomFor tries a call again if it may have failed only because of the backlog.
func makeRoomFor(call func() (driver.Ptr, error)) (driver.Ptr, error) {
	CatchUp(false)
	behind := deferred.behind.Load()
	p, err := call()
	if !behind || !errors.Is(err, driver.ErrNoRoom) {
		return p, err
	}
	for wait := (Poller{}); !makeRoom(); {
		if wait.Pause() > roomPatience {
			return 0, fmt.Errorf("%w; freed memory cannot be given back while a stream waits for a peer, as one has for %v", err, roomPatience)
		}
	}
	return call()
}

func makeRoom() bool {
	deferred.Lock()
	defer deferred.Unlock()
	return clearBacklog(nil)
}

func (g Deferring) Free(p driver.Ptr) error {
	return dispose(disposal{func() error { return g.Driver.Free(p) }, p})
}

func (g Deferring) Unmap(p driver.Ptr) error {
	return dispose(disposal{do: func() error { return g.Driver.Unmap(p) }})
}

func (g Deferring) Unload(m driver.Module) error {
	return dispose(disposal{do: func() error { return g.Driver.Unload(m) }})
}

// NoteWait records that a stream is about to be held until c has reached a value.
func NoteWait(c *Cell, value uint64) {
	deferred.Lock()
	defer deferred.Unlock()
	if len(deferred.waits) == cap(deferred.waits) {
		deferred.waits = slices.DeleteFunc(deferred.waits, Level.Reached)
		deferred.waits = slices.Grow(deferred.waits, len(deferred.waits))
	}
	deferred.waits = append(deferred.waits, Level{c, value})
}

// NoteGraph has disposals heed g, until forget.
func NoteGraph(g Graph) (forget func()) {
	deferred.Lock()
	defer deferred.Unlock()
	deferred.graphs = append(deferred.graphs, g)
	return func() {
		deferred.Lock()
		defer deferred.Unlock()
		deferred.graphs = slices.DeleteFunc(deferred.graphs, func(o Graph) bool { return o == g })
	}
}

// forgetWaits drops the waits for flags in p. Only a failure leaves any that are not over.
func forgetWaits(p *Pages) {
	deferred.Lock()
	defer deferred.Unlock()
	deferred.waits = slices.DeleteFunc(deferred.waits, func(w Level) bool {
		return hostAddress(w.Cell)-buffer.Address(p.Mem) < uintptr(len(p.Mem))
	})
}

// dispose runs d now if it can, and otherwise leaves it to a later call.
func dispose(d disposal) error {
	deferred.Lock()
	defer deferred.Unlock()
	if len(deferred.graphs) == 0 && clearBacklog(nil) {
		return d.do()
	}
	deferred.backlog = append(deferred.backlog, d)
	deferred.behind.Store(true)
	return nil
}

// CatchUp runs the disposals that were put off, if it can. Only a thread of the program is betweenLaunches.
func CatchUp(betweenLaunches bool) {
	if deferred.behind.Load() {
		deferred.Lock()
		defer deferred.Unlock()
		if betweenLaunches || len(deferred.graphs) == 0 {
			clearBacklog(deferred.graphs)
		}
	}
}

func clearBacklog(heeded []Graph) bool {
	if deferred.waits = slices.DeleteFunc(deferred.waits, Level.Reached); len(deferred.waits) > 0 {
		return false
	}
	for ; len(deferred.backlog) > 0; deferred.backlog = deferred.backlog[1:] {
		if slices.ContainsFunc(heeded, Graph.MayRun) {
			return false
		}
		_ = deferred.backlog[0].do() // it fails only after a fault, which the next call reports
	}
	deferred.backlog = nil
	deferred.behind.Store(false)
	return true
}

// pendingFree reports whether the allocation at base is only waiting to be freed.
func pendingFree(base driver.Ptr) bool {
	if !deferred.behind.Load() {
		return false
	}
	deferred.Lock()
	defer deferred.Unlock()
	return slices.ContainsFunc(deferred.backlog, func(d disposal) bool { return d.memory == base })
}
