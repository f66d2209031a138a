package server

import (
	"encoding/json"
	"errors"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A worker reads its orders from its standard input. On the socket controlFD it is sent clients, as one byte and a
// descriptor each, and writes reports. cacheFD is the file of the moduleCache.
const (
	controlFD    = 3
	cacheFD      = 4
	reportPeriod = 250 * time.Millisecond
	// frozenAfter is how long a worker may send no report. Its clients may have no timeout, and it would keep its place.
	frozenAfter = 10 * time.Minute
)

type orders struct {
	Secret []byte
	TLS    bool
	Quota  int

	Libraries []string
}

type report struct {
	Usage
	Left int // clients that have come and gone
}

// A process is a job's worker, as the server sees it. The server's lock guards the fields that change.
type process struct {
	secret  string
	command *exec.Cmd
	control *net.UnixConn
	about   Job
	started time.Time

	admitted int
	report   report
}

// start starts a job's worker. It needs the lock.
func (s *Server) start(hello *protocol.Hello) (*process, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	control, err := unixConn(ours)
	if err != nil {
		return nil, err
	}
	text, _ := json.Marshal(orders{protocol.WorkerSecret(s.key, hello.Job), s.config.TLS, s.config.Quota, s.config.Libraries})
	command := exec.Command(s.config.Worker[0], s.config.Worker[1:]...)
	command.Stdin, command.Stderr, command.ExtraFiles = strings.NewReader(string(text)), os.Stderr, []*os.File{theirs, s.modules}
	command.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_GPU") })
	if err := command.Start(); err != nil {
		return nil, errors.Join(err, control.Close())
	}
	s.count++
	p := &process{secret: string(hello.Job), command: command, control: control, started: time.Now()}
	p.about = Job{Number: s.count, Pid: command.Process.Pid, Program: hello.Program}
	s.jobs[p.secret] = p
	s.config.Log.Info("a job has begun", "job", s.count, "program", hello.Program, "host", hello.Host, "worker", p.about.Pid)
	s.running.Go(func() { s.follow(p) })
	return p, nil
}

func socketPair() (a, b *os.File, err error) {
	syscall.ForkLock.RLock() // not all systems can make them close on exec at once
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, err
	}
	unix.CloseOnExec(fds[0])
	unix.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), "control"), os.NewFile(uintptr(fds[1]), "control"), nil
}

// unixConn takes over file.
func unixConn(file *os.File) (*net.UnixConn, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if control, ok := conn.(*net.UnixConn); ok || err != nil {
		return control, err
	}
	return nil, errors.Join(errors.New("it is not a Unix socket"), conn.Close())
}

// follow reads a worker's reports until it is gone.
func (s *Server) follow(p *process) {
	for reports := json.NewDecoder(p.control); ; {
		var r report
		p.control.SetReadDeadline(time.Now().Add(frozenAfter))
		if reports.Decode(&r) != nil {
			break
		}
		s.mu.Lock()
		p.report = r
		s.endIfEmpty(p)
		s.mu.Unlock()
	}
	s.mu.Lock()
	crashed := s.jobs[p.secret] == p
	s.end(p)
	s.mu.Unlock()
	if err := p.command.Wait(); crashed {
		s.config.Log.Warn("a job's worker has died", "job", p.about.Number, "how", err)
	} else {
		s.config.Log.Info("a job has ended", "job", p.about.Number)
	}
	p.control.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ending, p)
}

func (p *process) handOver(socket net.Conn) error {
	raw, err := socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { _, _, err = p.control.WriteMsgUnix([]byte{0}, unix.UnixRights(int(fd)), nil) })
	return errors.Join(closed, err)
}

// nextClient is the worker's side of handOver. It returns nil for a client that was lost on the way.
func nextClient(control *net.UnixConn) (net.Conn, error) {
	rights := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := control.ReadMsgUnix(make([]byte, 1), rights)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(rights[:n])
	if err != nil || len(messages) == 0 { // no descriptor was free
		return nil, nil
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) == 0 {
		return nil, nil
	}
	file := os.NewFile(uintptr(fds[0]), "client")
	defer file.Close()
	conn, _ := net.FileConn(file)
	return conn, nil
}
