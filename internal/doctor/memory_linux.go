package doctor

import (
	"os"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
)

// trySharing makes shared memory as Alloc does, and returns the process's memory statistics while it is mapped.
func trySharing() (statistics []byte, err error) {
	file, err := shared.Create(4<<20, true)
	if err != nil {
		return nil, err
	}
	defer unix.Close(file.FD)
	file.Mem[0] = 1
	statistics, _ = os.ReadFile("/proc/self/smaps_rollup")
	return statistics, shared.Unmap(file.Mem)
}

func sharedMemory() finding {
	if _, err := trySharing(); err != nil {
		return finding{"none: " + err.Error(), "allow memfd_create in the seccomp profile, or set TUTTI_TRANSPORT=tcp"}
	}
	return finding{value: "memfd, which the size of /dev/shm does not limit"}
}

var hugeMapping = regexp.MustCompile(`(?m)^(ShmemPmdMapped|Shared_Hugetlb|Private_Hugetlb): +[1-9]`)

func hugePages() finding {
	if statistics, _ := trySharing(); hugeMapping.Match(statistics) {
		return finding{value: "Alloc gets them"}
	}
	return finding{"Alloc gets none", "write advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled, or set some aside in vm.nr_hugepages"}
}

// singleCopy tells whether one rank may read another's ordinary memory.
func singleCopy() finding {
	const otherwise = "; without it, ordinary memory is copied twice, and Alloc's memory once"
	if err := readOwnMemory(); err != nil {
		return finding{"Alloc only: process_vm_readv: " + err.Error(), "allow it in the seccomp profile, or add CAP_SYS_PTRACE" + otherwise}
	}
	text, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	if scope := strings.TrimSpace(string(text)); scope == "3" || (scope == "1" || scope == "2") && !mayTrace() {
		return finding{"Alloc only: Yama's ptrace_scope is " + scope, "set the sysctl kernel.yama.ptrace_scope to 0" + otherwise}
	}
	return finding{value: "Alloc, and ordinary memory through process_vm_readv"}
}

// sample lies outside any stack, so its address holds still.
var sample = []byte{1}

func readOwnMemory() error {
	into := make([]byte, len(sample))
	_, err := unix.ProcessVMReadv(os.Getpid(), []unix.Iovec{{Base: &into[0], Len: 1}},
		[]unix.RemoteIovec{{Base: uintptr(buffer.Address(sample)), Len: 1}}, 0)
	return err
}

func mayTrace() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_PTRACE) != 0
}
