package machine

import (
	"fmt"
	"io/fs"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"testing/fstest"
)

const mib = 1 << 20

// server returns the files of a machine with a last-level cache of 32 MiB for each list of processors.
func server(boot string, caches ...string) fstest.MapFS {
	files := []string{"proc/sys/kernel/random/boot_id", boot}
	for _, list := range caches {
		for cpu := range parseCPUList(list).all() {
			dir := fmt.Sprintf("sys/devices/system/cpu/cpu%d/cache/", cpu)
			files = append(files, dir+"index2/size", "1024K", dir+"index2/shared_cpu_list", fmt.Sprint(cpu),
				dir+"index3/size", "32768K", dir+"index3/shared_cpu_list", list)
		}
	}
	return tree(files...)
}

// limited gives a cgroup of root a quota, and its folder an inode.
func limited(root fstest.MapFS, dir string, inode uint64, cores float64) fstest.MapFS {
	root[dir] = &fstest.MapFile{Mode: fs.ModeDir, Sys: &syscall.Stat_t{Dev: 29, Ino: inode}}
	root[dir+"/cpu.max"] = &fstest.MapFile{Data: fmt.Appendf(nil, "%.0f 100000\n", cores*100000)}
	return root
}

// pod is a machine of 16 processors as a container sees it, whose cgroup namespace hides its place in the tree.
func pod(inode uint64, cores float64) fstest.MapFS {
	root := server("a", "0-15")
	root["proc/self/cgroup"] = &fstest.MapFile{Data: []byte("0::/\n")}
	return limited(root, "sys/fs/cgroup", inode, cores)
}

// task is in a cgroup of 2 cores of its own, under one of 3 cores for all tasks.
func task(number uint64) fstest.MapFS {
	root := server("a", "0-15")
	root["proc/self/cgroup"] = &fstest.MapFile{Data: fmt.Appendf(nil, "0::/job/%d\n", number)}
	return limited(limited(root, "sys/fs/cgroup/job", 100, 3), fmt.Sprint("sys/fs/cgroup/job/", number), number, 2)
}

// on returns the profiles of ranks with these affinity masks, as their peers get them.
func on(root fs.FS, masks ...string) (profiles []Profile) {
	for _, mask := range masks {
		profiles = append(profiles, DecodeProfile(describeFrom(root, slices.Collect(parseCPUList(mask).all())).profile().Encode()))
	}
	return profiles
}

func TestOversubscription(t *testing.T) {
	const all = "0-15"
	a, b := server("a", all), server("b", all)
	for name, test := range map[string]struct {
		profiles []Profile
		want     string // for each rank: oversubscribed, throttled too, or neither
	}{
		"a core each":             {on(a, "0", "1", "2"), "---"},
		"one core":                {on(a, "0", "0"), "oo"},
		"unpinned":                {on(a, "0-1", "0-1"), "--"},
		"one too many":            {on(a, "0-1", "0-1", "0-1"), "ooo"},
		"one set is overfull":     {on(a, "0-1", "8-15", "0-1", "0-1"), "o-oo"},
		"ranks can move aside":    {on(a, "0-2", "0-1", "0"), "---"},
		"one can keep out of it":  {on(a, all, "0", "0"), "-oo"},
		"on another host":         {slices.Concat(on(a, "0"), on(b, "0", "0")), "-oo"},
		"one pod":                 {on(pod(1, 1.5), all, all), "tt"},
		"pods with a core each":   {slices.Concat(on(pod(1, 1), all), on(pod(2, 1), all), on(pod(3, 1), all)), "---"},
		"one pod is too small":    {slices.Concat(on(pod(1, 2), all, all), on(pod(2, 1), all, all)), "--tt"},
		"tasks within the job's":  {slices.Concat(on(task(1), all, all), on(task(2), all)), "---"},
		"tasks over the job's":    {slices.Concat(on(task(1), all, all), on(task(2), all, all)), "tttt"},
		"a task over its own one": {on(task(1), all, all, all), "ttt"},
	} {
		for rank, want := range test.want {
			anywhere := slices.ContainsFunc([]byte(test.want), func(c byte) bool { return c != '-' })
			if l := LoadOf(test.profiles, rank); l.Oversubscribed != (want != '-') || l.Throttled != (want == 't') || l.AnyOversubscribed != anywhere {
				t.Errorf("%s: rank %d has %+v, want %q", name, rank, l, want)
			}
		}
	}
}

func TestCacheShare(t *testing.T) {
	sockets, chiplets := server("a", "0-3,8-11", "4-7,12-15"), server("a", "0-2", "3-5", "6-8")
	for name, test := range map[string]struct {
		profiles []Profile
		want     []int // MiB
	}{
		"a socket each":         {on(sockets, "0-3,8-11", "4-7,12-15"), []int{32, 32}},
		"uneven on sockets":     {on(sockets, "0", "9", "4"), []int{16, 16, 32}},
		"unpinned on sockets":   {on(sockets, "0-15", "0-15", "0-15", "0-15"), []int{16, 16, 16, 16}},
		"mostly on another":     {on(sockets, "0", "1", "3-7"), []int{10, 10, 32}},
		"chiplets to spare":     {on(chiplets, "0-8", "0-8"), []int{32, 32}},
		"two to a chiplet":      {on(chiplets, slices.Repeat([]string{"0-8"}, 6)...), []int{16, 16, 16, 16, 16, 16}},
		"pods share a cache":    {slices.Concat(on(pod(1, 1), "0"), on(pod(2, 1), "1")), []int{16, 16}},
		"hosts do not":          {slices.Concat(on(sockets, "0"), on(server("b", "0-3"), "0")), []int{32, 32}},
		"the system won't tell": {on(tree(), "0", "1"), []int{16, 16}},
	} {
		for rank, want := range test.want {
			if got := LoadOf(test.profiles, rank).CacheShare / mib; got != want {
				t.Errorf("%s: rank %d has %d MiB, want %d", name, rank, got, want)
			}
		}
	}
}

func TestRanksUnderOneKernel(t *testing.T) {
	profiles := slices.Concat(on(pod(1, 1), "0"), on(server("b", "0"), "0"), on(pod(2, 1), "1"))
	if got := LoadOf(profiles, 2).Ranks; got != 2 || !profiles[0].SameKernel(profiles[2]) || profiles[0].SameKernel(profiles[1]) {
		t.Errorf("found %d ranks under one kernel in %+v", got, profiles)
	}
}

func FuzzProfile(f *testing.F) {
	whole := on(task(1), "0-15")[0].Encode()
	for n := range whole {
		f.Add(whole[:n+1])
	}
	f.Add(OwnProfile().Encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		p := DecodeProfile(b)
		if again := DecodeProfile(p.Encode()); !reflect.DeepEqual(again, p) {
			t.Errorf("%+v came back as %+v", p, again)
		}
		LoadOf([]Profile{p, OwnProfile(), p}, 0)
	})
}
