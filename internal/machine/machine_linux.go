package machine

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

func describe() Info {
	info := describeFrom(os.DirFS("/"), affinity())
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil {
		info.Memory = int(system.Totalram+system.Totalswap) * int(system.Unit)
	}
	return info
}

// describeFrom reads what the files under root tell a process that runs on cpus.
func describeFrom(root fs.FS, cpus []int) Info {
	last := mainCache(root, cpus)
	info := Info{
		Boot: read(root, "proc/sys/kernel/random/boot_id"), CPUs: cpus, quotas: quotas(root),
		Cache: last.bytes, cacheCPUs: last.cpus, CoreCache: coreCache(root, cpus[0]),
	}
	if len(info.quotas) > 0 {
		info.Quota = float64(info.quotas[0].millicores) / 1000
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

// quotas returns the CPU limits of this process's cgroup and those above it, in either version of the
// cgroup tree. The tightest comes first.
func quotas(root fs.FS) (found []quota) {
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || fields[1] != "" && !strings.Contains(","+fields[1]+",", ",cpu,") {
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			dir := path.Join("sys/fs/cgroup", fields[1], group)
			if cores := limit(root, dir); cores > 0 {
				found = append(found, quota{cgroupID(root, dir), uint64(math.Round(cores * 1000))})
			}
			if group == "/" {
				break
			}
		}
	}
	slices.SortStableFunc(found, func(a, b quota) int { return cmp.Compare(a.millicores, b.millicores) })
	return found
}

// cgroupID tells cgroups apart by their folders' inodes. Paths would not do: in a cgroup namespace, each
// container's is "/".
func cgroupID(root fs.FS, dir string) uint64 {
	if info, err := fs.Stat(root, dir); err == nil {
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			return hash(fmt.Sprint(stat.Dev, stat.Ino))
		}
	}
	return hash(dir)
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

// mainCache returns the last-level cache that the most of cpus use.
func mainCache(root fs.FS, cpus []int) cache {
	var main cache
	for most := 0; len(cpus) > most; {
		c := lastCache(root, cpus[0])
		if !c.cpus.has(cpus[0]) {
			return cache{bytes: c.bytes}
		}
		rest := slices.DeleteFunc(slices.Clone(cpus), c.cpus.has)
		if n := len(cpus) - len(rest); n > most {
			main, most = c, n
		}
		cpus = rest
	}
	return main
}

// lastCache returns a processor's largest cache.
func lastCache(root fs.FS, cpu int) cache {
	files, _ := fs.Glob(root, cacheFiles(cpu, "size"))
	var largest cache
	for _, file := range files {
		if size := cacheSize(root, file); size > largest.bytes {
			largest = cache{size, parseCPUList(read(root, path.Join(path.Dir(file), "shared_cpu_list")))}
		}
	}
	largest.bytes = cmp.Or(largest.bytes, defaultCache)
	return largest
}

func (s cpuSet) has(cpu int) bool { return cpu/8 < len(s) && s[cpu/8]&(1<<(cpu%8)) != 0 }

// maxCPUs is the most processors that an affinity mask can name.
const maxCPUs = 1024

// parseCPUList reads a list such as "0-3,8".
func parseCPUList(list string) (set cpuSet) {
	for part := range strings.SplitSeq(list, ",") {
		from, to, _ := strings.Cut(part, "-")
		first, err := strconv.Atoi(from)
		last, _ := strconv.Atoi(cmp.Or(to, from))
		for cpu := first; err == nil && cpu <= min(last, maxCPUs-1); cpu++ {
			set.add(cpu)
		}
	}
	return set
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
