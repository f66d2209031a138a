package job

import (
	"errors"
	"fmt"
	"strings"
)

// Causes for which a rank is gone.
var (
	ErrLeft   = errors.New("left the job")
	ErrExited = errors.New("exited")
)

var errClosed = errors.New("this rank has left the job")

// A MismatchError says that two processes cannot be in one job.
type MismatchError struct {
	Ranks  [2]int
	Values [2]string
	What   string
}

func (e *MismatchError) Error() string {
	if e.Ranks[0] == e.Ranks[1] && e.What == whatProcess {
		return fmt.Sprintf("two processes are rank %d: %s and %s; give each its own rank", e.Ranks[0], e.Values[0], e.Values[1])
	}
	return fmt.Sprintf("%s differs: rank %d has %s, rank %d has %s", e.What, e.Ranks[0], e.Values[0], e.Ranks[1], e.Values[1])
}

// whatProcess is MismatchError.What where two processes claim one rank.
const whatProcess = "the process"

// A PeerError says that a rank is gone.
type PeerError struct {
	Rank  int
	Host  string
	Pid   int
	Cause error
}

func (e *PeerError) Error() string {
	return fmt.Sprintf("rank %d (host %s, pid %d) %v", e.Rank, e.Host, e.Pid, e.Cause)
}

func (e *PeerError) Unwrap() error { return e.Cause }

// nameRanks writes ranks as "rank 3" or "ranks 1, 4-7", and cuts a long list short.
func nameRanks(ranks []int) string {
	const maxRuns = 16
	var runs []string
	for i := 0; i < len(ranks); {
		if len(runs) == maxRuns {
			runs[maxRuns-1] += fmt.Sprintf(" and %d more", len(ranks)-i)
			break
		}
		n := 1
		for i+n < len(ranks) && ranks[i+n] == ranks[i]+n {
			n++
		}
		if n < 4 {
			runs, n = append(runs, fmt.Sprint(ranks[i])), 1
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", ranks[i], ranks[i+n-1]))
		}
		i += n
	}
	if len(ranks) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}
