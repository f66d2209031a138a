package launch

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/launch/agent"
)

const (
	// repeatTime is how soon a second signal is an echo of the first: timeout(1) signals a process and its group.
	repeatTime = 500 * time.Millisecond
	// killTime is how long hosts have to confirm that their ranks are killed, once the user is waiting.
	killTime = 2 * time.Second
)

func (l *launcher) catchSignals() {
	l.signals = make(chan os.Signal, 16)
	signal.Notify(l.signals, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2,
		syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGWINCH)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(l.signals, syscall.SIGHUP)
	}
	// A write to a closed pipe then fails with an error, and the console deals with it.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
}

// forward acts on a signal to the launcher.
func (s *supervisor) forward(sig syscall.Signal) {
	switch {
	case agent.Ends(sig):
		s.interrupt(sig, sig)
	case sig == syscall.SIGWINCH:
		s.tell(windowSize())
	case sig == syscall.SIGTSTP:
		// The ranks are in no terminal's session, so the kernel would drop SIGTSTP. The order needs a moment to leave.
		s.signal(syscall.SIGSTOP)
		time.Sleep(settleTime)
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	default:
		if s.signal(sig); sig == syscall.SIGCONT && s.elastic != nil {
			s.elastic.resume()
		}
	}
}

// interrupt ends the job for a cause outside it, by sending the ranks sig. Asked twice, it kills them.
func (s *supervisor) interrupt(cause, sig syscall.Signal) {
	if s.interrupted == 0 {
		s.interrupted, s.signalled, s.failedFirst = cause, time.Now(), !s.stopped.IsZero()
	}
	if s.stopped.IsZero() {
		s.failures = nil
		s.stop(sig)
	} else if time.Since(s.signalled) > repeatTime && cause != syscall.SIGPIPE {
		s.impatient = !s.killed || s.impatient
		s.kill()
	}
}

func (s *supervisor) stop(sig syscall.Signal) {
	if s.stopped.IsZero() {
		s.stopped = time.Now()
		s.signal(sig)
		s.after(s.Grace, s.kill)
	}
}

func (s *supervisor) kill() {
	s.killed = true
	for number, r := range s.ranks {
		if !r.ended {
			s.overdue = append(s.overdue, number)
		}
	}
	s.signal(syscall.SIGKILL)
	if s.interrupted != 0 {
		s.after(killTime, func() { s.working = 0 })
	}
}

func (s *supervisor) signal(sig syscall.Signal) { s.tell(agent.Signal{Name: unix.SignalName(sig)}) }

func (s *supervisor) tell(message any) {
	for _, n := range s.nodes {
		n.conn.Send(message)
	}
}
