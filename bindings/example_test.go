//go:build linux

package bindings

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// matches returns the first group of each match of a pattern in a file of the project.
func matches(t *testing.T, path, pattern string) (found []string) {
	text, err := os.ReadFile(testenv.Path(t, path))
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(string(text), -1) {
		found = append(found, match[1])
	}
	if found == nil {
		t.Fatalf("%s has no %s", path, pattern)
	}
	return found
}

// runC builds a program against libtutti, and returns what its ranks print.
func runC(t *testing.T, source, ranks string) string {
	lib := libraries(t)
	program := compile(t, source, "-I"+lib+"/../include", "-L"+lib, "-ltutti", "-Wl,-rpath,"+lib)
	return run(t, []string{"TUTTI_IFACE=lo"}, lib+"/../tutti", "run", "-n", ranks, "--unmarked", "--", program)
}

func TestCExampleMakesEachCall(t *testing.T) {
	const example = "examples/c/calls.c"
	for _, call := range matches(t, "bindings/c/tutti.h", `\b(tutti_\w+\()`) {
		matches(t, example, "("+regexp.QuoteMeta(call)+")")
	}
	want := strings.Join(matches(t, example, `// prints (.*\n)`), "")
	if got := runC(t, testenv.Path(t, example), "2"); got != want {
		t.Errorf("it prints\n%swant\n%s", got, want)
	}
}

func TestCExampleOfTheManual(t *testing.T) {
	source := filepath.Join(t.TempDir(), "sum.c")
	if err := os.WriteFile(source, []byte(matches(t, "docs/reference/c.md", "(?s)```c\n(.*?)```")[0]), 0o666); err != nil {
		t.Fatal(err)
	}
	if got, want := runC(t, source, "4"), strings.Repeat("4 ranks\n", 4); got != want {
		t.Errorf("it prints %q, want %q", got, want)
	}
}
