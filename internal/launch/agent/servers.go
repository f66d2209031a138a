package agent

import (
	"cmp"
	"encoding/gob"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/address"
)

// The messages about parameter servers. Their Output has the Rank that ServerRank gives.
type (
	// Servers says which of them a host is to run.
	Servers struct {
		Numbers  []int
		Restarts int // of each
	}

	// ServerExit says that one has ended before the job.
	ServerExit struct {
		Exit
		Restart int // the number of the restart that follows; 0 if none does
	}

	// Shutdown says that all of the launcher's ranks have ended, and need the servers and the store no more.
	Shutdown struct {
		Linger bool // those of other launchers may still use the store
	}
)

func init() {
	gob.Register(ServerExit{})
	gob.Register(Shutdown{})
}

// ServerRank turns a server's number into what stands for it in Output and Exit, and back.
func ServerRank(number int) int { return -1 - number }

// A serverPool is this host's parameter servers.
//
// It holds their listening sockets and pipes for as long as the job lasts, so a server's address is never
// anybody else's, and workers who come during a restart just wait. Servers get none of the signals that ask
// ranks to end, since those may want a last checkpoint.
type serverPool struct {
	Servers
	sockets []*os.File

	mu      sync.Mutex
	servers map[int]*server // by process id; nil once they are not to be restarted
	pipes   []*os.File
}

type server struct {
	rank     int
	attr     *syscall.ProcAttr
	restarts int
}

// openServerPool listens for the servers, and returns their ports.
func openServerPool(setup Setup) (p *serverPool, ports []int, err error) {
	p = &serverPool{Servers: setup.Servers, servers: map[int]*server{}}
	allowed, err := address.PortsFromEnv()
	if err != nil {
		return nil, nil, err
	}
	ip := address.Loopback()
	if setup.Meeting != OneHost {
		ip = netip.Addr{}
	}
	for range p.Numbers {
		listener, err := allowed.Listen(ip)
		if err != nil {
			return nil, nil, fmt.Errorf("cannot listen for a server: %w", err)
		}
		socket, err := listener.(*net.TCPListener).File()
		if listener.Close(); err != nil {
			return nil, nil, err
		}
		p.sockets, ports = append(p.sockets, socket), append(ports, int(address.Of(listener.Addr()).Port()))
	}
	return p, ports, nil
}

// start starts the servers, in the environment of the last rank.
func (p *serverPool) start(t *processTree) error {
	for i, number := range p.Numbers {
		s := &server{rank: ServerRank(number), attr: &syscall.ProcAttr{Env: os.Environ(), Sys: DieWithParent()}}
		files, err := t.openFiles(Rank{Rank: s.rank})
		if p.pipes = append(p.pipes, files...); err != nil {
			return err
		}
		for _, file := range append(files, p.sockets[i]) {
			s.attr.Files = append(s.attr.Files, file.Fd())
		}
		s.attr.Sys.Setpgid = true
		if err := p.spawn(s); err != nil {
			return fmt.Errorf("cannot start server %d: %w", number, err)
		}
	}
	return nil
}

func (p *serverPool) spawn(s *server) error {
	self, err := Self()
	pid, forking := syscall.ForkExec(self, []string{"tutti", "kv", "serve", "--inherit"}, s.attr)
	if err = cmp.Or(err, forking); err == nil {
		p.servers[pid] = s
	}
	return err
}

// reaped deals with the end of a process, if it is a server's.
func (p *serverPool) reaped(conn *Conn, pid int, status syscall.WaitStatus) {
	p.mu.Lock()
	s := p.servers[pid]
	if s == nil || !status.Exited() && !status.Signaled() {
		p.mu.Unlock()
		return
	}
	delete(p.servers, pid)
	report := ServerExit{Exit: exitOf(s.rank, pid, status)}
	if s.restarts < p.Restarts && p.spawn(s) == nil {
		s.restarts++
		report.Restart = s.restarts
	}
	p.mu.Unlock()
	conn.Send(report)
}

// suspend has the servers stop and go on with the ranks, which they would otherwise take for dead.
func (p *serverPool) suspend(sig syscall.Signal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pid := range p.servers {
		if sig == unix.SIGSTOP || sig == unix.SIGCONT {
			_ = unix.Kill(pid, sig) // it may have just ended
		}
	}
}

// close makes sure that no server is started again, and lets their output end with them.
func (p *serverPool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.servers = nil
	for _, file := range append(p.pipes, p.sockets...) {
		file.Close()
	}
}
