package gpu

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A stream that is released after a failure runs all that it had queued. Its kernels would use buffers that their
// owners may have reused, and its flags would tell peers that their results are there. So every session has two
// guards, which a rank sets for itself and all its peers before it releases anything.
//
//   - Its kernels do nothing once its gate is shut. Gates lie in GPU memory, because reading one from the host's
//     added 10 µs to a call on an H100. They are never freed, and a key is never used twice, so sessions can take
//     turns with a slot.
//   - Each of its calls ends by waiting for its hold flag, which is in the host's memory, where no lock of the driver
//     keeps anybody from it. Any rank turns it from notHeld to held. Only its owner turns it to released.
const gateSlots = 1 << 14

const (
	held    = 0
	notHeld = 1
)

// gateAt returns the gate with a key, among gates that lie at base.
func gateAt(base driver.Ptr, key uint64) kernels.Gate {
	return kernels.Gate{Addr: base + driver.Ptr(key%gateSlots*8), Key: key}
}

// guards are those of a rank whose kernels or flags this one's calls depend on.
type guards struct {
	gate kernels.Gate
	hold *pages
}

// openGuards finds the guards of a rank, whose process must be held for as long as they are used.
func (s *session) openGuards(o *offer) (guards, error) {
	base, err := s.device.imports.resolve(o.card.process, &o.card.gates)
	if err != nil {
		return guards{}, err
	}
	hold, err := openPages(o.hold)
	return guards{gateAt(base, o.key), hold}, err
}

// keepGuards takes g over.
func (s *session) keepGuards(g guards) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.guards, func(known guards) bool { return known.gate == g.gate }) {
		return g.hold.Close()
	}
	s.guards = append(s.guards, g)
	return nil
}

// makeGuards makes the session's own. A server's GPU has no hold flag, since each wait for one would be a round trip.
func (s *session) makeGuards() error {
	s.gate = gateAt(s.device.card.gates.addr, s.device.keys.Add(1))
	if s.device.server != nil {
		return nil
	}
	p, err := createPages(sizeOf[cell](), false)
	if err != nil {
		return err
	}
	if err := p.pin(s.device.driver, sizeOf[cell]()); err != nil {
		return errors.Join(err, p.Close())
	}
	s.hold, s.holdName, s.guards = p.flag(overlay[cell](p)), p.name, []guards{{s.gate, p}}
	s.hold.Store(notHeld)
	return nil
}

// shutGates shuts the gates that s knows. The driver may be locked by a call that waits for the very streams that are
// to be released, so it waits only for a while. The other ranks shut the same gates.
func (s *session) shutGates() {
	gates := []kernels.Gate{s.gate}
	s.mu.Lock()
	for _, g := range s.guards {
		if g.gate != s.gate {
			gates = append(gates, g.gate)
		}
	}
	s.mu.Unlock()
	shut := make(chan struct{})
	s.running.Go(func() {
		defer close(shut)
		for _, gate := range gates {
			// A GPU that cannot be written to runs no kernels either.
			_ = s.device.driver.Upload(s.device.setup, gate.Addr, binary.LittleEndian.AppendUint64(nil, gate.Key))
		}
	})
	select {
	case <-shut:
	case <-time.After(grace):
	}
}
