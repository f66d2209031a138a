package protocol

import (
	"fmt"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// An Error is a failure with the number that CUDA has for it. Its driver and its runtime agree on these.
type Error struct {
	Code int
	Text string
}

// The codes that do not come from the driver alone.
const (
	InvalidValue  = 1
	OutOfMemory   = 2
	Unavailable   = 46 // the server refuses, cannot be reached, or is lost
	InvalidDevice = 101
	InvalidImage  = 200
	NotCached     = 301
	InvalidHandle = 400
	NotReady      = 600
	LaunchFailed  = 719
	NotSupported  = 801
)

// The refusals that either end may make.
var (
	ErrStreams = Errorf(OutOfMemory, "a process can have %d streams on a GPU server", MaxStreams)
	ErrEvents  = Errorf(OutOfMemory, "a process can have %d events on a GPU server", MaxEvents)
)

func (e *Error) Error() string { return e.Text }

// Errorf returns an *Error.
func Errorf(code int, format string, args ...any) error {
	return &Error{code, fmt.Sprintf(format, args...)}
}

// Check refuses a launch that cannot be sent, or whose parameters do not cover the kernel's.
func (m *Launch) Check(layout []driver.Param) error {
	g := &m.Grid
	for _, n := range [...]int{g.Blocks[0], g.Blocks[1], g.Blocks[2], g.Threads[0], g.Threads[1], g.Threads[2], g.SharedBytes, m.Cluster[0], m.Cluster[1], m.Cluster[2]} {
		if n < 0 || n >= 1<<31 {
			return Errorf(InvalidValue, "the grid %+v is impossible", *g)
		}
	}
	if len(m.Params) > MaxParams {
		return Errorf(NotSupported, "a kernel's parameters take %d bytes; the limit is %d", len(m.Params), MaxParams)
	}
	if n := len(layout); n > 0 {
		const padding = 15
		if size := layout[n-1].Offset + layout[n-1].Size; len(m.Params) < size || len(m.Params) > size+padding {
			return Errorf(InvalidValue, "the kernel takes %d bytes of parameters, but is given %d", size, len(m.Params))
		}
	}
	return nil
}
