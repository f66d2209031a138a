package protocol

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Socket is a connection whose Read polls while a frame is expected, and fails after a silence.
//
// It blocks in the kernel, apart from Go's own poller. That would wake a thread for every packet, in the way of those
// that are polling for it. It has no deadlines.
type Socket struct {
	net.Conn // closed; for its addresses
	file     *os.File
	raw      syscall.RawConn
	start    time.Time
	until    atomic.Int64 // since start
	silence  time.Duration
	read     atomic.Int64 // bytes
}

// NewSocket takes over conn, which no other process may use any more.
func NewSocket(conn net.Conn) (*Socket, error) {
	defer conn.Close()
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return nil, err
	}
	var own int
	closed := raw.Control(func(fd uintptr) { own, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(closed, err); err != nil {
		return nil, err
	}
	err = unix.SetNonblock(own, false)
	s := &Socket{Conn: conn, file: os.NewFile(uintptr(own), "socket"), start: time.Now()}
	if err == nil {
		s.raw, err = s.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(err, s.file.Close())
	}
	return s, nil
}

// SetSilence says how long each later Read waits; zero is for ever. No Read may be under way.
func (s *Socket) SetSilence(d time.Duration) { s.silence = d }

// LimitWrites makes a write fail once the other end has taken nothing for d; zero is never.
func (s *Socket) LimitWrites(d time.Duration) (err error) {
	limit := unix.NsecToTimeval(int64(d))
	closed := s.raw.Control(func(fd uintptr) { err = unix.SetsockoptTimeval(int(fd), unix.SOL_SOCKET, unix.SO_SNDTIMEO, &limit) })
	return errors.Join(closed, err)
}

func (s *Socket) expect(d time.Duration) {
	if until := int64(time.Since(s.start) + d); until > s.until.Load() {
		s.until.Store(until)
	}
}

func (s *Socket) expected() bool { return int64(time.Since(s.start)) < s.until.Load() }

// Read does not poll for a long payload, which would slow its sender down.
func (s *Socket) Read(b []byte) (n int, err error) {
	closed := s.raw.Control(func(fd uintptr) {
		read := func() bool {
			n, _, err = unix.Recvfrom(int(fd), b, unix.MSG_DONTWAIT)
			return err != unix.EAGAIN && err != unix.EINTR
		}
		done := read()
		if !done && len(b) <= readAhead && s.expected() {
			Poll(time.Hour, func() bool { done = done || read(); return done || !s.expected() })
		}
		for start := time.Now(); !done; {
			const longest = 1000 // milliseconds
			late, nap := s.silence > 0 && time.Since(start) >= s.silence, int64(longest)
			if s.silence > 0 {
				nap = min(max((s.silence-time.Since(start)).Milliseconds()+1, 0), longest)
			}
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(nap)) // read tells what is wrong
			if done = read(); !done && late {
				done, err = true, os.ErrDeadlineExceeded
			}
		}
	})
	if closed != nil {
		return 0, net.ErrClosed
	} else if err == nil && n == 0 && len(b) > 0 {
		err = io.EOF
	}
	s.read.Add(int64(max(n, 0)))
	return max(n, 0), err
}

// arrived returns how many bytes have come, read or not. If so many are unread that the other end may have no room
// for more, it cannot tell.
func (s *Socket) arrived() (bytes int64, known bool) {
	var room [readAhead]byte
	var unread int
	_ = s.raw.Control(func(fd uintptr) { unread, _, _ = unix.Recvfrom(int(fd), room[:], unix.MSG_PEEK|unix.MSG_DONTWAIT) }) // Read tells what is wrong
	return s.read.Load() + int64(max(unread, 0)), unread < len(room)
}

func (s *Socket) Write(b []byte) (int, error) { return len(b), s.writeBoth(b, nil) }

// writeBoth writes a and b, as a rule in one system call.
func (s *Socket) writeBoth(a, b []byte) (err error) {
	closed := s.raw.Control(func(fd uintptr) {
		for len(a)+len(b) > 0 && (err == nil || err == unix.EINTR) {
			var n int
			n, err = unix.SendmsgBuffers(int(fd), [][]byte{a, b}, nil, nil, unix.MSG_NOSIGNAL)
			first := min(max(n, 0), len(a))
			a, b = a[first:], b[max(n, 0)-first:]
		}
	})
	return errors.Join(closed, err)
}

// shutDown ends the reads and writes that are under way. What has arrived can still be read.
func (s *Socket) shutDown() {
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) }) // either end may have closed it
}

// Close does that too.
func (s *Socket) Close() error {
	s.shutDown()
	return s.file.Close()
}
