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

// heed ends the ranks in good order when the agent itself is asked to end. Slurm and systemd ask every process of a
// job at once, and the ranks must not lose their grace by that.
func (f *family) heed(signals <-chan os.Signal, grace time.Duration) {
	f.forward((<-signals).(syscall.Signal))
	time.Sleep(grace)
	f.forward(unix.SIGKILL)
}

// forward passes a signal on. One that a program may handle goes to the ranks alone, since their helpers, such as
// the workers of a data loader, would die of it and take the rank along before it has saved. Ranks are asked to end
// only once, since a second request often means "do not save".
func (f *family) forward(sig syscall.Signal) {
	// The launcher suspends itself after it has the ranks stopped.
	f.conn.patient.Store(sig == unix.SIGSTOP)
	switch {
	case sig == unix.SIGKILL:
		f.kill()
	case sig == unix.SIGSTOP || sig == unix.SIGCONT:
		f.signal(sig)
		f.servers.suspend(sig)
	case !Ends(sig):
		f.ask(sig, map[int]bool{})
	case !f.stopping.Swap(true):
		notify(f.changed)
		asked := map[int]bool{}
		f.ask(sig, asked)
		f.servers.suspend(unix.SIGCONT)
		f.signal(unix.SIGCONT)
		go func() {
			for f.signal(0) {
				time.Sleep(orphanPoll)
				f.askOrphans(sig, asked, processes())
			}
		}()
	}
}

func (f *family) kill() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for pid, rank := range f.ranks {
		if f.signalGroup(pid, unix.SIGKILL) {
			f.overdue = append(f.overdue, rank)
		}
	}
	f.killed.Store(true)
	notify(f.changed)
}

// ask signals each rank, and notes in asked whom it has signalled. Where processes cannot be listed, the whole
// groups get the signal.
func (f *family) ask(sig syscall.Signal, asked map[int]bool) {
	ranks, table := f.groups(), processes()
	if table == nil {
		f.signal(sig)
	}
	for _, p := range table {
		if _, isRank := ranks[p.pid]; isRank && p.parent == os.Getpid() {
			p.ask(sig, asked, table)
		}
	}
}

// askOrphans signals what is left in the groups of ranks that have ended. Such a rank may have been a mere wrapper.
func (f *family) askOrphans(sig syscall.Signal, asked map[int]bool, table []process) {
	ranks := f.groups()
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
func (f *family) signal(sig syscall.Signal) (alive bool) {
	for pid := range f.groups() {
		alive = f.signalGroup(pid, sig) || alive
	}
	return alive
}

func (f *family) signalGroup(id int, sig syscall.Signal) (alive bool) {
	if _, gone := f.gone.Load(id); gone {
		return false
	}
	if unix.Kill(-id, sig) == unix.ESRCH {
		f.gone.Store(id, true)
		return false
	}
	return true
}
