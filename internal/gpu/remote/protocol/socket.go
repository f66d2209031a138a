package protocol

import (
	"net"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/machine"
)

// Polling reports whether waits start by polling. Waking a thread takes longer than a small call does on the GPU, but
// with few cores a thread that polls keeps out the one that it waits for.
var Polling = runtime.NumCPU() > 2

// Pause gives way to other goroutines and threads, between two polls.
func Pause() {
	runtime.Gosched()
	machine.Yield()
}

// A Socket is a connection whose Read polls while a frame is expected, and fails after a silence.
type Socket struct {
	net.Conn
	Silence time.Duration // how long Read waits; with zero it leaves the deadline alone

	raw   syscall.RawConn
	start time.Time
	until atomic.Int64 // since start
}

// NewSocket wraps conn.
func NewSocket(conn net.Conn) *Socket {
	s := &Socket{Conn: conn, start: time.Now()}
	if system, ok := conn.(syscall.Conn); ok && Polling {
		s.raw, _ = system.SyscallConn() // without it, Read only sleeps
	}
	return s
}

func (s *Socket) expect(d time.Duration) {
	if until := int64(time.Since(s.start) + d); until > s.until.Load() {
		s.until.Store(until)
	}
}

func (s *Socket) Read(b []byte) (n int, err error) {
	for s.raw != nil && int64(time.Since(s.start)) < s.until.Load() {
		var failure error
		closed := s.raw.Control(func(fd uintptr) { n, failure = unix.Read(int(fd), b) })
		if n > 0 {
			return n, nil
		} else if closed != nil || failure == nil { // Read below says which end
			break
		} else if failure != unix.EAGAIN && failure != unix.EINTR {
			return 0, failure
		}
		Pause()
	}
	if s.Silence > 0 {
		s.SetReadDeadline(time.Now().Add(s.Silence))
	}
	return s.Conn.Read(b)
}
