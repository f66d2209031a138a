package mem

import (
	"runtime"
	"time"

	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/reduce"
)

// A Poller paces a loop that watches a flag, since a GPU can wake no thread: it spins, then yields, then sleeps for
// a fraction of the time that it has waited.
type Poller struct {
	polls int
	start time.Time
}

const (
	spinPolls    = 512
	yieldTime    = 500 * time.Microsecond
	longestSleep = time.Millisecond
)

// Pause waits a moment, and returns roughly how long the loop has waited in all.
func (p *Poller) Pause() time.Duration {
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
		sleep(min(waited/32, longestSleep))
	}
	return waited
}
