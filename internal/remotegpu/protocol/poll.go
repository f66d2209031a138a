package protocol

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/machine"
)

// Waking a thread takes longer than a small call does on the GPU, so waits start by polling. But with few cores, a
// thread that polls keeps out the one that it waits for.
var (
	threads = int32(runtime.GOMAXPROCS(0))
	polling = threads > 2
	pollers atomic.Int32
)

// Poll calls done until it is true, for at most limit. The caller then waits in a way that sleeps.
func Poll(limit time.Duration, done func() bool) {
	if !polling || done() {
		return
	}
	pollers.Add(1)
	defer pollers.Add(-1)
	for start := time.Now(); !done() && time.Since(start) < limit; machine.Yield() {
		if pollers.Load() > threads*2/3 { // Gosched wakes idle threads, which made an 8-byte all-reduce 35 µs slower
			runtime.Gosched()
		}
	}
}
