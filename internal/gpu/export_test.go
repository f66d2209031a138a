package gpu

import "github.com/tutti/tutti/internal/engine"

// StandStill does what the watcher does once c's streams have not moved for long.
func (s *Stream) StandStill(c *engine.Comm) error {
	ss, err := s.sessionOf(c)
	if err == nil {
		ss.inquire(int(warnAfter / watchPeriod))
	}
	return err
}
