package shared

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/buffer"
)

func TestTheLimitOnFilesIsNamed(t *testing.T) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil {
		t.Fatal(err)
	}
	if err := unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	defer unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)
	if err := Free(alloc(t, 1<<20)); err != nil {
		t.Error(err)
	}
	if _, err := Alloc(1<<20 + 1); err == nil || !strings.Contains(err.Error(), "raise ulimit -f") {
		t.Errorf("an allocation over the limit gave the error %v", err)
	}
}

func TestShortSegmentsLieApartAndLeaveNothing(t *testing.T) {
	const size = 64 << 10
	mappings := func() int {
		maps, _ := os.ReadFile("/proc/self/maps")
		return bytes.Count(maps, []byte("memfd:tutti"))
	}
	before := mappings()
	var all [][]byte
	for range 16 {
		mem := alloc(t, size)
		for _, other := range all {
			if apart := int(buffer.Address(mem) - buffer.Address(other)); apart == size || apart == -size {
				t.Error("two segments touch")
			}
		}
		all = append(all, mem)
	}
	for i, mem := range all {
		if i%2 == 0 && Find(mem).Renew() != nil || Free(mem) != nil {
			t.Error("a segment could not be renewed and freed")
		}
	}
	if left := mappings() - before; left != 0 {
		t.Errorf("%d mappings are left", left)
	}
}
