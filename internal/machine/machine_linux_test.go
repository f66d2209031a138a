package machine

import (
	"runtime"
	"testing"
	"testing/fstest"
)

func tree(files ...string) fstest.MapFS {
	root := fstest.MapFS{}
	for i := 0; i < len(files); i += 2 {
		root[files[i]] = &fstest.MapFile{Data: []byte(files[i+1] + "\n")}
	}
	return root
}

func TestQuota(t *testing.T) {
	for name, test := range map[string]struct {
		root fstest.MapFS
		want float64
	}{
		"no cgroups": {tree(), 0},
		"unlimited":  {tree("proc/self/cgroup", "0::/", "sys/fs/cgroup/cpu.max", "max 100000"), 0},
		"container":  {tree("proc/self/cgroup", "0::/", "sys/fs/cgroup/cpu.max", "150000 100000"), 1.5},
		"tighter parent": {tree("proc/self/cgroup", "0::/a/b",
			"sys/fs/cgroup/a/b/cpu.max", "400000 100000", "sys/fs/cgroup/a/cpu.max", "200000 100000"), 2},
		"version 1": {tree("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/1",
			"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"), 0.5},
		"version 1, unlimited": {tree("proc/self/cgroup", "4:cpu:/",
			"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"), 0},
	} {
		if got := describeFrom(test.root, []int{0}).Quota; got != test.want {
			t.Errorf("%s: quota is %v, want %v", name, got, test.want)
		}
	}
}

func TestCaches(t *testing.T) {
	const dir = "sys/devices/system/cpu/cpu3/cache/"
	if got := lastCache(tree(dir+"index0/size", "32K", dir+"index3/size", "8192K"), 3).bytes; got != 8<<20 {
		t.Errorf("got %d bytes, want 8 MiB", got)
	}
	if got := coreCache(tree(dir+"index0/size", "32K", dir+"index0/level", "1", dir+"index2/size", "1024K", dir+"index2/level", "2"), 3); got != 1<<20 {
		t.Errorf("got %d bytes for a core, want 1 MiB", got)
	}
}

func TestCores(t *testing.T) {
	if got := len(Describe().CPUs); got != runtime.NumCPU() {
		t.Errorf("found %d processors, and the runtime %d", got, runtime.NumCPU())
	}
	if got := (Info{CPUs: []int{0, 1, 2, 3}, Quota: 1.5}).Cores(); got != 1.5 {
		t.Errorf("four processors with a quota of 1.5 count as %v", got)
	}
}
