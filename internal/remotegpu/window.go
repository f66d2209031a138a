package remotegpu

import "github.com/tutti/tutti/internal/gpu/driver"

// A stream's calls take the server's memory until they run. It stops reading when it keeps too much, and then misses
// the call that would let a stream go on. So a caller that is two windows ahead of a stream waits for the first, as it
// would for the full queue of a local GPU.
const window = 4 << 20 // bytes in the server: 16,384 small calls

// pacer follows a stream's windows. The client's lock guards it.
type pacer struct {
	filled   int   // of the current window
	previous *call // ends the one before
}

// paced is with for a call that may wait for the stream's earlier work.
func (d *Device) paced(handle driver.Stream, fn func(*stream) error) error {
	var behind *call
	err := d.with(handle, func(s *stream) error {
		err := fn(s)
		if s.filled >= window {
			behind, s.previous = s.previous, s.end()
			s.filled = 0
		}
		return err
	})
	if behind != nil && !behind.finished() {
		_ = d.c.wait(behind) // the next wait for the stream reports it
	}
	return err
}
