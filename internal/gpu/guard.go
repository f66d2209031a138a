package gpu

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
//   - Nothing tells of a graph's launch. So while there is a graph that may wait for a later call of this process,
//     disposals run only for a call that finds no room.
var guard struct {
	sync.Mutex
	waits   []level
	graphs  int // of that kind
	backlog []disposal
	behind  atomic.Bool // the backlog is not empty
}

type disposal struct {
	do     func() error
	memory driver.Ptr // the allocation that it frees, if any
}

// A guarded driver puts its disposals off.
type guarded struct{ driver.Driver }

func (g guarded) Alloc(bytes int) (driver.Ptr, error) {
	return makeRoomFor(func() (driver.Ptr, error) { return g.Driver.Alloc(bytes) })
}

func (g guarded) Map(h *driver.Handle) (driver.Ptr, error) {
	return makeRoomFor(func() (driver.Ptr, error) { return g.Driver.Map(h) })
}

// roomPatience is how long a call that finds no room waits for the streams that hold disposals back. They may be
// waiting for what comes after that very call.
var roomPatience = 30 * time.Second

// makeRoomFor tries a call again if it may have failed only because of the backlog.
func makeRoomFor(call func() (driver.Ptr, error)) (driver.Ptr, error) {
	catchUp()
	behind := guard.behind.Load()
	p, err := call()
	if !behind || !errors.Is(err, driver.ErrNoRoom) {
		return p, err
	}
	for wait := (poller{}); !makeRoom(); {
		if wait.pause() > roomPatience {
			return 0, fmt.Errorf("%w; freed memory cannot be given back while a stream waits for a peer, as one has for %v", err, roomPatience)
		}
	}
	return call()
}

func makeRoom() bool {
	guard.Lock()
	defer guard.Unlock()
	return clearBacklog()
}

func (g guarded) Free(p driver.Ptr) error {
	return dispose(disposal{func() error { return g.Driver.Free(p) }, p})
}

func (g guarded) Unmap(p driver.Ptr) error {
	return dispose(disposal{do: func() error { return g.Driver.Unmap(p) }})
}

func (g guarded) Unload(m driver.Module) error {
	return dispose(disposal{do: func() error { return g.Driver.Unload(m) }})
}

// noteWait records that a stream is about to be held until c has reached a value.
func noteWait(c *cell, value uint64) {
	guard.Lock()
	defer guard.Unlock()
	if len(guard.waits) == cap(guard.waits) {
		guard.waits = slices.DeleteFunc(guard.waits, level.reached)
		guard.waits = slices.Grow(guard.waits, len(guard.waits))
	}
	guard.waits = append(guard.waits, level{c, value})
}

// noteGraphs counts graphs that may wait for a later call of this process in or out.
func noteGraphs(n int) {
	guard.Lock()
	defer guard.Unlock()
	guard.graphs += n
}

// forgetWaits drops the waits for flags in p. Only a failure leaves any that are not over.
func forgetWaits(p *pages) {
	guard.Lock()
	defer guard.Unlock()
	guard.waits = slices.DeleteFunc(guard.waits, func(w level) bool {
		return hostAddress(w.cell)-buffer.Address(p.mem) < uintptr(len(p.mem))
	})
}

// dispose runs d now if it can, and otherwise leaves it to a later call.
func dispose(d disposal) error {
	guard.Lock()
	defer guard.Unlock()
	if guard.graphs == 0 && clearBacklog() {
		return d.do()
	}
	guard.backlog = append(guard.backlog, d)
	guard.behind.Store(true)
	return nil
}

// catchUp runs the disposals that were put off, if it can.
func catchUp() {
	if guard.behind.Load() {
		guard.Lock()
		defer guard.Unlock()
		if guard.graphs == 0 {
			clearBacklog()
		}
	}
}

func clearBacklog() bool {
	if guard.waits = slices.DeleteFunc(guard.waits, level.reached); len(guard.waits) > 0 {
		return false
	}
	for _, d := range guard.backlog {
		_ = d.do() // it fails only after a fault, which the next call reports
	}
	guard.backlog = nil
	guard.behind.Store(false)
	return true
}

// doomed reports whether the allocation at base is only waiting to be freed.
func doomed(base driver.Ptr) bool {
	if !guard.behind.Load() {
		return false
	}
	guard.Lock()
	defer guard.Unlock()
	return slices.ContainsFunc(guard.backlog, func(d disposal) bool { return d.memory == base })
}
