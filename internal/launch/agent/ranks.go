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

// processTree is the ranks of this host, and all that they start.
//
// Each rank leads a process group. Only the goroutine of run starts ranks, and only reap waits for children. The
// goroutine that takes the launcher's orders never sends, so a launcher that has stopped reading can still have the
// ranks signalled.
type processTree struct {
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
	shutdown  chan Shutdown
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

func newProcessTree(conn *Conn, servers *serverPool) *processTree {
	return &processTree{conn: conn, servers: servers, ranks: map[int]int{}, running: map[int]*child{},
		bind: func(int) {}, unbind: func() {}, unprinted: make(chan struct{}, OutputWindow),
		spawned: make(chan struct{}, 1), changed: make(chan struct{}, 1), shutdown: make(chan Shutdown, 1)}
}

// notify wakes whoever waits on a channel with room for one value.
func notify(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}

// groups returns the ranks by their process groups.
func (t *processTree) groups() map[int]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.ranks)
}

// run starts the ranks, and returns when they and their descendants are gone.
func (t *processTree) run(program string, start Start, signals <-chan os.Signal) error {
	if err := adoptOrphans("rank-agent"); err != nil {
		return err
	}
	t.program, t.args, t.spawns = program, start.Args, make(chan Spawn, len(start.Ranks))
	err := t.startAll(start)
	if err == nil {
		err = t.servers.start(t)
	}
	if err != nil {
		clear(t.running) // their deaths would hide the cause
	}
	go t.reap()
	if err == nil {
		go t.serveOrders()
		go t.handleSignals(signals, start.Grace)
		if t.awaitRanks() {
			t.awaitGroups()
		}
		if len(t.servers.Numbers) > 0 || t.store != 0 {
			if order, _ := await(t.conn, t.shutdown); order.Linger && t.store != 0 {
				t.awaitClients(*start.Store)
			}
		}
	}
	t.over.Store(true)
	t.servers.close()
	t.signal(unix.SIGKILL)
	killDescendants()
	if err != nil {
		return err
	}
	t.drain()
	t.mu.Lock()
	done := Done{Killed: t.overdue}
	t.mu.Unlock()
	t.conn.Send(done)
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
func (t *processTree) awaitRanks() bool {
	for more := t.elastic; ; {
		t.mu.Lock()
		idle := len(t.running) == 0
		t.mu.Unlock()
		if idle && (!more || t.stopping.Load() || t.killed.Load()) {
			return true
		}
		var shutdown chan Shutdown
		if more {
			shutdown = t.shutdown
		}
		select {
		case order := <-t.spawns:
			t.respawn(order)
		case <-shutdown:
			more = false
		case <-t.changed:
		case <-t.conn.ctx.Done():
			return false
		}
	}
}

func (t *processTree) startAll(start Start) error {
	if start.Bind {
		t.bind, t.unbind = shareCores(len(start.Ranks))
	}
	defer t.unbind()
	if _, chosen := os.LookupEnv("OMP_NUM_THREADS"); !chosen && len(start.Ranks) > 1 {
		_ = os.Setenv("OMP_NUM_THREADS", strconv.Itoa(max(1, runtime.GOMAXPROCS(0)/len(start.Ranks))))
	}
	if start.Later {
		return nil
	}
	for i, rank := range start.Ranks {
		t.bind(i)
		if err := t.start(rank); errors.Is(err, syscall.EMFILE) {
			return fmt.Errorf("cannot start rank %d: %w; raise ulimit -n", rank.Rank, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (t *processTree) start(rank Rank) error {
	if err := Apply(rank.Env); err != nil {
		return err
	}
	files, err := t.openFiles(rank)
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
	t.mu.Lock() // so that reap knows a child that ends at once
	defer t.mu.Unlock()
	pid, err := syscall.ForkExec(t.program, t.args, attr)
	if errors.Is(err, syscall.EMFILE) {
		return err // the program is not at fault
	} else if err != nil {
		return Explain(t.program, err)
	}
	t.gone.Delete(pid)
	t.ranks[pid], t.running[pid] = rank.Rank, &child{rank: rank.Rank, restart: rank.Restart}
	notify(t.spawned)
	return nil
}

// reap waits for children, adopted ones too, and reports on the ranks that run. It removes each from those, since
// its id may come again as an orphan's.
func (t *processTree) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED|syscall.WCONTINUED, nil)
		if err == syscall.EINTR {
			continue
		} else if err != nil && t.elastic {
			<-t.spawned
			continue
		} else if err != nil {
			return
		}
		t.servers.reaped(t.conn, pid, status)
		if pid == t.store && (status.Signaled() || status.ExitStatus() > 0) && !t.over.Load() {
			t.conn.Send(StoreExit{exitOf(0, pid, status)})
		}
		t.mu.Lock()
		c := t.running[pid]
		t.mu.Unlock()
		switch {
		case c == nil:
		case status.Exited() || status.Signaled():
			t.ended(c, exitOf(c.rank, pid, status))
		default:
			t.conn.Send(Stopped{Rank: c.rank, Resumed: !status.Stopped()})
		}
	}
}

// ended reports a rank's end. In an elastic job, what is left of a rank that has failed goes first: it may hold the
// sockets whose end the others wait for, or the memory that the next process needs.
func (t *processTree) ended(c *child, exit Exit) {
	t.mu.Lock()
	if t.signalGroup(exit.Pid, 0); t.elastic && exit.Status != 0 && !t.stopping.Load() {
		t.killGroup(exit.Pid, c)
	}
	t.mu.Unlock()
	exit.Restart = c.restart
	t.conn.Send(exit)
	t.mu.Lock()
	if t.running[exit.Pid] == c {
		delete(t.running, exit.Pid)
	}
	t.mu.Unlock()
	notify(t.changed)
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
func (t *processTree) awaitGroups() {
	deadline := time.Now().Add(linger)
	for t.signal(0) && !t.killed.Load() && t.conn.ctx.Err() == nil && (t.stopping.Load() || time.Now().Before(deadline)) {
		time.Sleep(5 * time.Millisecond)
	}
}

// serveOrders carries out the launcher's orders until the connection ends.
func (t *processTree) serveOrders() {
	for {
		message, err := t.conn.Receive()
		if err != nil {
			return
		}
		switch message := message.(type) {
		case Signal:
			t.forward(unix.SignalNum(message.Name))
		case Printed:
			for range min(message.Count, len(t.unprinted)) {
				<-t.unprinted
			}
		case Shutdown:
			t.shutdown <- message
		case Spawn:
			t.spawns <- message
		case Kill:
			t.killRank(message)
		case Poll:
			go t.report()
		case Window:
			t.resize(message)
		case Input:
			go t.feed(message.Data)
		}
	}
}
