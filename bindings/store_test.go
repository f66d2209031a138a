//go:build linux

package bindings

import (
	"fmt"
	"testing"

	"github.com/tutti/tutti/internal/gpu/gputest"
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

func TestCStoreBuffers(t *testing.T) {
	lib := libraries(t)
	program := compile(t, "testdata/store_buffers.c", "-I"+lib+"/../include", "-L"+lib, "-ltutti", "-ldl", "-Wl,-rpath,"+lib)
	for _, place := range []string{"host", "gpu"} {
		t.Run(place, func(t *testing.T) {
			if place == "gpu" && !gputest.Real() {
				t.Skip("this host has no GPU")
			}
			for _, servers := range []string{"0", "2"} {
				run(t, nil, lib+"/../tutti", "run", "-n", "2", "--servers", servers, "--", program, place)
			}
		})
	}
}
