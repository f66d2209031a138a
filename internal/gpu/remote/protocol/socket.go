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

// Waking a thread takes longer than a small call does on the GPU, so waits start by polling. But with few cores, a
// thread that polls keeps out the one that it waits for.
var (
	threads = int32(runtime.GOMAXPROCS(0))
	polling = threads > 2
	pollers atomic.Int32
)

// Poll calls done until it is true, for at most limit. The caller then waits in a way that sleeps.
func Poll(limit time.Duration, done func() bool) {
	if !polling || done() {
		return
	}
	pollers.Add(1)
	defer pollers.Add(-1)
	for start := time.Now(); !done() && time.Since(start) < limit; machine.Yield() {
		if pollers.Load() > threads*2/3 { // Gosched wakes idle threads, which made an 8-byte all-reduce 35 µs slower
			runtime.Gosched()
		}
	}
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
	if system, ok := conn.(syscall.Conn); ok && polling {
		s.raw, _ = system.SyscallConn() // without it, Read only sleeps
	}
	return s
}

func (s *Socket) expect(d time.Duration) {
	if until := int64(time.Since(s.start) + d); until > s.until.Load() {
		s.until.Store(until)
	}
}

func (s *Socket) expected() bool { return int64(time.Since(s.start)) < s.until.Load() }

// Read does not poll for a long payload, which would slow its sender down.
func (s *Socket) Read(b []byte) (n int, err error) {
	if s.raw != nil && len(b) <= readAhead && s.expected() {
		read := func(fd uintptr) { n, err = unix.Read(int(fd), b) }
		Poll(time.Hour, func() bool {
			return s.raw.Control(read) != nil || err != unix.EAGAIN && err != unix.EINTR || !s.expected()
		})
		if n > 0 {
			return n, nil
		} else if err != nil && err != unix.EAGAIN && err != unix.EINTR { // a socket tells that only once
			return 0, err
		}
	}
	if s.Silence > 0 {
		s.SetReadDeadline(time.Now().Add(s.Silence))
	}
	return s.Conn.Read(b)
}
