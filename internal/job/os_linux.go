package job

import (
	"time"

	"golang.org/x/sys/unix"
)

// abstractSockets says whether Unix sockets can have names that are not files.
const abstractSockets = true

// retransmitting reports whether a TCP socket is sending data again, and has had no answer for that long.
func retransmitting(fd int, quiet time.Duration) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.Retransmits > 0 && time.Duration(info.Last_ack_recv)*time.Millisecond >= quiet
}
