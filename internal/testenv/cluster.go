package testenv

import (
	"bytes"
	"context"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Cluster describes throw-away hosts with a real sshd each: host0 at 10.88.0.1, host1 at 10.88.0.2 and so on.
// scripts/cluster makes them, and says what works inside.
type Cluster struct {
	Hosts         int
	Rate          string // of each link, such as "1gbit"; empty is unlimited
	SeparateHomes bool
}

const (
	// insideVariable is set for a test binary that Enter has started.
	insideVariable = "TESTENV_INSIDE_CLUSTER"
	// clusterLimit ends a cluster that hangs, well before go test gives up on the whole package.
	clusterLimit = 5 * time.Minute
)

// Command returns a command that makes the hosts, runs a program on host0, and removes them again.
func (c Cluster) Command(t testing.TB, program string, args ...string) *exec.Cmd {
	t.Helper()
	Root(t)
	for _, name := range []string{"ip", "ssh", "sshd"} {
		Program(t, name)
	}
	if out, err := exec.Command("unshare", "--net", "--pid", "--fork", "--mount-proc", "true").CombinedOutput(); err != nil {
		Lacks(t, "the right to make namespaces (%s)", bytes.TrimSpace(out))
	}
	homes := "shared"
	if c.SeparateHomes {
		homes = "separate"
	}
	ctx, cancel := context.WithTimeout(t.Context(), clusterLimit)
	t.Cleanup(cancel)
	options := []string{"--hosts", strconv.Itoa(c.Hosts), "--rate", c.Rate, "--homes", homes, program}
	return exec.CommandContext(ctx, Path(t, "scripts/cluster"), append(options, args...)...)
}

// Enter moves the test onto host0, by running it again there. It returns true in that second run, and false, once
// the second run has passed, in the first:
//
//	if !(testenv.Cluster{Hosts: 2}).Enter(t) {
//		return
//	}
//
// Inside, /proc shows the processes of all hosts.
func (c Cluster) Enter(t *testing.T) bool {
	t.Helper()
	if Inside() {
		return true
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var pattern []string
	for name := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(name)+"$")
	}
	cmd := c.Command(t, self, "-test.v", "-test.run="+strings.Join(pattern, "/"),
		"-test.short="+strconv.FormatBool(testing.Short()), "-test.timeout="+(clusterLimit-time.Minute).String())
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") { // the test's own flags
			cmd.Args = append(cmd.Args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd.Dir = startDir
	cmd.Env = append(append(os.Environ(), insideVariable+"=1"), homeBoundVariables(t)...)
	out, err := cmd.CombinedOutput()
	// The marks keep tools that read go test's output from counting the inner test too.
	report := "| " + strings.ReplaceAll(strings.TrimSpace(string(out)), "\n", "\n| ")
	switch {
	case err == nil && strings.Contains(report, "--- PASS: "+t.Name()+" "):
		t.Logf("on host0:\n%s", report)
	case err == nil && strings.Contains(report, "--- SKIP: "+t.Name()+" "):
		t.Skipf("on host0:\n%s", report)
	default:
		t.Fatalf("on host0: %v\n%s", err, report)
	}
	return false
}

// Inside reports whether this is the run of a test that Enter has started.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// homeBoundVariables pins the folders that Build and Conda find through the home, which a cluster replaces.
func homeBoundVariables(t testing.TB) []string {
	names := []string{"GOCACHE", "GOENV", "GOMODCACHE", "GOPATH"}
	out, err := exec.Command("go", append([]string{"env"}, names...)...).Output()
	if err != nil {
		t.Fatalf("go env: %v", err)
	}
	var env []string
	for i, value := range strings.SplitN(strings.TrimSuffix(string(out), "\n"), "\n", len(names)) {
		env = append(env, names[i]+"="+value)
	}
	if cache, err := os.UserCacheDir(); err == nil && os.Getenv("TEST_TOOLS_DIR") == "" {
		env = append(env, "TEST_TOOLS_DIR="+filepath.Join(cache, "tutti", "tools"))
	}
	return env
}

// On returns a command that runs on the numbered host, for a test that has entered a cluster. The program keeps
// the command's folder and environment. It is a child of the command's process, which passes on no signal.
func On(t testing.TB, host int, program string, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), "on", append([]string{"host" + strconv.Itoa(host), program}, args...)...)
}
