package wire

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// forkMark is the number by which libtutti's loader.c knows the sockets to close.
const forkMark = 61

// CloseOnFork marks a socket that the child of a fork must not keep. A data loader's worker would otherwise hold it
// open after its parent's death, and hide that from the peers. Linux has no flag for this. So the mark is the signal
// for asynchronous I/O, which is never turned on, and which stays with the socket through each dup.
func CloseOnFork(socket any) {
	if conn, ok := socket.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETSIG, forkMark) })
		}
	}
}
