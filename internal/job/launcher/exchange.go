package launcher

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
)

// key is the name under which rank 0 publishes its value.
const key = "tutti-rendezvous"

// exchange is this process's one use of its launcher's store, which cannot be opened again.
var exchange = struct {
	once  sync.Once
	done  chan struct{}
	value string
	err   error
}{done: make(chan struct{})}

// once makes a Placement.Broadcast of run. If ctx ends first, run goes on for the next call to pick up.
func once(run func(value string) (string, error)) func(context.Context, string) (string, error) {
	return func(ctx context.Context, value string) (string, error) {
		exchange.once.Do(func() {
			go func() {
				defer close(exchange.done)
				if usesMPI() {
					exchange.err = errors.New("this program uses MPI itself, so the launcher's channel is not tutti's to use")
				} else {
					exchange.value, exchange.err = run(value)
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
}

// usesMPI reports whether an MPI library is loaded.
func usesMPI() bool {
	maps, _ := os.ReadFile("/proc/self/maps")
	return strings.Contains(string(maps), "/libmpi.so") || strings.Contains(string(maps), "/libmpich")
}
