package machine

import (
	"testing"
	"testing/fstest"
)

func TestFreeMemoryIsTheTightestLimit(t *testing.T) {
	for want, files := range map[int]map[string]string{
		9 << 20: {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"},
		600: {
			"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "5000\n",
			"sys/fs/cgroup/a/memory.max": "1000\n", "sys/fs/cgroup/a/memory.stat": "anon 300\nfile 900\nshmem 100\n",
		},
		700: {
			"proc/self/cgroup":                           "3:cpu:/x\n2:memory:/x\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n", "sys/fs/cgroup/memory/memory.stat": "total_rss 300\n",
		},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemAvailable:  8192 kB\nSwapFree:  1024 kB\n")}}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := freeMemory(root); got != want {
			t.Errorf("with %q, %d bytes are free, want %d", files, got, want)
		}
	}
}
