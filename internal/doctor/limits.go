package doctor

import (
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	// A rank holds a few descriptors for each peer that it talks to, and one for each Alloc.
	enoughFiles = 4096
	// RDMA pins every buffer that it sends from.
	enoughLocked = 1 << 30
)

func openFiles() finding {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return finding{value: err.Error()}
	}
	found := finding{value: fmt.Sprint(limit.Cur)} // Go has raised it to the hard limit
	if limit.Cur < enoughFiles {
		found.remedy = "a job of hundreds of ranks needs more; raise ulimit -Hn (nofile in limits.conf, LimitNOFILE in systemd)"
	}
	return found
}

func lockedMemory() finding {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return finding{value: err.Error()}
	}
	if limit.Cur >= 1<<62 {
		return finding{value: "unlimited"}
	}
	found := finding{value: fmt.Sprintf("%d KiB", limit.Cur>>10)}
	if limit.Cur < enoughLocked {
		found.remedy = "only RDMA needs more; set ulimit -l unlimited (memlock in limits.conf, LimitMEMLOCK in systemd)"
	}
	return found
}
