package gpu

import (
	"runtime"
	"time"

	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/reduce"
)

// A poller paces a loop that watches a flag, since a GPU can wake no thread: it spins, then yields, then naps for
// a fraction of the time that it has waited.
type poller struct {
	polls int
	start time.Time
}

const (
	spinPolls  = 512
	yieldTime  = 500 * time.Microsecond
	longestNap = time.Millisecond
)

// pause waits a moment, and returns roughly how long the loop has waited in all.
func (p *poller) pause() time.Duration {
	if p.polls++; p.polls < spinPolls {
		reduce.Pause()
		return 0
	} else if p.polls == spinPolls {
		p.start = time.Now()
	}
	waited := time.Since(p.start)
	if waited < yieldTime {
		runtime.Gosched()
		machine.Yield()
	} else {
		nap(min(waited/32, longestNap))
	}
	return waited
}
