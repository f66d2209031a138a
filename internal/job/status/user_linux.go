package status

import (
	"net"

	"golang.org/x/sys/unix"
)

// userOf returns the user at the other end of a Unix socket, or -1.
func userOf(conn net.Conn) int {
	uid := -1
	if raw, err := conn.(*net.UnixConn).SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) {
			if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				uid = int(credentials.Uid)
			}
		})
	}
	return uid
}
