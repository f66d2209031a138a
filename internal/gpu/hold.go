package gpu

import (
	"errors"
	"slices"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A stream that is released after a failure runs all that it had queued. Its kernels would use buffers that their
// owners may have reused, and its flags would tell peers that their results are there. So every session has two
// failure flags, which a rank sets for itself and all its peers before it releases anything.
//
//   - Its kernels do nothing once its abort flag is set. Abort flags lie in GPU memory, because reading one from the
//     host's added 10 µs to a call on an H100. They are never freed, and a key is never used twice, so sessions can
//     take turns with a slot.
//   - Each of its calls ends by waiting for its hold flag, which is in the host's memory, where no lock of the driver
//     keeps anybody from it. Any rank turns it from notHeld to held. Only its owner turns it to released.
//
// On a server, each such wait would be a round trip. There only a call that has failed waits for the hold flag. The
// server holds a stream at a pass that it has not run, and the abort flag is set only once the program knows.
const abortFlagSlots = 1 << 14

const (
	held    = 0
	notHeld = 1
)

// abortFlagAt returns the abort flag with a key, among abort flags that lie at base.
func abortFlagAt(base driver.Ptr, key uint64) kernels.AbortFlag {
	return kernels.AbortFlag{Addr: base + driver.Ptr(key%abortFlagSlots*8), Key: key}
}

// failureFlags are those of a rank whose kernels or flags this one's calls depend on.
type failureFlags struct {
	abortFlag kernels.AbortFlag
	hold      *mem.Pages
}

// openFailureFlags finds the failure flags of a rank, whose process must be held for as long as they are used.
func (s *session) openFailureFlags(o *peerInfo) (failureFlags, error) {
	base, err := s.device.imports.Resolve(o.identity.process, &o.identity.abortFlags)
	if err != nil {
		return failureFlags{}, err
	}
	hold, err := mem.OpenPages(o.hold)
	return failureFlags{abortFlagAt(base, o.key), hold}, err
}

// keepFailureFlags takes g over.
func (s *session) keepFailureFlags(g failureFlags) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.failureFlags, func(known failureFlags) bool { return known.abortFlag == g.abortFlag }) {
		return g.hold.Close()
	}
	s.failureFlags = append(s.failureFlags, g)
	return nil
}

// makeFailureFlags makes the session's own.
func (s *session) makeFailureFlags() error {
	s.abortFlag = abortFlagAt(s.device.identity.abortFlags.Addr, s.device.keys.Add(1))
	p, err := mem.CreatePages(mem.SizeOf[mem.Cell](), false)
	if err != nil {
		return err
	}
	if err := p.Pin(s.device.driver, mem.SizeOf[mem.Cell]()); err != nil {
		return errors.Join(err, p.Close())
	}
	s.hold, s.holdName, s.failureFlags = p.Flag(mem.Overlay[mem.Cell](p)), p.Name, []failureFlags{{s.abortFlag, p}}
	s.hold.Store(notHeld)
	return nil
}

// setAbortFlags sets the abort flags that s knows. The driver may be locked by a call that waits for the very streams
// that are to be released, so it waits only for a while. The other ranks set the same abort flags.
func (s *session) setAbortFlags() {
	abortFlags := []kernels.AbortFlag{s.abortFlag}
	s.mu.Lock()
	for _, g := range s.failureFlags {
		if g.abortFlag != s.abortFlag {
			abortFlags = append(abortFlags, g.abortFlag)
		}
	}
	s.mu.Unlock()
	shut := make(chan struct{})
	s.running.Go(func() {
		defer close(shut)
		// Unlike a copy, a write passes another thread's free. A GPU that cannot be written to runs no kernels either.
		for _, abortFlag := range abortFlags {
			_ = s.device.driver.Flags(s.device.setup, []driver.FlagOp{{Flag: abortFlag.Addr, Value: abortFlag.Key}})
		}
		_ = s.device.driver.Sync(s.device.setup)
	})
	select {
	case <-shut:
	case <-time.After(grace):
	}
}
