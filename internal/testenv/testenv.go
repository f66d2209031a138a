// Package testenv gives tests what they need from outside Go: privileges, tools, built programs and hosts.
//
// A test whose need is not met is skipped, unless CI is set: there it fails, so that no check is lost unnoticed.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// Lacks skips the test for want of something, or fails it in CI. Tests that lack hardware call t.Skip instead.
func Lacks(t testing.TB, format string, args ...any) {
	t.Helper()
	what := fmt.Sprintf(format, args...)
	if os.Getenv("CI") != "" {
		t.Fatalf("this test needs %s", what)
	}
	t.Skipf("NOTICE: skipped, since it needs %s", what)
}

// Root needs the privileges of root, on Linux.
func Root(t testing.TB) {
	t.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		Lacks(t, "root on Linux")
	}
}

// Program needs an installed program, and returns its path. Its package belongs in scripts/debian.txt.
func Program(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Lacks(t, "the program %s (run scripts/install debian)", name)
	return ""
}

// Conda needs a tool set of scripts/conda.txt, and returns the folder that holds its bin and lib.
func Conda(t testing.TB, name string) string {
	t.Helper()
	out, err := exec.Command(Path(t, "scripts/install"), "--find", name).Output()
	if err != nil {
		Lacks(t, "the tool set %s (run scripts/install %[1]s)", name)
	}
	return strings.TrimSpace(string(out))
}

// Path returns the absolute path of a file that is named from the root of the module.
func Path(t testing.TB, name string) string {
	t.Helper()
	root, err := moduleRoot()
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Join(root, name)
}

// startDir is the folder of the package under test, noted before any test can leave it.
var startDir, _ = os.Getwd()

func moduleRoot() (string, error) {
	for dir := startDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "scripts", "cluster")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("%s is not inside a checkout of tutti", startDir)
}

// built holds the paths of the programs that this process has brought up to date.
var built sync.Map

// Build builds a program of the module, such as "cmd/tutti", with cgo off, and returns its path. All packages
// share the result, which lies under build/test, so a run of the tests links each program once.
func Build(t testing.TB, pkg string, tags ...string) string {
	t.Helper()
	path := Path(t, filepath.Join("build/test", strings.Join(tags, "+"), pkg, filepath.Base(pkg)))
	if _, ok := built.Load(path); ok {
		return path
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		t.Fatal(err)
	}
	lock, err := os.Open(filepath.Dir(path))
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		t.Fatal(err)
	}
	build := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-tags", strings.Join(tags, ","), "-o", path, "./"+pkg)
	build.Dir = Path(t, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building %s: %v\n%s", pkg, err, out)
	}
	built.Store(path, true)
	return path
}
