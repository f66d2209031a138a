package shared

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"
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
