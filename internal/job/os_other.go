//go:build !linux

package job

import (
	"net"
	"time"
)

const abstractSockets = false

// The rest is known only on Linux. Elsewhere the kernel's own limit on retransmissions applies, a link is dialled afresh
// only when it has long been silent, and a starved rank has to say so itself.

func retransmissions(int, time.Duration) int { return 0 }

func backingOff(net.Conn) bool { return false }

func retransmitEachSecond(*net.TCPConn) {}

func peerPid(net.Conn) int { return 0 }

func starving(int, *time.Duration, time.Duration) bool { return false }
