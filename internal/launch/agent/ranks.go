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
// Each rank leads a process group. Only the goroutine of run starts ranks, and only reap waits for children. The
// goroutine that takes the launcher's orders never sends, so a launcher that has stopped reading can still have the
// ranks signalled.
type family struct {
	conn    *Conn
	servers *serverPool
	elastic bool

	// These are set while the ranks start, and constant from then on.
	program  string
	args     []string
	bind     func(local int) // gives the next process a rank's cores
	unbind   func()
	store    int      // its process id, if there is one
	input    *os.File // where Input goes
	terminal bool     // input is a terminal

	outputs   sync.Map // the files that relays read
	relays    sync.WaitGroup
	unprinted chan struct{} // holds a value for each Output that the launcher has yet to print
	spawns    chan Spawn
	spawned   chan struct{} // there is a child again
	changed   chan struct{} // a rank has ended, or all were asked to
	dismissed chan Dismiss
	gone      sync.Map    // process groups that were seen empty: their ids may be somebody else's by now
	stopping  atomic.Bool // the ranks were asked to end, so their groups have until the launcher's SIGKILL
	killed    atomic.Bool
	over      atomic.Bool // whatever dies from now on was killed by the agent

	mu      sync.Mutex
	ranks   map[int]int    // by process group
	running map[int]*child // by process id, until the launcher is told of its end
	overdue []int          // ranks whose groups were still there at SIGKILL
}

// child is a process that was started for a rank.
type child struct {
	rank, restart int
	joiner        *os.Process // the descendant that has called Join, if one is known
}

func newFamily(conn *Conn, servers *serverPool) *family {
	return &family{conn: conn, servers: servers, ranks: map[int]int{}, running: map[int]*child{},
		bind: func(int) {}, unbind: func() {}, unprinted: make(chan struct{}, OutputWindow),
		spawned: make(chan struct{}, 1), changed: make(chan struct{}, 1), dismissed: make(chan Dismiss, 1)}
}

// notify wakes whoever waits on a channel with room for one value.
func notify(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}

// groups returns the ranks by their process groups.
func (f *family) groups() map[int]int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.ranks)
}

// run starts the ranks, and returns when they and their descendants are gone.
func (f *family) run(program string, start Start, signals <-chan os.Signal) error {
	if err := adoptOrphans("rank-agent"); err != nil {
		return err
	}
	f.program, f.args, f.spawns = program, start.Args, make(chan Spawn, len(start.Ranks))
	err := f.startAll(start)
	if err == nil {
		err = f.servers.start(f)
	}
	if err != nil {
		clear(f.running) // their deaths would hide the cause
	}
	go f.reap()
	if err == nil {
		go f.obey()
		go f.heed(signals, start.Grace)
		if f.awaitRanks() {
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

// awaitRanks starts the ranks that it is told to, until all have ended and no more can come. It reports whether the
// connection has lasted that long.
func (f *family) awaitRanks() bool {
	for more := f.elastic; ; {
		f.mu.Lock()
		idle := len(f.running) == 0
		f.mu.Unlock()
		if idle && (!more || f.stopping.Load() || f.killed.Load()) {
			return true
		}
		var dismissed chan Dismiss
		if more {
			dismissed = f.dismissed
		}
		select {
		case order := <-f.spawns:
			f.respawn(order)
		case <-dismissed:
			more = false
		case <-f.changed:
		case <-f.conn.ctx.Done():
			return false
		}
	}
}

func (f *family) startAll(start Start) error {
	if start.Bind {
		f.bind, f.unbind = shareCores(len(start.Ranks))
	}
	defer f.unbind()
	if _, chosen := os.LookupEnv("OMP_NUM_THREADS"); !chosen && len(start.Ranks) > 1 {
		_ = os.Setenv("OMP_NUM_THREADS", strconv.Itoa(max(1, runtime.GOMAXPROCS(0)/len(start.Ranks))))
	}
	if start.Later {
		return nil
	}
	for i, rank := range start.Ranks {
		f.bind(i)
		if err := f.start(rank); errors.Is(err, syscall.EMFILE) {
			return fmt.Errorf("cannot start rank %d: %w; raise ulimit -n", rank.Rank, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (f *family) start(rank Rank) error {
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
	f.mu.Lock() // so that reap knows a child that ends at once
	defer f.mu.Unlock()
	pid, err := syscall.ForkExec(f.program, f.args, attr)
	if errors.Is(err, syscall.EMFILE) {
		return err // the program is not at fault
	} else if err != nil {
		return Explain(f.program, err)
	}
	f.gone.Delete(pid)
	f.ranks[pid], f.running[pid] = rank.Rank, &child{rank: rank.Rank, restart: rank.Restart}
	notify(f.spawned)
	return nil
}

// reap waits for children, adopted ones too, and reports on the ranks that run. It removes each from those, since
// its id may come again as an orphan's.
func (f *family) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED|syscall.WCONTINUED, nil)
		if err == syscall.EINTR {
			continue
		} else if err != nil && f.elastic {
			<-f.spawned
			continue
		} else if err != nil {
			return
		}
		f.servers.reaped(f.conn, pid, status)
		if pid == f.store && (status.Signaled() || status.ExitStatus() > 0) && !f.over.Load() {
			f.conn.Send(StoreExit{exitOf(0, pid, status)})
		}
		f.mu.Lock()
		c := f.running[pid]
		f.mu.Unlock()
		switch {
		case c == nil:
		case status.Exited() || status.Signaled():
			f.ended(c, exitOf(c.rank, pid, status))
		default:
			f.conn.Send(Stopped{Rank: c.rank, Resumed: !status.Stopped()})
		}
	}
}

// ended reports a rank's end. In an elastic job, what is left of a rank that has failed goes first: it may hold the
// sockets whose end the others wait for, or the memory that the next process needs.
func (f *family) ended(c *child, exit Exit) {
	f.mu.Lock()
	if f.signalGroup(exit.Pid, 0); f.elastic && exit.Status != 0 && !f.stopping.Load() {
		f.killGroup(exit.Pid, c)
	}
	f.mu.Unlock()
	exit.Restart = c.restart
	f.conn.Send(exit)
	f.mu.Lock()
	if f.running[exit.Pid] == c {
		delete(f.running, exit.Pid)
	}
	f.mu.Unlock()
	notify(f.changed)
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
		case Spawn:
			f.spawns <- message
		case Kill:
			f.killRank(message)
		case Poll:
			go f.report()
		case Window:
			f.resize(message)
		case Input:
			go f.feed(message.Data)
		}
	}
}
