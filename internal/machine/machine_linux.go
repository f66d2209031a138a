package machine

import (
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func describe() Info {
	root := os.DirFS("/")
	info := Info{Boot: read(root, "proc/sys/kernel/random/boot_id"), CPUs: affinity(), Quota: quota(root)}
	info.Cache = lastCache(root, info.CPUs[0])
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil {
		info.Memory = int(system.Totalram+system.Totalswap) * int(system.Unit)
	}
	return info
}

// Yield offers this thread's core to another thread that is waiting for it.
func Yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func affinity() []int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &set) != nil || set.Count() == 0 {
		return allCPUs()
	}
	cpus := make([]int, 0, set.Count())
	for cpu := 0; len(cpus) < cap(cpus); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// quota returns the tightest CPU limit of this process's cgroup and those above it, in either
// version of the cgroup tree.
func quota(root fs.FS) float64 {
	var tightest float64
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || fields[1] != "" && !strings.Contains(","+fields[1]+",", ",cpu,") {
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			if q := limit(root, path.Join("sys/fs/cgroup", fields[1], group)); q > 0 && (tightest == 0 || q < tightest) {
				tightest = q
			}
			if group == "/" {
				break
			}
		}
	}
	return tightest
}

func limit(root fs.FS, dir string) float64 {
	allowed, period, ok := strings.Cut(read(root, dir+"/cpu.max"), " ")
	if !ok {
		allowed, period = read(root, dir+"/cpu.cfs_quota_us"), read(root, dir+"/cpu.cfs_period_us")
	}
	a, _ := strconv.ParseFloat(allowed, 64) // "max", -1 and nothing all mean unlimited
	p, _ := strconv.ParseFloat(period, 64)
	if a <= 0 || p <= 0 {
		return 0
	}
	return a / p
}

func lastCache(root fs.FS, cpu int) int {
	files, _ := fs.Glob(root, "sys/devices/system/cpu/cpu"+strconv.Itoa(cpu)+"/cache/index*/size")
	largest := 0
	for _, file := range files {
		kib, _ := strconv.Atoi(strings.TrimSuffix(read(root, file), "K"))
		largest = max(largest, kib<<10)
	}
	if largest == 0 {
		return defaultCache
	}
	return largest
}

// read returns a small file's text, or nothing if it cannot be read.
func read(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}
