package server

import (
	"sync"
	"sync/atomic"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A point is a place in the GPU's work, as an event that has been recorded. Streams share the one at the end of a pass,
// so a pass that is only waited for costs one launch and one event, however many take part.
type point struct {
	on      *stream
	event   driver.Event
	spare   chan driver.Event // where that goes afterwards
	users   atomic.Int32
	reached atomic.Bool
	watched sync.Mutex // by whoever waits in the driver
}

// newPoint records the end of what the GPU's stream has been given. The caller is its first user.
func (s *stream) newPoint(timing bool) (p *point, err error) {
	if p = (&point{on: s, spare: s.device.spare}); timing {
		p.spare = s.device.spareTimed
	}
	select {
	case p.event = <-p.spare:
	default:
		if p.event, err = s.device.NewEvent(timing); err != nil {
			return nil, err
		}
	}
	if err := s.device.Record(p.use().event, s.handle); err != nil {
		p.drop()
		return nil, err
	}
	return p, nil
}

func (p *point) use() *point {
	p.users.Add(1)
	return p
}

// drop ends one use of a point, if there is one.
func (p *point) drop() {
	if p != nil && p.users.Add(-1) == 0 {
		select {
		case p.spare <- p.event:
		default:
			_ = p.on.device.CloseEvent(p.event) // it fails only after a fault, which other calls report
		}
	}
}

// await lets one thread wait in the driver, where several would keep each other from its locks.
func (p *point) await() error {
	if !p.watched.TryLock() {
		if protocol.Poll(whileWorking, p.reached.Load); p.reached.Load() {
			return nil
		}
		p.watched.Lock()
	}
	defer p.watched.Unlock()
	err := p.on.device.SyncEvent(p.event)
	if err == nil {
		p.reached.Store(true)
	}
	return err
}

// end returns the end of the stream's work so far, for the caller to drop. It is for a running call.
func (s *stream) end() (_ *point, err error) {
	if s.last == nil {
		if s.last, err = s.newPoint(false); err != nil {
			return nil, err
		}
	}
	return s.last.use(), nil
}

// timedEnd is end for a point that has the GPU's time.
func (s *stream) timedEnd() (*point, error) {
	s.catchUp()
	return s.newPoint(true)
}

// follow has the GPU's stream wait for a point.
func (s *stream) follow(p *point) error {
	if p.on == s || p.reached.Load() {
		return nil
	}
	return s.device.WaitEvent(s.handle, p.event)
}

// catchUp comes before a running call gives the GPU's stream anything.
func (s *stream) catchUp() {
	if s.last != nil {
		s.check(s.follow(s.last))
		s.last.drop()
		s.last = nil
	}
}
