package agent

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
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
func adoptOrphans() error {
	// Under another name the agent survives "killall -9 tutti", and cleans up after it.
	_ = os.WriteFile("/proc/self/comm", []byte("rank-agent"), 0)
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("cannot become a subreaper: %w", err)
	}
	return nil
}

// killDescendants kills children until there are none: each generation is adopted as the one above it dies.
// Somebody else must be reaping them.
func killDescendants() {
	for deadline := time.Now().Add(killLimit); hasChild(unix.P_ALL, 0) && time.Now().Before(deadline); {
		for _, pid := range children() {
			// /proc may belong to another process namespace, so the kernel has the last word.
			if hasChild(unix.P_PID, pid) {
				_ = unix.Kill(pid, unix.SIGKILL)
			}
		}
		time.Sleep(time.Millisecond)
	}
}

func hasChild(kind, id int) bool {
	return unix.Waitid(kind, id, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != unix.ECHILD
}

func children() (pids []int) {
	self := strconv.Itoa(os.Getpid())
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// The line reads "PID (NAME) STATE PARENT ...", and NAME may hold anything.
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 && string(fields[1]) == self {
			pids = append(pids, pid)
		}
	}
	return pids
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
