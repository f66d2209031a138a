//go:build linux

package bindings

import (
	"fmt"
	"testing"
)

func TestCStore(t *testing.T) {
	lib, folder := libraries(t), t.TempDir()
	program := compile(t, "testdata/store.c", "-I"+lib+"/../include", "-L"+lib, "-ltutti", "-Wl,-rpath,"+lib)
	for i, servers := range []string{"2", "0"} {
		got := run(t, nil, lib+"/../tutti", "run", "-n", "2", "--servers", servers, "--unmarked", "--", program, folder)
		if want := fmt.Sprintf("step %d\n", i+1); got != want {
			t.Errorf("with %s servers it prints %q, want %q", servers, got, want)
		}
	}
}
