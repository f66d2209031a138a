//go:build linux

// Package bindings tests the C libraries, through programs that link them. The Python package has its own tests.
package bindings

import (
	"context"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

var building sync.Once

// libraries runs make lib, and returns the folder that it fills.
func libraries(t *testing.T) string {
	if testing.Short() {
		t.Skip("the race detector does not see into the libraries")
	}
	testenv.Program(t, "cc")
	building.Do(func() { run(t, nil, testenv.Program(t, "make"), "-C", testenv.Path(t, "."), "all", "lib") })
	return testenv.Path(t, "build/lib")
}

func command(t *testing.T, env []string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env, cmd.WaitDelay = append(os.Environ(), env...), time.Second
	return cmd
}

func run(t *testing.T, env []string, args ...string) string {
	t.Helper()
	out, err := command(t, env, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", args, err, out)
	}
	return string(out)
}

func compile(t *testing.T, source string, flags ...string) string {
	program := filepath.Join(t.TempDir(), "program")
	run(t, nil, append([]string{"cc", "-std=c11", "-Wall", "-Werror", "-pthread", "-o", program, source}, flags...)...)
	return program
}

func TestC(t *testing.T) {
	lib := libraries(t)
	flags := run(t, []string{"PKG_CONFIG_PATH=" + lib + "/pkgconfig"}, testenv.Program(t, "pkg-config"), "--cflags", "--libs", "tutti")
	program := compile(t, "testdata/library.c", strings.Fields(flags)...)
	for _, name := range []string{"collectives", "started", "refusals", "regroup", "signals", "handlers", "threads", "frees", "forks"} {
		t.Run(name, func(t *testing.T) { run(t, nil, lib+"/../tutti", "run", "-n", "3", "--", program, name) })
	}
}

func TestHeadersInOlderCAndInCxx(t *testing.T) {
	for _, language := range [][2]string{{"c", "c99"}, {"c++", "c++11"}} {
		run(t, nil, testenv.Program(t, "g++"), "-x", language[0], "-std="+language[1], "-fsyntax-only",
			"-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror", testenv.Path(t, "bindings/c/tutti_kv.h"))
	}
}

// compileNCCL links the program against tutti's library, and has it look for one in a folder.
func compileNCCL(t *testing.T, folder string) string {
	return compile(t, "testdata/nccl.c", "-Inccl", "-L"+libraries(t), "-lnccl", "-ldl", "-Wl,-z,lazy,--disable-new-dtags,-rpath,"+folder)
}

func TestNCCL(t *testing.T) {
	program := compileNCCL(t, libraries(t))
	for _, name := range []string{"one_thread", "reductions", "split", "refusals", "endings", "processes", "nonblocking"} {
		t.Run(name, func(t *testing.T) { run(t, []string{"NCCL_SOCKET_IFNAME==lo"}, program, name) })
	}
	t.Run("tcp", func(t *testing.T) { run(t, []string{"TUTTI_IFACE=lo", "TUTTI_TRANSPORT=tcp"}, program, "one_thread") })
	t.Run("no interface", func(t *testing.T) {
		out, err := command(t, []string{"NCCL_SOCKET_IFNAME=nosuch"}, program, "one_thread").CombinedOutput()
		if err == nil || !strings.Contains(string(out), "nosuch matches nothing") {
			t.Errorf("got %v: %s", err, out)
		}
	})
}

// ncclNeeds returns the functions that NCCL's headers declare for the host, and those that each PyTorch imports, with
// the file that names each.
func ncclNeeds(t *testing.T) map[string]string {
	declared := regexp.MustCompile(`(?m)^(?:NCCL_EXTERN_C \w+|ncclResult_t|void|const char\*) +(nccl\w+) ?\(`)
	needs := map[string]string{}
	for pattern, name := range map[string]*regexp.Regexp{
		"nvidia-nccl-*/include/nccl.h":             declared,
		"nvidia-nccl-*/include/nccl_device/host.h": declared,
		"torch-*/imports":                          regexp.MustCompile(`(?m)^(p?nccl\w+)`),
	} {
		files, _ := filepath.Glob(filepath.Join(testenv.Conda(t, "headers"), pattern))
		if len(files) == 0 {
			t.Fatalf("there is no %s", pattern)
		}
		for _, file := range files {
			text, err := os.ReadFile(file)
			found := name.FindAllStringSubmatch(string(text), -1)
			if len(found) == 0 {
				t.Fatalf("%s names no function (%v)", file, err)
			}
			for _, match := range found {
				needs[match[1]] = file
			}
		}
	}
	return needs
}

// One missing symbol keeps a program from starting.
func TestNCCLSymbols(t *testing.T) {
	file, err := elf.Open(libraries(t) + "/libnccl.so.2")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	symbols, _ := file.DynamicSymbols()
	symbols = slices.DeleteFunc(symbols, func(s elf.Symbol) bool { return s.Section == elf.SHN_UNDEF })
	for name, file := range ncclNeeds(t) {
		if !slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == name }) {
			t.Errorf("%s is missing, but is in %s", name, file)
		}
	}
	page, err := os.ReadFile(testenv.Path(t, "docs/reference/nccl.md"))
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range symbols {
		if !strings.Contains(string(page), "`"+s.Name+"`") {
			t.Errorf("%s is exported, but is not in docs/reference/nccl.md", s.Name)
		}
	}
}

func TestRunReplacesNCCL(t *testing.T) {
	tutti, other := libraries(t)+"/../tutti", t.TempDir()
	source := filepath.Join(other, "other.c")
	if err := os.WriteFile(source, []byte("int ncclGetVersion(int *v) { *v = 1; return 0; }\n"), 0o666); err != nil {
		t.Fatal(err)
	}
	run(t, nil, "cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", other+"/libnccl.so.2", source)
	program := compileNCCL(t, other)
	for want, args := range map[string][]string{
		"1\n":            {},
		"23000\n":        {"--nccl"},
		"23000\n23000\n": {"--nccl", "-n", "2", "--unmarked"},
	} {
		if got := run(t, nil, slices.Concat([]string{tutti, "run"}, args, []string{"--", program, "version"})...); got != want {
			t.Errorf("with %q the version is %q, want %q", args, got, want)
		}
	}
}
