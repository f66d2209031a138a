package launcher

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// key is the name under which rank 0 publishes its value.
const key = "tutti-rendezvous"

// A Channel leads from rank 0 to the other ranks, by way of the launcher. Where the launcher allows it, rank 0
// waits for nobody and the others only for rank 0. A launcher's barrier cannot say who is missing; the rendezvous can.
type Channel struct {
	rank     int
	launcher string
	second   bool // the value comes by way of this host's first rank
	run      func(value string) (string, error)
}

// exchange is this process's one use of its launcher's store, which cannot be opened again.
var exchange = struct {
	once      sync.Once
	inBarrier atomic.Bool
	done      chan struct{}
	value     string
	err       error
}{done: make(chan struct{})}

// Broadcast returns the value that rank 0 passed. All ranks must call it. It works once in a process: later calls
// repeat the first one's result or, if ctx ended before there was one, go on waiting for it.
func (c *Channel) Broadcast(ctx context.Context, value string) (string, error) {
	exchange.once.Do(func() {
		go func() {
			defer close(exchange.done)
			if usesMPI() {
				exchange.err = errors.New("this program uses MPI itself, so the launcher's channel is not tutti's to use")
			} else {
				exchange.value, exchange.err = c.run(value)
			}
		}()
	})
	select {
	case <-exchange.done:
		return exchange.value, exchange.err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// Awaited says what Broadcast is waiting for.
func (c *Channel) Awaited() string {
	switch {
	case exchange.inBarrier.Load():
		return "all ranks to reach the barrier of " + c.launcher + " (with TUTTI_ADDR set, the missing ones are named)"
	case c.second:
		return "the first rank of this host to get rank 0's address from " + c.launcher
	case c.rank == 0:
		return "an answer from " + c.launcher
	}
	return "rank 0 to give its address to " + c.launcher
}

// poll calls found until it reports true, at longer and longer intervals.
func poll(found func() bool) {
	for start := time.Now(); !found(); {
		time.Sleep(min(time.Millisecond+time.Since(start)/8, time.Second))
	}
}

// usesMPI reports whether an MPI library is loaded.
func usesMPI() bool {
	maps, _ := os.ReadFile("/proc/self/maps")
	return strings.Contains(string(maps), "/libmpi.so") || strings.Contains(string(maps), "/libmpich")
}
