//go:build linux && !tutti_static

package bindings

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/testenv"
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

func TestCStoreExample(t *testing.T) {
	const example = "examples/c/store.c"
	lib := libraries(t)
	program := compile(t, testenv.Path(t, example), "-I"+lib+"/../include", "-L"+lib, "-ltutti", "-Wl,-rpath,"+lib)
	got := run(t, nil, lib+"/../tutti", "run", "-n", "2", "--servers", "1", "--unmarked", "--", program)
	if want := strings.Repeat(matches(t, example, `// prints (.*\n)`)[0], 2); got != want {
		t.Errorf("it prints %q, want %q", got, want)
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
