package job

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// abstractSockets says whether Unix sockets can have names that are not files.
const abstractSockets = true

// retransmissions returns how often a TCP socket has sent the same data again, if it has had no answer for that long.
func retransmissions(fd int, quiet time.Duration) int {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || time.Duration(info.Last_ack_recv)*time.Millisecond < quiet {
		return 0
	}
	return int(info.Retransmits)
}

// backingOff reports whether a TCP socket has timed out twice in a row.
func backingOff(socket net.Conn) (backing bool) {
	if tcp, ok := socket.(*net.TCPConn); ok {
		control(tcp, func(fd int) {
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			backing = err == nil && max(info.Backoff, info.Retransmits) >= 2
		})
	}
	return backing
}

// retransmitEachSecond has a connection go on soon after an outage, from Linux 6.15. The kernel counts its tries, so it
// must also be told not to give up.
func retransmitEachSecond(socket *net.TCPConn) {
	const rtoMax = 44 // TCP_RTO_MAX_MS
	control(socket, func(fd int) {
		if unix.SetsockoptInt(fd, unix.IPPROTO_TCP, rtoMax, 1000) == nil {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, math.MaxInt32)
		}
	})
}

// peerPid returns the process at the other end of a Unix socket, or 0.
func peerPid(socket net.Conn) (pid int) {
	if local, ok := socket.(*net.UnixConn); ok {
		control(local, func(fd int) {
			if credentials, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(credentials.Pid)
			}
		})
	}
	return pid
}

// control calls fn with the descriptor of a socket, unless that is closed.
func control(socket syscall.Conn, fn func(fd int)) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { fn(int(fd)) })
	}
}

// starving reports whether a silent process has a thread that waits for a processor, and has run for less than a quarter
// of the timeout since it was first asked about. since is for this function's use, and is 0 at the first time.
func starving(pid int, since *time.Duration, timeout time.Duration) bool {
	process := readStat(fmt.Sprintf("/proc/%d/stat", pid))
	if len(process) < 13 || pid == os.Getpid() {
		return false
	}
	user, _ := strconv.Atoi(process[11])
	system, _ := strconv.Atoi(process[12])
	ran := time.Duration(user+system)*10*time.Millisecond + 1
	if *since = cmp.Or(*since, ran); ran-*since >= timeout/4 {
		return false
	}
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
	return slices.ContainsFunc(threads, func(thread string) bool {
		fields := readStat(thread + "/stat")
		return len(fields) > 0 && fields[0] == "R"
	})
}

// readStat returns the fields of a stat file from the state on. The name before it may hold anything.
func readStat(path string) []string {
	stat, _ := os.ReadFile(path)
	return strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
}
