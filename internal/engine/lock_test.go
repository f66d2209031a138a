package engine

import (
	"runtime"
	"sync"
	"testing"
	"time"
)

func TestMutexExcludes(t *testing.T) {
	const goroutines, rounds = 8, 20_000
	var m mutex
	var wg sync.WaitGroup
	count := 0
	for range goroutines {
		wg.Go(func() {
			for i := range rounds {
				m.Lock()
				seen := count
				if i%100 == 0 {
					runtime.Gosched()
				}
				count = seen + 1
				m.Unlock()
			}
		})
	}
	if wg.Wait(); count != goroutines*rounds || m.wanted() {
		t.Errorf("the count is %d, and the lock is still wanted: %t", count, m.wanted())
	}
}

func TestMutexLetsAContenderInFirst(t *testing.T) {
	var m mutex
	served := false
	m.Lock()
	go func() {
		m.Lock()
		served = true
		m.Unlock()
	}()
	for !m.asleep.Load() {
		time.Sleep(time.Millisecond)
	}
	m.Unlock()
	if m.Lock(); !served {
		t.Error("the holder got the lock back ahead of a goroutine that was waiting")
	}
}
