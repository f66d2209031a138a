package shm

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/shared"
)

// A note is what the ends of a link tell each other over their socket. It is small enough for the
// kernel to deliver it whole.
type note struct {
	kind    uint64
	segment uint64
}

const (
	noteWake = iota
	noteMap  // comes with the segment's descriptor
	noteDrop
)

type socket struct {
	fd      int
	control [4]uint64 // room for one descriptor
}

// send reports whether the socket took n.
func (s *socket) send(n note, rights []byte) bool {
	iov := unix.Iovec{Base: (*byte)(unsafe.Pointer(&n)), Len: uint64(unsafe.Sizeof(n))}
	msg := unix.Msghdr{Iov: &iov, Iovlen: 1, Control: unsafe.SliceData(rights), Controllen: uint64(len(rights))}
	_, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	return errno == 0
}

// receive returns the next note and its control message. The error is EAGAIN if there is none.
func (s *socket) receive() (n note, control []byte, errno unix.Errno) {
	iov := unix.Iovec{Base: (*byte)(unsafe.Pointer(&n)), Len: uint64(unsafe.Sizeof(n))}
	msg := unix.Msghdr{Iov: &iov, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&s.control)), Controllen: uint64(unix.CmsgLen(4))}
	got, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if errno == 0 && got != unsafe.Sizeof(n) {
		errno = unix.ECONNRESET
	}
	return n, unsafe.Slice((*byte)(unsafe.Pointer(&s.control)), msg.Controllen), errno
}

// mapRights maps the file that a control message carries, and closes its descriptor.
func mapRights(control []byte) ([]byte, error) {
	var fds []int
	if messages, err := unix.ParseSocketControlMessage(control); err == nil && len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	if len(fds) != 1 {
		return nil, fmt.Errorf("the peer's shared memory did not arrive: %w (see ulimit -n)", unix.EMFILE)
	}
	return shared.Map(fds[0])
}
