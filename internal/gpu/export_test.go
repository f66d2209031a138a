package gpu

import "github.com/tutti/tutti/internal/comm"

// StandStill does what the watcher does once c's streams have not moved for long.
func (s *Stream) StandStill(c *comm.Comm) error {
	ss, err := s.sessionOf(c)
	if err == nil {
		ss.inquire(int(warnAfter / watchPeriod))
	}
	return err
}
