package tutti

import (
	"fmt"
	"strings"

	"github.com/tutti/tutti/internal/fault"
)

// A PeerError says that a communicator failed because of one rank: it exited, fell silent, closed the
// communicator or gave up a call. Find it with [errors.As].
type PeerError struct {
	Rank int    // in the communicator that was called
	Host string // where the rank runs
	Pid  int    // its process there
	Err  error  // what became of it
}

func (e *PeerError) Error() string { return (*fault.PeerError)(e).Error() }

// Unwrap returns Err.
func (e *PeerError) Unwrap() error { return e.Err }

// A MismatchError says that two ranks disagree about a call, a message or a setting. Find it with
// [errors.As].
type MismatchError struct {
	What   string    // such as "call #17"
	Ranks  [2]int    // the lower first
	Values [2]string // what each of the two has
}

func (e *MismatchError) Error() string { return (*fault.MismatchError)(e).Error() }

// inCall says in which call err came up, unless it does already.
func inCall(name string, err error) error {
	if strings.HasPrefix(err.Error(), "tutti: ") {
		return err
	}
	return fmt.Errorf("tutti: %s: %w", name, err)
}
