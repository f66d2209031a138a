package agent

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/machine"
)

// portsCanBeHeld says that a bound socket does not keep another from listening on its port.
const portsCanBeHeld = true

// killLimit ends the wait for a process that cannot die, such as one stuck in a driver.
const killLimit = 20 * time.Second

// DieWithParent returns the attributes of a process that is killed when the thread that started it ends.
func DieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

// adoptOrphans makes this process the parent of every descendant that loses its own.
// Under a name of its own it survives "killall -9 tutti", and cleans up after that.
func adoptOrphans(name string) error {
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0)
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("cannot become a subreaper: %w", err)
	}
	return nil
}

// killDescendants kills children until there are none: each generation is adopted as the one above it dies.
// Somebody else must be reaping them.
func killDescendants() {
	for deadline := time.Now().Add(killLimit); hasChild() && time.Now().Before(deadline); {
		for _, p := range processes() {
			if p.parent == os.Getpid() {
				_ = unix.Kill(p.pid, unix.SIGKILL)
			}
		}
		time.Sleep(time.Millisecond)
	}
}

func hasChild() bool {
	return unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != unix.ECHILD
}

// processes returns the table of processes, or nil if /proc is missing or belongs to another process namespace.
func processes() (table []process) {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if p := describeProcess(entry.Name()); p.pid != 0 {
			table = append(table, p)
		}
	}
	return table
}

// describeProcess returns the row for a name in /proc, which is zero if that is no process.
func describeProcess(name string) (p process) {
	pid, err := strconv.Atoi(name)
	if err != nil {
		return p
	}
	// The line reads "PID (NAME) STATE PARENT GROUP ...", and NAME may hold anything.
	stat, _ := os.ReadFile("/proc/" + name + "/stat")
	open, shut := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	if fields := strings.Fields(string(stat[shut+1:])); len(fields) > 31 {
		p = process{pid: pid, name: string(stat[open+1 : shut])}
		p.parent, _ = strconv.Atoi(fields[1])
		p.group, _ = strconv.Atoi(fields[2])
		p.ignored, _ = strconv.ParseUint(fields[30], 10, 64)
		p.caught, _ = strconv.ParseUint(fields[31], 10, 64)
	}
	return p
}

// Watchdog runs the agent as its child, with the given arguments, and kills whatever that leaves behind. Either of the
// two cleans up if the other is killed.
func Watchdog(args ...string) error {
	runtime.LockOSThread() // for the death signal
	signal.Notify(make(chan os.Signal, 1), endings...)
	self, err := Self()
	if err = errors.Join(err, adoptOrphans("rank-watchdog")); err != nil {
		return err
	}
	// Descriptors that are not listed, such as inheritedInput, stay as they are.
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Pdeathsig: watchdogGone}}
	agent, err := syscall.ForkExec(self, append([]string{self}, args...), attr)
	if err != nil {
		return fmt.Errorf("cannot start an agent: %w", err)
	}
	ended := make(chan syscall.WaitStatus, 1)
	go func() {
		for {
			var status syscall.WaitStatus
			if pid, err := syscall.Wait4(-1, &status, 0, nil); pid == agent {
				ended <- status
			} else if err != nil && err != syscall.EINTR {
				return
			}
		}
	}()
	exit := exitOf(0, agent, <-ended)
	if killDescendants(); exit.Signal != "" {
		return fmt.Errorf("its agent was killed by %s", exit.Signal)
	}
	return nil
}

// shareCores divides this thread's processors among n ranks. bind confines the thread, and so the process that it
// starts next, to one share. Where the system refuses that, ranks run unbound.
func shareCores(n int) (bind func(rank int), restore func()) {
	var all unix.CPUSet
	if unix.SchedGetaffinity(0, &all) != nil {
		return func(int) {}, func() {}
	}
	shares := divide(readTopology(os.DirFS("/sys/devices/system/cpu"), machine.Describe().CPUs), n)
	bind = func(rank int) {
		var set unix.CPUSet
		for _, id := range shares[rank] {
			set.Set(id)
		}
		_ = unix.SchedSetaffinity(0, &set)
	}
	return bind, func() { _ = unix.SchedSetaffinity(0, &all) }
}
