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
	info.Cache, info.CoreCache = lastCache(root, info.CPUs[0]), coreCache(root, info.CPUs[0])
	info.Mesh = onMesh(root, info.CoreCache)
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
	files, _ := fs.Glob(root, cacheFiles(cpu, "size"))
	largest := 0
	for _, file := range files {
		largest = max(largest, cacheSize(root, file))
	}
	if largest == 0 {
		return defaultCache
	}
	return largest
}

// coreCache returns the size of a processor's second-level cache, or 0.
func coreCache(root fs.FS, cpu int) int {
	levels, _ := fs.Glob(root, cacheFiles(cpu, "level"))
	for _, file := range levels {
		if read(root, file) == "2" {
			return cacheSize(root, path.Join(path.Dir(file), "size"))
		}
	}
	return 0
}

// onMesh recognises Intel's server processors since Skylake, by the larger cache that each core got with the mesh.
func onMesh(root fs.FS, coreCache int) bool {
	file, err := root.Open("proc/cpuinfo")
	if err != nil {
		return false
	}
	defer file.Close()
	first := make([]byte, 512) // the rest is slow to come where there are many processors
	n, _ := file.Read(first)
	return coreCache >= 1<<20 && strings.Contains(strings.ToLower(string(first[:n])), "xeon")
}

func cacheFiles(cpu int, name string) string {
	return "sys/devices/system/cpu/cpu" + strconv.Itoa(cpu) + "/cache/index*/" + name
}

func cacheSize(root fs.FS, file string) int {
	kib, _ := strconv.Atoi(strings.TrimSuffix(read(root, file), "K"))
	return kib << 10
}

// read returns a small file's text, or nothing if it cannot be read.
func read(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return strings.TrimSpace(string(text))
}
