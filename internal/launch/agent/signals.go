package agent

import (
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/launcher"
)

// orphanPoll is how often ranks that are ending are searched for processes whose wrapper has died.
const orphanPoll = 50 * time.Millisecond

// process is a row of the system's table.
type process struct {
	pid, parent, group int
	name               string
	caught, ignored    uint64 // a bit for each signal
}

// handleSignals ends the ranks in good order when the agent itself is asked to end. Slurm and systemd ask every process of a
// job at once, and the ranks must not lose their grace by that.
func (t *processTree) handleSignals(signals <-chan os.Signal, grace time.Duration) {
	t.forward((<-signals).(syscall.Signal))
	time.Sleep(grace)
	t.forward(unix.SIGKILL)
}

// forward passes a signal on. One that a program may handle goes to the ranks alone, since their helpers, such as
// the workers of a data loader, would die of it and take the rank along before it has saved. Ranks are asked to end
// only once, since a second request often means "do not save".
func (t *processTree) forward(sig syscall.Signal) {
	// The launcher suspends itself after it has the ranks stopped.
	t.conn.patient.Store(sig == unix.SIGSTOP)
	switch {
	case sig == unix.SIGKILL:
		t.kill()
	case sig == unix.SIGSTOP || sig == unix.SIGCONT:
		t.signal(sig)
		t.servers.suspend(sig)
	case !Ends(sig):
		t.ask(sig, map[int]bool{})
	case !t.stopping.Swap(true):
		notify(t.changed)
		asked := map[int]bool{}
		t.ask(sig, asked)
		t.servers.suspend(unix.SIGCONT)
		t.signal(unix.SIGCONT)
		go func() {
			for t.signal(0) {
				time.Sleep(orphanPoll)
				t.askOrphans(sig, asked, processes())
			}
		}()
	}
}

func (t *processTree) kill() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for pid, rank := range t.ranks {
		if t.signalGroup(pid, unix.SIGKILL) {
			t.overdue = append(t.overdue, rank)
		}
	}
	t.killed.Store(true)
	notify(t.changed)
}

// ask signals each rank, and notes in asked whom it has signalled. Where processes cannot be listed, the whole
// groups get the signal.
func (t *processTree) ask(sig syscall.Signal, asked map[int]bool) {
	ranks, table := t.groups(), processes()
	if table == nil {
		t.signal(sig)
	}
	for _, p := range table {
		if _, isRank := ranks[p.pid]; isRank && p.parent == os.Getpid() {
			p.ask(sig, asked, table)
		}
	}
}

// askOrphans signals what is left in the groups of ranks that have ended. Such a rank may have been a mere wrapper.
func (t *processTree) askOrphans(sig syscall.Signal, asked map[int]bool, table []process) {
	ranks := t.groups()
	for _, p := range table {
		if _, ofRank := ranks[p.group]; ofRank && p.parent == os.Getpid() && !asked[p.pid] &&
			!slices.ContainsFunc(table, func(leader process) bool { return leader.pid == p.group }) {
			p.ask(sig, asked, table)
		}
	}
}

// ask signals p and, if that passes nothing on, the programs that it runs. Such is a shell, and whatever ignores a key's
// signal while it waits, as time(1) and system(3) do. A shell that does not handle a mere notice would die of it, and
// a tee must live to take the program's last lines.
func (p process) ask(sig syscall.Signal, asked map[int]bool, table []process) {
	program, _ := os.Readlink("/proc/" + strconv.Itoa(p.pid) + "/exe") // its name would be that of a script
	shell := launcher.IsShell(program) || launcher.IsShell(p.name)
	if !asked[p.pid] && p.name != "tee" && (!shell || Ends(sig) || p.caught>>(sig-1)&1 != 0) {
		_ = unix.Kill(p.pid, sig) // it may have just ended
	}
	asked[p.pid] = true
	waits := (sig == unix.SIGINT || sig == unix.SIGQUIT) && p.ignored>>(sig-1)&1 != 0
	for _, child := range table {
		if (shell || waits) && child.parent == p.pid {
			child.ask(sig, asked, table)
		}
	}
}

// signal signals the process groups of all ranks, and reports whether any has a process left.
func (t *processTree) signal(sig syscall.Signal) (alive bool) {
	for pid := range t.groups() {
		alive = t.signalGroup(pid, sig) || alive
	}
	return alive
}

func (t *processTree) signalGroup(id int, sig syscall.Signal) (alive bool) {
	if _, gone := t.gone.Load(id); gone {
		return false
	}
	if unix.Kill(-id, sig) == unix.ESRCH {
		t.gone.Store(id, true)
		return false
	}
	return true
}
