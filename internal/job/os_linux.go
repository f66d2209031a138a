package job

import (
	"time"

	"golang.org/x/sys/unix"
)

// abstractSockets says whether Unix sockets can have names that are not files.
const abstractSockets = true

// unacknowledged returns how long a TCP socket has been sending the same data again with no answer.
func unacknowledged(fd int) time.Duration {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.Retransmits == 0 {
		return 0
	}
	// The last acknowledgement may be old because the socket was idle. The pause between attempts has
	// doubled each time, so it is about as long as all of them have taken.
	return min(time.Duration(info.Last_ack_recv)*time.Millisecond, time.Duration(info.Rto)*time.Microsecond)
}
