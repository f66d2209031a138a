package shared

import (
	"fmt"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/machine"
)

// A gauge refuses memory for which the system, or the process's cgroup, would kill something. To find out how much is
// free costs several small allocations, so one look covers a part of that, for a short time.
type gauge struct {
	free func() int

	mu      sync.Mutex
	covered int // bytes
	looked  time.Time
}

const (
	maxCovered = 64 << 20
	lookLasts  = 100 * time.Millisecond
)

var room = gauge{free: machine.FreeMemory}

// take returns an error unless there is room for size more bytes. The caller then commits them, so that the next
// look sees them.
func (g *gauge) take(size int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if size <= g.covered && time.Since(g.looked) < lookLasts {
		g.covered -= size
		return nil
	}
	free := g.free()
	g.covered, g.looked = min(max(free-size, 0)/16, maxCovered), time.Now() // other ranks take from the same
	if size > free {
		return fmt.Errorf("%d bytes are more than the %d that this host's memory and this process's cgroup leave; free some, or raise the limit", size, free)
	}
	return nil
}
