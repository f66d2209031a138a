package stream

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

// FailureFlags are those of a rank whose kernels or flags this one's calls depend on.
type FailureFlags struct {
	abortFlag kernels.AbortFlag
	hold      *mem.Pages
}

// An Address tells a peer where a session's GPU and failure flags are.
type Address struct {
	Identity Identity
	Key      uint64 // of its abort flag
	hold     mem.PagesName
}

// Address returns that of s.
func (s *Session) Address() Address { return Address{s.Device.Identity, s.AbortFlag.Key, s.holdName} }

// Close gives up flags that are not kept, if there are any.
func (g FailureFlags) Close() error {
	if g.hold == nil {
		return nil
	}
	return g.hold.Close()
}

// OpenFailureFlags finds the failure flags of a rank, whose process must be held for as long as they are used.
func (s *Session) OpenFailureFlags(o *Address) (FailureFlags, error) {
	base, err := s.Device.Imports.Resolve(o.Identity.Process, &o.Identity.AbortFlags)
	if err != nil {
		return FailureFlags{}, err
	}
	hold, err := mem.OpenPages(o.hold)
	return FailureFlags{abortFlagAt(base, o.Key), hold}, err
}

// KeepFailureFlags takes g over.
func (s *Session) KeepFailureFlags(g FailureFlags) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.failureFlags, func(known FailureFlags) bool { return known.abortFlag == g.abortFlag }) {
		return g.hold.Close()
	}
	s.failureFlags = append(s.failureFlags, g)
	return nil
}

// makeFailureFlags makes the session's own.
func (s *Session) makeFailureFlags() error {
	s.AbortFlag = abortFlagAt(s.Device.Identity.AbortFlags.Addr, s.Device.keys.Add(1))
	p, err := mem.CreatePages(mem.SizeOf[mem.Cell](), false)
	if err != nil {
		return err
	}
	if err := p.Pin(s.Device.Driver, mem.SizeOf[mem.Cell]()); err != nil {
		return errors.Join(err, p.Close())
	}
	s.Hold, s.holdName, s.failureFlags = p.Flag(mem.Overlay[mem.Cell](p)), p.Name, []FailureFlags{{s.AbortFlag, p}}
	s.Hold.Store(notHeld)
	return nil
}

// setAbortFlags sets the abort flags that s knows. The driver may be locked by a call that waits for the very streams
// that are to be released, so it waits only for a while. The other ranks set the same abort flags.
func (s *Session) setAbortFlags() {
	abortFlags := []kernels.AbortFlag{s.AbortFlag}
	s.mu.Lock()
	for _, g := range s.failureFlags {
		if g.abortFlag != s.AbortFlag {
			abortFlags = append(abortFlags, g.abortFlag)
		}
	}
	s.mu.Unlock()
	shut := make(chan struct{})
	s.running.Go(func() {
		defer close(shut)
		// Unlike a copy, a write passes another thread's free. A GPU that cannot be written to runs no kernels either.
		for _, abortFlag := range abortFlags {
			_ = s.Device.Driver.Flags(s.Device.Setup, []driver.FlagOp{{Flag: abortFlag.Addr, Value: abortFlag.Key}})
		}
		_ = s.Device.Driver.Sync(s.Device.Setup)
	})
	select {
	case <-shut:
	case <-time.After(Grace):
	}
}
