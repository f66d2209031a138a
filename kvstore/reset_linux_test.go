package kvstore_test

import (
	"fmt"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

// resetConnections does to this process's connections to some servers what a firewall may, and returns how many it has hit.
func resetConnections(servers []string) (n int) {
	for fd := range 1024 {
		peer, _ := unix.Getpeername(fd)
		if to, ok := peer.(*unix.SockaddrInet4); ok && slices.Contains(servers, fmt.Sprint("127.0.0.1:", to.Port)) {
			none := unix.RawSockaddr{Family: unix.AF_UNSPEC}
			if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&none)), unsafe.Sizeof(none)); errno == 0 {
				n++
			}
		}
	}
	return n
}

func TestResetConnectionsLoseNoPush(t *testing.T) {
	for name, config := range map[string]kvstore.Config{"sync": {}, "async": {Mode: kvstore.Async}, "replicas": {Replicas: 2}} {
		t.Run(name, func(t *testing.T) {
			config.Optimizer = kvstore.SGD(1)
			j := &job{workers: 2, config: config, servers: kvtest.Start(t, 2)}
			j.run(t, func(w *worker) {
				w.initCounters()
				for step := 1; step <= 3; step++ {
					w.countUp(0.5)
					w.once(func() { w.check(resetConnections(j.servers.Addrs) > 0, "no connection was reset") })
					w.expectStep(step)
					w.barrier()
				}
			})
		})
	}
}
