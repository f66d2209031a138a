package status

import (
	"errors"
	"os"
	"slices"
	"syscall"
)

// An Answer is what one server of a process has said. A process has two while it goes from one epoch to the next.
type Answer struct {
	Pid    int
	Silent bool // it is there, but has said nothing within Timeout
	Job    Job
}

// Poll asks the processes that wanted picks what they know of their jobs. It costs the other ranks nothing.
func Poll(wanted func(pid int) bool) (answers []Answer) {
	sockets, _ := os.ReadFile("/proc/net/unix") // without it, nobody can be found
	sources := slices.DeleteFunc(findServers(string(sockets)), func(s *source) bool { return !wanted(s.pid) })
	askEach(sources, askName, Timeout)
	for _, s := range sources {
		// The queue of a process that has long been stopped is full.
		if silent := errors.Is(s.err, os.ErrDeadlineExceeded) || errors.Is(s.err, syscall.EAGAIN); silent || s.err == nil {
			answers = append(answers, Answer{s.pid, silent, s.job})
		}
	}
	return answers
}
