package doctor

import (
	"os"
	"regexp"

	"golang.org/x/sys/unix"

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
