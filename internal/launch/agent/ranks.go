package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// linger is how long the processes that ranks leave behind, such as a tee, get to finish.
const linger = 500 * time.Millisecond

// family is the ranks of this host, and all that they start.
//
// Each rank leads a process group. Only reap waits for children. The goroutine that takes the launcher's orders
// never sends, so a launcher that has stopped reading can still have the ranks signalled.
type family struct {
	conn    *Conn
	servers *serverPool

	// These are set while the ranks start, and constant from then on.
	ranks    map[int]int // by process id
	outputs  []*os.File
	input    *os.File // where Input goes
	terminal bool     // input is a terminal

	relays   sync.WaitGroup
	gone     sync.Map    // process groups that were seen empty: their ids may be somebody else's by now
	stopping atomic.Bool // the ranks were asked to end, so their groups have until the launcher's SIGKILL
	killed   atomic.Bool
}

// runRanks starts the ranks, and returns when they and their descendants are gone.
func runRanks(conn *Conn, program string, start Start, servers *serverPool, signals <-chan os.Signal) error {
	if err := adoptOrphans(); err != nil {
		return err
	}
	f := &family{conn: conn, servers: servers, ranks: map[int]int{}}
	err := f.startAll(program, start)
	if err == nil {
		err = servers.start(f)
	}
	ended, watched := make(chan struct{}), maps.Clone(f.ranks)
	if err != nil {
		watched = nil // their deaths would hide the cause
	}
	go f.reap(watched, ended)
	if err == nil {
		go f.obey()
		go f.heed(signals, start.Grace)
		select {
		case <-ended:
			f.awaitGroups()
			servers.await(conn)
		case <-conn.ctx.Done():
		}
	}
	servers.close()
	f.signal(unix.SIGKILL)
	killDescendants()
	if err != nil {
		return err
	}
	f.drain()
	conn.Send(Done{})
	return nil
}

func (f *family) startAll(program string, start Start) error {
	bind, restore := func(int) {}, func() {}
	if start.Bind {
		bind, restore = shareCores(len(start.Ranks))
	}
	defer restore()
	for i, rank := range start.Ranks {
		bind(i)
		if err := f.start(program, start.Args, rank); errors.Is(err, syscall.EMFILE) {
			return fmt.Errorf("cannot start rank %d: %w; raise ulimit -n", rank.Rank, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (f *family) start(program string, args []string, rank Rank) error {
	if err := Apply(rank.Env); err != nil {
		return err
	}
	files, err := f.openFiles(rank)
	attr := &syscall.ProcAttr{Env: os.Environ(), Sys: DieWithParent()}
	for _, file := range files {
		defer file.Close()
		attr.Files = append(attr.Files, file.Fd())
	}
	if err != nil {
		return err
	}
	if rank.Stdin == Terminal {
		attr.Sys.Setsid, attr.Sys.Setctty = true, true
	} else {
		attr.Sys.Setpgid = true
	}
	pid, err := syscall.ForkExec(program, args, attr)
	if errors.Is(err, syscall.EMFILE) {
		return err // the program is not at fault
	} else if err != nil {
		return Explain(program, err)
	}
	f.ranks[pid] = rank.Rank
	return nil
}

// reap waits for children, adopted ones too, and reports on the ranks that are left. It removes each from there, since
// its id may come again as an orphan's, and closes ended after the last.
func (f *family) reap(left map[int]int, ended chan<- struct{}) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED|syscall.WCONTINUED, nil)
		if err == syscall.EINTR {
			continue
		} else if err != nil {
			return
		}
		f.servers.reaped(f.conn, pid, status)
		rank, ok := left[pid]
		if !ok {
			continue
		}
		if !status.Exited() && !status.Signaled() {
			f.conn.Send(Stopped{Rank: rank, Resumed: !status.Stopped()})
			continue
		}
		f.signalGroup(pid, 0)
		f.conn.Send(exitOf(rank, pid, status))
		if delete(left, pid); len(left) == 0 {
			close(ended)
		}
	}
}

func exitOf(rank, pid int, status syscall.WaitStatus) Exit {
	exit := Exit{Rank: rank, Pid: pid, Status: status.ExitStatus()}
	if status.Signaled() {
		exit.Status, exit.Signal = 128+int(status.Signal()), cmp.Or(unix.SignalName(status.Signal()), fmt.Sprintf("signal %d", status.Signal()))
	}
	return exit
}

// awaitGroups gives the rest of the ranks' process groups time to end. When a rank is a shell script, the real
// program is among them, and may be saving its state.
func (f *family) awaitGroups() {
	deadline := time.Now().Add(linger)
	for f.signal(0) && !f.killed.Load() && f.conn.ctx.Err() == nil && (f.stopping.Load() || time.Now().Before(deadline)) {
		time.Sleep(5 * time.Millisecond)
	}
}

// signal signals the process groups of all ranks, and reports whether any has a process left.
func (f *family) signal(sig syscall.Signal) (alive bool) {
	for pid := range f.ranks {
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

// obey carries out the launcher's orders until the connection ends.
func (f *family) obey() {
	for {
		message, err := f.conn.Receive()
		if err != nil {
			return
		}
		switch message := message.(type) {
		case Signal:
			f.forward(unix.SignalNum(message.Name))
		case Dismiss:
			close(f.servers.dismissed)
		case Window:
			f.resize(message)
		case Input:
			go f.feed(message.Data)
		}
	}
}

// heed ends the ranks in good order when the agent itself is asked to end. Slurm and systemd ask every process of a
// job at once, and the ranks must not lose their grace by that.
func (f *family) heed(signals <-chan os.Signal, grace time.Duration) {
	f.forward((<-signals).(syscall.Signal))
	time.Sleep(grace)
	f.forward(unix.SIGKILL)
}

// forward passes a signal on. Ranks are asked to end only once, since a second request often means "do not save".
func (f *family) forward(sig syscall.Signal) {
	// The launcher suspends itself after it has the ranks stopped.
	f.conn.patient.Store(sig == unix.SIGSTOP)
	ending := Ends(sig)
	if ending && f.stopping.Swap(true) {
		return
	}
	f.signal(sig)
	f.servers.suspend(sig)
	if ending {
		f.servers.suspend(unix.SIGCONT)
		f.signal(unix.SIGCONT)
	} else if sig == unix.SIGKILL {
		f.killed.Store(true)
	}
}
