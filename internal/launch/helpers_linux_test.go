package launch_test

import (
	"bufio"
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

// patience bounds every wait. It is long, since it only matters when a test fails.
const patience = 90 * time.Second

// run is a tutti command that a test has prepared or started.
type run struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr bytes.Buffer
	lines          *bufio.Reader // of standard output, after start
}

// tutti prepares "tutti run FLAGS -- COMMAND", in a folder of its own.
func tutti(t *testing.T, flags string, command ...string) *run {
	t.Helper()
	return prepare(t, testenv.Build(t, "cmd/tutti"), slices.Concat([]string{"run"}, strings.Fields(flags), []string{"--"}, command)...)
}

// script prepares a job whose ranks are a shell script.
func script(t *testing.T, flags, text string) *run {
	t.Helper()
	return tutti(t, flags, "sh", "-c", text)
}

func prepare(t *testing.T, program string, args ...string) *run {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	r := &run{Cmd: exec.CommandContext(ctx, program, args...), t: t}
	r.Dir, r.Stdout, r.Stderr, r.WaitDelay = t.TempDir(), &r.stdout, &r.stderr, patience
	return r
}

func (r *run) with(env ...string) *run {
	r.Env = append(r.Environ(), env...)
	return r
}

// start starts the command in a process group of its own, for a test that reads its output as it comes.
func (r *run) start() *run {
	r.t.Helper()
	r.Stdout, r.SysProcAttr = nil, &syscall.SysProcAttr{Setpgid: true}
	pipe, err := r.StdoutPipe()
	must(r.t, err)
	r.lines = bufio.NewReader(pipe)
	must(r.t, r.Start())
	return r
}

// read returns the next n lines, sorted.
func (r *run) read(n int) (lines []string) {
	r.t.Helper()
	for range n {
		line, err := r.lines.ReadString('\n')
		if err != nil {
			r.t.Fatalf("output ended after %q: %v, %v\n%s", lines, err, r.Wait(), &r.stderr)
		}
		lines = append(lines, strings.TrimSuffix(line, "\n"))
	}
	slices.Sort(lines)
	return lines
}

// exits runs the command to its end, and checks its status and that standard error has each of the complaints.
func (r *run) exits(status int, complaints ...string) *run {
	r.t.Helper()
	if r.Process == nil {
		must(r.t, r.Start())
	} else if r.lines != nil {
		_, _ = r.lines.WriteTo(&r.stdout)
	}
	if err := r.Wait(); r.ProcessState.ExitCode() != status {
		r.t.Fatalf("%v: %v, want status %d\nstdout: %.2000s\nstderr: %.4000s", r.Args[1:], err, status, &r.stdout, &r.stderr)
	}
	for _, complaint := range complaints {
		if !strings.Contains(r.stderr.String(), complaint) {
			r.t.Errorf("%v: standard error lacks %q:\n%s", r.Args[1:], complaint, &r.stderr)
		}
	}
	return r
}

// prints checks the lines of standard output, in any order.
func (r *run) prints(want ...string) *run {
	r.t.Helper()
	if got := sortedLines(r.stdout.String()); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		r.t.Errorf("%v printed\n%.300q, want\n%.300q\nstderr: %s", r.Args[1:], got, want, &r.stderr)
	}
	return r
}

func sortedLines(text string) (lines []string) {
	for line := range strings.Lines(text) {
		lines = append(lines, strings.TrimSuffix(line, "\n"))
	}
	slices.Sort(lines)
	return lines
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string, mode os.FileMode) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o777))
	must(t, os.WriteFile(path, []byte(text), mode))
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

// processesWith returns the live processes whose file in /proc, such as environ or cmdline, holds the text.
func processesWith(file, text string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/" + file)
	for _, path := range paths {
		if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(text)) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// brood is a script for ranks that start all kinds of descendants, none of which ends on request. Each rank prints
// its job's token, by which the test finds them all.
const brood = `trap '' TERM INT HUP; sleep 600 & setsid sleep 600 & (setsid sh -c 'sleep 600 & sleep 600' &); echo $TUTTI_TOKEN; wait`

// awaitBrood waits until the given number of ranks run brood, and returns a check that nothing of them is left.
func (r *run) awaitBrood(ranks int) (gone func() bool) {
	r.t.Helper()
	token := r.read(ranks)[0]
	token = "TUTTI_TOKEN=" + token[strings.LastIndexByte(token, ' ')+1:]
	eventually(r.t, "all descendants run", func() bool { return len(processesWith("environ", token)) >= 5*ranks })
	return func() bool { return len(processesWith("environ", token)) == 0 }
}
