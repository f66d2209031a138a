// Package fault defines the errors with which a communicator fails.
package fault

import "fmt"

// A PeerError says that a communicator failed because of one of its ranks.
type PeerError struct {
	Rank int    // in the communicator that was called
	Host string // the name of the rank's host
	Pid  int    // its process there
	Err  error  // what became of it, such as "exited"
}

func (e *PeerError) Error() string {
	return fmt.Sprintf("rank %d (host %s, pid %d) %v", e.Rank, e.Host, e.Pid, e.Err)
}

func (e *PeerError) Unwrap() error { return e.Err }

// A MismatchError says that two ranks disagree about a call, a message or a setting.
type MismatchError struct {
	What   string    // such as "call #17"
	Ranks  [2]int    // the two ranks
	Values [2]string // what each of them has
}

// Process is the What of a MismatchError between two processes that claim one rank.
const Process = "the process"

func (e *MismatchError) Error() string {
	if e.What == Process {
		return fmt.Sprintf("two processes are rank %d: %s and %s; give each its own rank", e.Ranks[0], e.Values[0], e.Values[1])
	}
	return fmt.Sprintf("%s differs: rank %d has %s, rank %d has %s", e.What, e.Ranks[0], e.Values[0], e.Ranks[1], e.Values[1])
}

// Mismatch returns the error for two ranks, the lower first, so that it reads the same from both.
func Mismatch(what string, rankA int, a string, rankB int, b string) *MismatchError {
	if rankB < rankA {
		rankA, a, rankB, b = rankB, b, rankA, a
	}
	return &MismatchError{What: what, Ranks: [2]int{rankA, rankB}, Values: [2]string{a, b}}
}
