package machine

import (
	"io/fs"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
)

// FreeMemory returns how many more bytes this process could use now, before the system or its cgroup
// would have to kill something.
func FreeMemory() int { return freeMemory(os.DirFS("/")) }

func freeMemory(root fs.FS) int {
	free := math.MaxInt
	if info := read(root, "proc/meminfo"); figure(info, "MemAvailable:") > 0 {
		free = (figure(info, "MemAvailable:") + figure(info, "SwapFree:")) << 10
	}
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(line, ":")
		limitFile, own, shared := "memory.max", "anon", "shmem"
		if controller == "memory" {
			limitFile, own, shared = "memory.limit_in_bytes", "total_rss", "total_shmem"
		} else if controller != "" {
			continue
		}
		for group, last := path.Join("/", group), ""; group != last; group, last = path.Dir(group), group {
			dir := path.Join("sys/fs/cgroup", controller, group)
			if limit, err := strconv.Atoi(read(root, path.Join(dir, limitFile))); err == nil {
				stat := read(root, path.Join(dir, "memory.stat"))
				free = min(free, limit-figure(stat, own)-figure(stat, shared))
			}
		}
	}
	return max(free, 0)
}

// figure returns the number on the line of text that begins with name, or 0.
func figure(text, name string) int {
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == name {
			n, _ := strconv.Atoi(words[1])
			return n
		}
	}
	return 0
}
