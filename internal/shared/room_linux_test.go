package shared

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// limit pretends that the files of all, and nothing else, count against a limit. It returns the number of looks at that.
func limit(t *testing.T, bytes int, all *[][]byte) (looks *int) {
	real, looks := room.free, new(int)
	room.covered, room.free = 0, func() int {
		*looks++
		free := bytes
		for _, mem := range *all {
			var stat unix.Stat_t
			_ = unix.Fstat(Find(mem).File().FD, &stat)
			free -= int(stat.Blocks) * 512
		}
		return free
	}
	t.Cleanup(func() {
		room.covered, room.free = 0, real
		freeShuffled(t, *all)
	})
	return looks
}

func TestAllocHeedsTheLimitOnMemory(t *testing.T) {
	if pool, _ := os.ReadFile("/proc/sys/vm/nr_hugepages"); len(pool) > 0 && string(pool) != "0\n" {
		t.Skip("huge pages that have been set aside do not count against the limit")
	}
	const most = 9 << 20
	for size, want := range map[int]int{most + 1: 0, HugePage + 1: 2, 1 << 20: 9, 64 << 10: 144} {
		t.Run("", func(t *testing.T) {
			var all [][]byte
			limit(t, most, &all)
			mem, err := Alloc(size)
			for ; err == nil; mem, err = Alloc(size) { // none is touched
				if all = append(all, mem); len(all) > want {
					break
				}
			}
			if len(all) != want || !strings.Contains(err.Error(), "cgroup") {
				t.Errorf("got %d allocations of %d bytes, want %d; then the error %v", len(all), size, want, err)
			}
		})
	}
}

func TestSmallAllocationsSeldomLookAtTheLimit(t *testing.T) {
	var all [][]byte
	looks := limit(t, 1<<30, &all)
	if all = allocMany(t, 500); *looks == 0 || *looks > 100 {
		t.Errorf("500 allocations took %d looks", *looks)
	}
}
