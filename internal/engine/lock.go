package engine

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/reduce"
)

// A mutex is the engine's lock. Unlike a sync.Mutex it is released by a plain store on amd64, which takes a
// twentieth off a round trip of 8 B, and its holder can see that it is wanted.
//
//   - Whoever finds it held or wanted is a contender. Contenders queue, and the first watches held.
//   - Unlock stores to held and then looks for a sleeper, with no fence between. So it can miss one that has only
//     just announced itself. That one looks at held for a while longer, and never sleeps for long.
type mutex struct {
	held       uint32
	contenders atomic.Int32
	asleep     atomic.Bool // the first contender

	queue sync.Mutex // guards the rest
	wake  chan struct{}
	timer *time.Timer
}

const (
	contendSpins = 32 // several times what a store takes to leave a core
	contendNap   = time.Millisecond
)

func (m *mutex) wanted() bool { return m.contenders.Load() > 0 }

func (m *mutex) Lock() {
	if m.wanted() || !atomic.CompareAndSwapUint32(&m.held, 0, 1) {
		m.contend()
	}
}

func (m *mutex) contend() {
	m.contenders.Add(1)
	m.queue.Lock()
	if m.wake == nil {
		m.wake, m.timer = make(chan struct{}, 1), time.NewTimer(contendNap)
	}
	for m.asleep.Store(true); !m.spin(); {
		m.timer.Reset(contendNap)
		select {
		case <-m.wake:
		case <-m.timer.C:
		}
	}
	m.asleep.Store(false)
	m.contenders.Add(-1)
	m.queue.Unlock()
}

// spin takes the lock if it is free within a moment.
func (m *mutex) spin() bool {
	for range contendSpins {
		if atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1) {
			return true
		}
		reduce.Pause()
	}
	return false
}

func (m *mutex) Unlock() {
	if runtime.GOARCH == "amd64" && !raceEnabled {
		m.held = 0
	} else {
		atomic.StoreUint32(&m.held, 0)
	}
	if m.asleep.Load() {
		m.rouse()
	}
}

func (m *mutex) rouse() {
	select {
	case m.wake <- struct{}{}:
	default:
	}
}
