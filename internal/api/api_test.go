//go:build linux

// Package api holds the project to api.txt, which lists all that users may rely on: the Go packages, the C
// interface, the kernels' header, the Python package, the command and the variables. Each line is one promise.
package api

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

var (
	add     = flag.Bool("add", false, "add new names to api.txt")
	rewrite = flag.Bool("rewrite", false, "also drop from api.txt what is gone, which breaks users")
)

const heading = "# What tutti promises to keep. `go test ./internal/api` checks it, and with -add records new names.\n"

func TestRecord(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs none of the project's code")
	}
	root := testenv.Path(t, ".")
	sources, _ := filepath.Glob(root + "/bindings/c/*.c")
	present := slices.Concat(goAPI(t, root), cAPI(t, sources...), pythonAPI(t, root+"/bindings/python/tutti"),
		kernelAPI(read(t, root+"/cuda/tutti.cuh")), commandAPI(t, testenv.Build(t, "./cmd/tutti")), variableAPI(t, root))

	path := filepath.Join(root, "api.txt")
	recorded := lines(strings.TrimPrefix(read(t, path), heading))
	if *add || *rewrite {
		if *rewrite {
			recorded = nil
		}
		recorded = slices.Compact(slices.Sorted(slices.Values(append(recorded, present...))))
		if err := os.WriteFile(path, []byte(heading+strings.Join(recorded, "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	for _, complaint := range compare(recorded, present) {
		t.Error(complaint)
	}
}

// compare says how the present API differs from the record.
func compare(recorded, present []string) (complaints []string) {
	if gone := without(recorded, present); gone != "" {
		complaints = append(complaints, "this breaks users; these are gone or have changed:"+gone)
	}
	if added := without(present, recorded); added != "" {
		complaints = append(complaints, "these are new; to keep them for ever, run go test ./internal/api -add"+added)
	}
	return complaints
}

func without(list, others []string) (text string) {
	for _, line := range list {
		if !slices.Contains(others, line) {
			text += "\n" + line
		}
	}
	return text
}

// A change replaces text in a source.
type change struct {
	old, new string
	verdict  string // how the first complaint begins
}

const breaks, adds, harmless = "this breaks users", "these are new", ""

// judge checks the verdict on each change to a file, whose folder's API is what extract returns.
func judge(t *testing.T, name, source string, extract func(folder string) []string, changes []change) {
	if testing.Short() {
		t.Skip("it runs none of the project's code")
	}
	apiOf := func(source string) []string {
		folder := t.TempDir()
		write(t, filepath.Join(folder, name), source)
		return extract(folder)
	}
	recorded := apiOf(source)
	for _, c := range changes {
		if !strings.Contains(source, c.old) {
			t.Fatalf("the source has no %q", c.old)
		}
		got := strings.Join(compare(recorded, apiOf(strings.Replace(source, c.old, c.new, 1))), "\n")
		if !strings.HasPrefix(got, c.verdict) || c.verdict == harmless && got != "" {
			t.Errorf("from %q to %q: got %q, want %q", c.old, c.new, got, c.verdict)
		}
	}
}

// A list collects lines of the record.
type list []string

func (l *list) addf(format string, args ...any) { *l = append(*l, fmt.Sprintf(format, args...)) }

func lines(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
}

func read(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func write(t *testing.T, path, text string) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o666); err != nil {
		t.Fatal(err)
	}
}

func output(t *testing.T, folder string, args ...string) string {
	var complaints strings.Builder
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Stderr = folder, &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s", args, err, &complaints)
	}
	return string(out)
}
