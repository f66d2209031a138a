package launch

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/launch/agent"
)

// failure is a rank that ended badly, or a host that was lost with its ranks.
type failure struct {
	what     string
	status   int
	external bool  // from outside: it was killed, crashed or was cut off, and did not choose to exit
	tail     *tail // nil for a host
}

func rankFailure(exit agent.Exit, host string, tail *tail) failure {
	how := fmt.Sprintf("exited with status %d", exit.Status)
	if exit.Signal != "" {
		how = "was killed by " + exit.Signal
	}
	what := fmt.Sprintf("rank %d (host %s, pid %d) %s", exit.Rank, host, exit.Pid, how)
	if exit.Error != "" {
		what = fmt.Sprintf("rank %d (host %s) did not start: %s", exit.Rank, host, exit.Error)
	}
	return failure{
		what:   what,
		status: exit.Status,
		// C++ aborts on an exception that nobody catches, and a pipe breaks because its other end has gone.
		external: exit.Signal != "" && exit.Signal != "SIGABRT" && exit.Signal != "SIGPIPE",
		tail:     tail,
	}
}

// serviceFailure is the end of a process that serves the ranks.
func serviceFailure(name string, exit agent.Exit, host string, tail *tail) failure {
	f := rankFailure(exit, host, tail)
	_, rest, _ := strings.Cut(f.what, " (")
	return failure{what: name + " (" + rest, status: max(f.status, 1), external: true, tail: tail}
}

func hostFailure(p place, err error) failure {
	return failure{what: fmt.Sprintf("lost host %s, with %s: %v", p.host.Name, fault.NameRanks(p.ranks), err), status: 1, external: true}
}

// peerError matches how the library names a rank that it has lost.
var peerError = regexp.MustCompile(`\brank \d+ \(host [^)]*\)`)

// secondary reports whether the rank's last words blame another rank.
func (f failure) secondary() bool {
	return !f.external && slices.ContainsFunc(f.tail.lines(), peerError.MatchString)
}

// firstCause picks the failure that set off the others. Their order says little: a process closes its sockets
// before its parent hears of its end, and by then its peers may have noticed, complained and exited.
func firstCause(failures []failure) failure {
	i := slices.IndexFunc(failures, func(f failure) bool { return f.external })
	if i < 0 {
		i = slices.IndexFunc(failures, func(f failure) bool { return !f.secondary() })
	}
	return failures[max(i, 0)]
}

// report describes the failure with the rank's last lines.
func (f failure) report() string {
	if f.tail == nil || len(f.tail.lines()) == 0 {
		return f.what
	}
	return f.what + "; its last lines:\n    " + strings.Join(f.tail.lines(), "\n    ")
}
