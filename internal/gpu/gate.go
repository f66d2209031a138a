package gpu

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
)

// A stream that is released after a failure runs the kernels that it had queued, whose buffers their owners may have
// reused by then. So each session's kernels have a gate, which any rank that fails shuts first. Gates lie in GPU
// memory, because reading one from the host's added 10 µs to a call on an H100.
//
// A device's gates are never freed. A key is never used twice, so sessions can take turns with a slot.
const gateSlots = 1 << 14

// gateAt returns the gate with a key, among gates that lie at base.
func gateAt(base driver.Ptr, key uint64) kernels.Gate {
	return kernels.Gate{Addr: base + driver.Ptr(key%gateSlots*8), Key: key}
}

// noteGate remembers the gate of a rank that may run kernels on this rank's memory. Its process must be held.
func (s *session) noteGate(o *offer) error {
	base, err := s.device.resolve(o.card.process, &o.card.gates)
	s.mu.Lock()
	defer s.mu.Unlock()
	if gate := gateAt(base, o.key); err == nil && !slices.Contains(s.gates, gate) {
		s.gates = append(s.gates, gate)
	}
	return err
}

// shutGates shuts the gates that s knows. The driver may be locked by a call that waits for the very streams that are
// to be released, so it waits only for a while. The other ranks shut the same gates.
func (s *session) shutGates() {
	s.mu.Lock()
	gates := slices.Clone(s.gates)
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
