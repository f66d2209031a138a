package wire

import (
	"cmp"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// Write is conn.Write, but raises no SIGPIPE if the other end has gone. Go would ignore that signal, but a debugger
// stops at it, and a program in C dies of it.
func Write(conn net.Conn, p []byte) (written int, err error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return conn.Write(p)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	var failure error
	err = raw.Write(func(fd uintptr) (done bool) {
		for written < len(p) && failure == nil {
			var n int
			if n, failure = send(fd, p[written:]); n == 0 && failure == nil {
				return false
			}
			written += n
		}
		return true
	})
	return written, cmp.Or(failure, err)
}

// send gives a socket as much as it takes at once.
func send(fd uintptr, p []byte) (int, error) {
	for {
		switch n, err := unix.SendmsgN(int(fd), p, nil, nil, unix.MSG_NOSIGNAL); err {
		case nil:
			return n, nil
		case unix.EAGAIN:
			return 0, nil
		case unix.EINTR:
		default:
			return 0, err
		}
	}
}
