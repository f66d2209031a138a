package launcher

import (
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// ancestorPids yields this process's parent, grandparent and so on, as far as /proc shows them.
func ancestorPids() iter.Seq[int] {
	const most = 64
	return func(yield func(int) bool) {
		for pid, n := os.Getppid(), 0; pid > 0 && n < most && yield(pid); n++ {
			_, rest, _ := strings.Cut(procFile(pid, "status"), "\nPPid:")
			field, _, _ := strings.Cut(rest, "\n")
			pid, _ = strconv.Atoi(strings.TrimSpace(field))
		}
	}
}

// procFile is empty if it cannot be read.
func procFile(pid int, name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(text)
}

// environmentOf returns the environment with which a process was started.
func environmentOf(pid int) environment {
	variables := map[string]string{}
	for entry := range strings.SplitSeq(procFile(pid, "environ"), "\x00") {
		name, value, _ := strings.Cut(entry, "=")
		variables[name] = strings.TrimSpace(value)
	}
	return func(name string) string { return variables[name] }
}

// An ancestor is a process above this one.
type ancestor struct {
	env     environment
	prompts bool // it is a shell that was given no command
}

// ancestors describes this process's ancestors, the nearest first.
func ancestors() (line []ancestor) {
	for pid := range ancestorPids() {
		args := strings.Split(strings.TrimSuffix(procFile(pid, "cmdline"), "\x00"), "\x00")
		commanded := slices.ContainsFunc(args[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") })
		line = append(line, ancestor{environmentOf(pid), IsShell(args[0]) && !commanded})
	}
	return line
}

// IsShell reports whether a program's name is a shell's.
func IsShell(program string) bool {
	name := strings.TrimPrefix(filepath.Base(program), "-")
	return slices.Contains([]string{"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"}, name)
}

// firstWithout returns the nearest ancestor that lacks a variable, or 0.
func firstWithout(name string) int {
	for pid := range ancestorPids() {
		if environmentOf(pid)(name) == "" {
			return pid
		}
	}
	return 0
}
