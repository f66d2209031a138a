package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"strconv"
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
	store    int         // its process id, if there is one
	outputs  []*os.File
	input    *os.File // where Input goes
	terminal bool     // input is a terminal

	relays    sync.WaitGroup
	unprinted chan struct{} // holds a value for each Output that the launcher has yet to print
	dismissed chan Dismiss
	gone      sync.Map    // process groups that were seen empty: their ids may be somebody else's by now
	stopping  atomic.Bool // the ranks were asked to end, so their groups have until the launcher's SIGKILL
	killed    atomic.Bool
	over      atomic.Bool // whatever dies from now on was killed by the agent

	mu      sync.Mutex
	overdue []int // ranks whose groups were still there at SIGKILL
}

func newFamily(conn *Conn, servers *serverPool) *family {
	return &family{conn: conn, servers: servers, ranks: map[int]int{},
		unprinted: make(chan struct{}, OutputWindow), dismissed: make(chan Dismiss, 1)}
}

// run starts the ranks, and returns when they and their descendants are gone.
func (f *family) run(program string, start Start, signals <-chan os.Signal) error {
	if err := adoptOrphans("rank-agent"); err != nil {
		return err
	}
	err := f.startAll(program, start)
	if err == nil {
		err = f.servers.start(f)
	}
	ended, watched := make(chan struct{}), maps.Clone(f.ranks)
	if err != nil {
		watched = nil // their deaths would hide the cause
	}
	go f.reap(watched, ended)
	if err == nil {
		go f.obey()
		go f.heed(signals, start.Grace)
		if _, ok := await(f.conn, ended); ok {
			f.awaitGroups()
		}
		if len(f.servers.Numbers) > 0 || f.store != 0 {
			if dismiss, _ := await(f.conn, f.dismissed); dismiss.Linger && f.store != 0 {
				f.awaitClients(*start.Store)
			}
		}
	}
	f.over.Store(true)
	f.servers.close()
	f.signal(unix.SIGKILL)
	killDescendants()
	if err != nil {
		return err
	}
	f.drain()
	f.mu.Lock()
	done := Done{Killed: f.overdue}
	f.mu.Unlock()
	f.conn.Send(done)
	return nil
}

// await returns an event, if that comes before the end of the connection.
func await[T any](conn *Conn, events <-chan T) (event T, ok bool) {
	select {
	case event = <-events:
		return event, true
	case <-conn.ctx.Done():
		return event, false
	}
}

func (f *family) startAll(program string, start Start) error {
	bind, restore := func(int) {}, func() {}
	if start.Bind {
		bind, restore = shareCores(len(start.Ranks))
	}
	defer restore()
	if _, chosen := os.LookupEnv("OMP_NUM_THREADS"); !chosen && len(start.Ranks) > 1 {
		_ = os.Setenv("OMP_NUM_THREADS", strconv.Itoa(max(1, runtime.GOMAXPROCS(0)/len(start.Ranks))))
	}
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
		if pid == f.store && (status.Signaled() || status.ExitStatus() > 0) && !f.over.Load() {
			f.conn.Send(StoreExit{exitOf(0, pid, status)})
		}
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
		case Printed:
			for range min(message.Count, len(f.unprinted)) {
				<-f.unprinted
			}
		case Dismiss:
			f.dismissed <- message
		case Window:
			f.resize(message)
		case Input:
			go f.feed(message.Data)
		}
	}
}
