package gpu

import (
	"context"
	"fmt"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
)

// Limit fails c once its queued calls have all stood still for that long. Zero is no limit. A thread of the program
// could not see to this, since the driver may be locked while a stream waits.
func (s *Stream) Limit(c *comm.Comm, limit time.Duration) {
	if ss, err := s.sessionOf(c); err == nil { // otherwise the next call says why
		ss.limit.Store(int64(limit))
	}
}

func (s *session) enforceLimit(still time.Duration, late []int) {
	limit := time.Duration(s.limit.Load())
	if limit == 0 || still < limit {
		return
	}
	awaited := "its stream"
	if len(late) > 0 {
		awaited = fault.NameRanks(late)
	}
	s.comm.Abort(fmt.Errorf("a call on %v timed out after %v while waiting for %s: %w", s.device, limit, awaited, context.DeadlineExceeded))
}
