package launch_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func storeProgram(t *testing.T) string { return testenv.Build(t, "internal/launch/testdata/store") }

// halfway starts the store program, and waits until it does. It returns a list of the job's servers, and the
// input whose end lets it go on.
func halfway(t *testing.T, flags string, args ...string) (r *run, servers func() []int, input io.Closer) {
	r = tutti(t, flags, append([]string{storeProgram(t)}, args...)...)
	input, err := r.StdinPipe()
	must(t, err)
	_, token, _ := strings.Cut(r.start().read(1)[0], "halfway ")
	return r, func() []int {
		ours := processesWith("environ", "TUTTI_TOKEN="+token)
		return slices.DeleteFunc(processesWith("cmdline", "kv\x00serve"), func(pid int) bool { return !slices.Contains(ours, pid) })
	}, input
}

func TestServersRunBesideTheRanksAndEndWithThem(t *testing.T) {
	for flags, count := range map[string]int{"-n 2": 0, "-n 2 --servers 3": 3} {
		r, servers, input := halfway(t, flags)
		if got := len(servers()); got != count {
			t.Errorf("%s has %d servers", flags, got)
		}
		input.Close()
		if r.exits(0).prints("[0] 8 to 8 lost 0", "[1] 8 to 8 lost 0"); len(servers()) > 0 || r.stderr.Len() > 0 {
			t.Errorf("%s leaves the servers %v, and says %q", flags, servers(), &r.stderr)
		}
	}
	tutti(t, "--servers 1", "true").exits(1, "add -n")
	tutti(t, "-n 1 --servers=-1", "true").exits(1, "--servers is -1")
}

func TestAKilledServerIsRestartedAlone(t *testing.T) {
	r, servers, input := halfway(t, "-n 1 --servers 2 --restarts 1", "unsaved")
	must(t, syscall.Kill(servers()[0], syscall.SIGKILL))
	input.Close()
	if r.exits(0, "killed by SIGKILL; restarting it (1 of 1)").prints("4 to 4 lost 0"); strings.Count(r.stderr.String(), "restarting") > 1 {
		t.Errorf("the log says\n%s", &r.stderr)
	}
}

func TestALostShardSendsTheWholeJobBackToItsCheckpoint(t *testing.T) {
	r, servers, input := halfway(t, "-n 1 --servers 1 --restarts 1")
	must(t, syscall.Kill(servers()[0], syscall.SIGKILL))
	input.Close()
	r.exits(0, "lost its part of steps 2 to 2").prints("4 to 4 lost 0")
}

func TestAKilledServerEndsAJobWithoutRestarts(t *testing.T) {
	r, servers, input := halfway(t, "-n 2 --servers 1")
	defer input.Close()
	must(t, syscall.Kill(servers()[0], syscall.SIGKILL))
	r.exits(137, "server 0 (host ", "killed by SIGKILL")
}

func TestADeadWorkerEndsOnlyASynchronousStore(t *testing.T) {
	tutti(t, "-n 2 --servers 2 --keep-going", storeProgram(t), "die").exits(137, "[0] ", `kvstore.PushPull("w"): rank 1 (host `)

	r, _, input := halfway(t, "-n 2 --servers 2 --keep-going", "die", "async")
	input.Close()
	if r.exits(0, "1 of 2 ranks finished"); !strings.Contains(r.stdout.String(), "lost 0") {
		t.Errorf("rank 0 printed %q", &r.stdout)
	}
}

func TestServersOnSeveralHosts(t *testing.T) {
	if !(testenv.Cluster{Hosts: 3}).Enter(t) {
		return
	}
	r, servers, input := halfway(t, "--hosts host1,host0,host2 --servers 4 --restarts 1", "unsaved")
	homes := map[string]int{}
	for _, pid := range servers() {
		network, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid))
		must(t, err)
		homes[network]++
	}
	if got := slices.Sorted(maps.Values(homes)); !slices.Equal(got, []int{1, 1, 2}) {
		t.Errorf("the hosts have %v servers", got)
	}
	for _, pid := range servers() { // a host's two servers have their backups elsewhere
		if network, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid)); homes[network] == 2 {
			must(t, syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	input.Close()
	r.exits(0).prints("[0] 12 to 12 lost 0", "[1] 12 to 12 lost 0", "[2] 12 to 12 lost 0")
	eventually(t, "the servers are gone", func() bool { return len(servers()) == 0 })
}

func TestOnlyOneSideOfASplitStoreGoesOn(t *testing.T) {
	if !(testenv.Cluster{Hosts: 3}).Enter(t) {
		return
	}
	r, _, input := halfway(t, "--hosts host1,host2 --servers 2 --keep-going -x TUTTI_REPLICAS=2 -x TUTTI_TIMEOUT=2s", "async", "unsaved", "wait")
	on(t, 1, "ip neighbour replace 10.88.0.3 lladdr 02:00:00:00:00:01 dev eth0")
	on(t, 2, "ip neighbour replace 10.88.0.2 lladdr 02:00:00:00:00:01 dev eth0")
	write(t, r.Dir+"/go", "", 0o644)
	input.Close()
	finished, _ := io.ReadAll(r.lines)
	_ = r.Wait() // the status depends on which rank ends first
	if !bytes.HasPrefix(finished, []byte("[0] ")) || bytes.Contains(finished, []byte("[1] ")) || !strings.Contains(r.stderr.String(), "too few workers") {
		t.Errorf("it is not rank 0 alone that has finished:\n%s%s", finished, &r.stderr)
	}
}

func TestAServerThatIsGivenByAddressExitsWithItsJob(t *testing.T) {
	const token = "TUTTI_TOKEN=the one secret"
	server := exec.CommandContext(t.Context(), testenv.Build(t, "cmd/tutti"), "kv", "serve", "--listen", "127.0.0.1:0")
	server.Env = append(os.Environ(), token)
	out, err := server.StdoutPipe()
	must(t, err)
	must(t, server.Start())
	line, _ := bufio.NewReader(out).ReadString('\n')
	servers := "TUTTI_SERVERS=" + strings.TrimPrefix(line, "listening at ")

	prepare(t, storeProgram(t)).with(servers, "TUTTI_TOKEN=another").exits(1, "server 0", "token differs")
	if r := tutti(t, "-n 2", storeProgram(t)).with(servers, token).exits(0); !strings.Contains(r.stdout.String(), "8 to 8") {
		t.Errorf("the worker printed %q", &r.stdout)
	}
	must(t, server.Wait())
	prepare(t, testenv.Build(t, "cmd/tutti"), "kv", "serve", "--listen", "127.0.0.1:0", "--wait", "10ms").with(token).exits(1, "no worker has come")
}

func TestTheBenchmarkStartsItsServers(t *testing.T) {
	r := prepare(t, testenv.Build(t, "cmd/tutti"), strings.Fields("bench kv --servers 2 -b 1M -e 1M --rows 9001 --batches 1 --json")...).exits(0)
	for _, call := range []string{"push_pull", "make_rows", "push_rows", "pull_rows"} {
		if !strings.Contains(r.stdout.String(), `"wrong":0,"transport":"shm","call":"`+call+`","servers":2`) {
			t.Errorf("there is no right row for %s in\n%s", call, &r.stdout)
		}
	}
}
