// Package launch starts the ranks of a job, on this host or through ssh, and sees them to their end.
//
// The launcher starts no rank itself. Each host has an agent that does, and that reports back over its standard
// output. So this host and a remote one differ only in how their agent is started.
//
// A supervisor follows one attempt at a job. If that is elastic, its replacer decides what is started, killed and ended.
package launch

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/launch/agent"
	"github.com/tutti/tutti/internal/launch/hostfile"
)

// DefaultGrace is how long ranks have to end once they are asked to. It is what torchrun gives.
const DefaultGrace = 30 * time.Second

// Job describes what to run. The running program must be the tutti command, since that is also the agent.
type Job struct {
	Command   []string
	Ranks     int             // with Hosts, 0 fills all slots
	Hosts     []hostfile.Host // empty for this host alone
	Allocated bool            // the hosts are a scheduler's
	Share     *Share          // set if the ranks are only a part of the job
	Env       []string        // NAME=VALUE, or a NAME to carry over

	Python  string // the interpreter that the ranks end up in, if that is known
	Servers int    // parameter servers, to start beside the ranks

	Copy  bool     // ship the program to hosts that lack it
	Files []string // and these files and folders

	Elastic   *Elastic // set if lost ranks are replaced
	KeepGoing bool     // let the others run when a rank fails
	Restarts  int
	Debug     *int          // the rank that gets the terminal
	Grace     time.Duration // 0 is DefaultGrace
	NoBind    bool          // do not give each rank a share of the cores
	Unmarked  bool          // do not mark lines with their rank
}

// Share places a launcher's ranks in a job whose nodes each have a launcher, and equally many ranks.
type Share struct {
	Node, Nodes int
	Addr        string // the rendezvous, on node 0; empty to derive it from the environment
}

// Run runs a job and returns the status to exit with. It reports on standard error what happens to the job; an
// error means that the job was refused before anything started.
func Run(job Job) (status int, err error) {
	l, err := newLauncher(job)
	if err != nil {
		return 0, err
	}
	// ssh is killed when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	l.catchSignals()
	defer signal.Stop(l.signals)

	for restart := 0; ; restart++ {
		result := l.attempt(restart)
		l.awaitNotices(result.hurried)
		if result.status == 0 || !result.restartable || restart == job.Restarts {
			if result.status == 0 && l.console.lostOutput() {
				return 1, nil
			}
			return result.status, nil
		}
		l.console.say("restarting all ranks (%d of %d)", restart+1, job.Restarts)
		l.awaitNotices(false)
	}
}

// awaitNotices waits until what the launcher has said is printed. A reader that has paused does not hold up a user who
// has asked for the end.
func (l *launcher) awaitNotices(hurried bool) {
	var limit <-chan time.Time
	if hurried {
		limit = time.After(killTime)
	}
	for said := l.console.said(); ; {
		select {
		case <-said:
			return
		case <-limit:
			return
		case sig := <-l.signals:
			if agent.Ends(sig) {
				l.signals <- sig // the next attempt must see it too
				return
			}
		}
	}
}

// Become replaces this process with the job's program, in the job's environment. It returns only if it cannot.
func Become(job Job) (status int, err error) {
	env, err := Variables(job.Env)
	if err == nil {
		err = agent.Apply(env)
	}
	if err != nil {
		return 1, err
	}
	path, err := agent.Find(job.Command[0])
	if err == nil {
		err = agent.Explain(path, syscall.Exec(path, job.Command, os.Environ()))
	}
	return statusOf(err), err
}

// statusOf returns the exit status for an error that kept ranks from starting.
func statusOf(err error) int {
	if failure, ok := errors.AsType[agent.Failure](err); ok {
		return failure.Status
	}
	return 1
}

// launcher holds what lasts from one attempt at a job to the next.
type launcher struct {
	Job
	places  []place
	size    int         // of the whole job
	setup   agent.Setup // what all hosts have in common
	sources []string    // where the files of setup.Bundle are read from
	runID   string
	shared  rendezvous // with a Share, or of the job to join
	console *console
	input   *input
	signals chan os.Signal

	// These are those of the current attempt.
	restart int
	token   string // empty to leave it to the ranks
	private error  // why no other launcher can know the token of an elastic job
}

func newLauncher(job Job) (*launcher, error) {
	l := &launcher{Job: job, input: newInput(), runID: newRunID(job)}
	var err error
	if l.places, l.size, err = arrange(job); err != nil {
		return nil, err
	}
	if err := l.check(); err != nil {
		return nil, err
	}
	if l.Grace == 0 {
		l.Grace = DefaultGrace
	}
	l.setup.Program, l.setup.Python = job.Command[0], job.Python
	if l.setup.Dir, err = os.Getwd(); err != nil {
		return nil, fmt.Errorf("cannot tell the current folder: %w", err)
	}
	if l.setup.Env, l.setup.Timeout, err = l.environment(); err != nil {
		return nil, err
	}
	if job.Share != nil {
		if l.shared, err = sharedRendezvous(job.Share.Addr); err != nil {
			return nil, err
		}
	}
	if l.setup.Elastic = job.Elastic != nil; l.joins() {
		if l.shared, err = parseJoin(job.Elastic.Join); err != nil {
			return nil, err
		}
	}
	if job.Copy {
		if l.sources, err = pack(&l.setup, job.Files); err != nil {
			return nil, err
		}
	}
	l.console = newConsole()
	return l, nil
}

func (l *launcher) check() error {
	switch {
	case l.Restarts < 0:
		return fmt.Errorf("--restarts is %d, and cannot be negative", l.Restarts)
	case l.Grace < 0:
		return fmt.Errorf("--grace is %v, and cannot be negative", l.Grace)
	case l.Restarts > 0 && l.Share != nil:
		return errors.New("--restarts cannot restart the ranks of other nodes; have whatever starts the nodes do it")
	case l.Debug != nil && (*l.Debug < 0 || *l.Debug >= l.size):
		return fmt.Errorf("--debug is %d, but the ranks are 0 to %d", *l.Debug, l.size-1)
	}
	return cmp.Or(l.checkElastic(), l.checkServers())
}
