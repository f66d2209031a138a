package launch_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func TestEnvironment(t *testing.T) {
	r := script(t, "-n 2 -x GREETING=a=b", `echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $GREETING $KEPT`)
	r.with("KEPT=kept", "RANK=7").exits(0).prints("[0] 0 2 0 2 127.0.0.1 a=b kept", "[1] 1 2 1 2 127.0.0.1 a=b kept")
}

func TestVariablesOfTorchrun(t *testing.T) {
	script(t, "-n 2 --restarts 1", `echo $ROLE_RANK/$ROLE_WORLD_SIZE $ROLE_NAME $GROUP_RANK/$GROUP_WORLD_SIZE `+
		`$TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS ${TORCHELASTIC_RUN_ID:+id} ${OMP_NUM_THREADS:+threads}`).
		exits(0).prints("[0] 0/2 default 0/1 0/1 id threads", "[1] 1/2 default 0/1 0/1 id threads")
}

func TestEachJobHasItsOwnTokenAndPorts(t *testing.T) {
	seen := map[string]bool{"stale": true}
	for range 2 {
		r := script(t, "-n 2 --unmarked", `echo $TUTTI_TOKEN $TUTTI_ADDR $MASTER_ADDR:$MASTER_PORT; exec sleep 600`)
		lines := r.with("TUTTI_TOKEN=stale").start().read(2)
		fields := strings.Fields(lines[0])
		if lines[0] != lines[1] || len(fields) != 3 || fields[1] == fields[2] || seen[fields[0]] || seen[fields[1]] {
			t.Fatalf("ranks have %q, after %v", lines, seen)
		}
		seen[fields[0]], seen[fields[1]] = true, true
		for _, addr := range fields[1:] {
			listener, err := net.Listen("tcp", addr)
			must(t, err)
			listener.Close()
		}
		if pids := processesWith("cmdline", fields[0]); len(pids) > 0 {
			t.Errorf("the token is in the command line of %v", pids)
		}
	}
}

// awkward are arguments that a shell, a flag parser or JSON would change.
var awkward = []string{"two words", "", `it's "quoted"`, "$HOME `id` $(id) *", "--", "-n", `back\slash`, "caf\xe9", "a,b", "new\nline"}

func checkArguments(t *testing.T, flags string) {
	t.Helper()
	r := tutti(t, flags, append([]string{"printf", "<%s>"}, awkward...)...).exits(0)
	if got, want := r.stdout.String(), "<"+strings.Join(awkward, "><")+">"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestArgumentsArriveUnchanged(t *testing.T) {
	checkArguments(t, "-n 1")
	checkArguments(t, "")
}

func TestFlagsArriveUnchanged(t *testing.T) {
	r := tutti(t, "--hostfile caf\xe9 -x A=caf\xe9", "printenv", "A")
	write(t, filepath.Join(r.Dir, "caf\xe9"), "localhost", 0o644)
	r.exits(0).prints("caf\xe9")
}

func TestALauncherInAnAllocationStartsOnce(t *testing.T) {
	r := tutti(t, "", "env", "A=1", "./srun")
	write(t, filepath.Join(r.Dir, "srun"), "#!/bin/sh\necho started\n", 0o755)
	write(t, filepath.Join(r.Dir, "nodes"), "localhost\nlocalhost\n", 0o644)
	r.with("PBS_NODEFILE=nodes").exits(0).prints("started")
}

func TestWithoutRanksItBecomesTheProgram(t *testing.T) {
	r := script(t, "-x A=b", `echo $$ $A $RANK ${TUTTI_ADDR-none}; exit 9`).with("RANK=3").exits(9)
	r.prints(fmt.Sprintf("%d b 3 none", r.Process.Pid))
}

func TestVersion(t *testing.T) {
	out := prepare(t, testenv.Build(t, "cmd/tutti"), "version").exits(0).stdout.String()
	if !strings.HasPrefix(out, "tutti ") || !strings.HasSuffix(out, " linux/"+runtime.GOARCH+"\n") {
		t.Errorf("got %q", out)
	}
}

func TestLinesStayWhole(t *testing.T) {
	// Each rank writes half a line, waits until the other has, and writes a megabyte more, with no end.
	r := script(t, "-n 2", `printf $RANK; touch $RANK; until [ -e $((1-RANK)) ]; do sleep 0.01; done
		head -c 1000000 /dev/zero | tr '\0' $RANK; echo; echo; echo oops >&2; printf last`)
	r.exits(0, "[0] oops\n", "[1] oops\n").prints("[0] "+strings.Repeat("0", 1000001), "[1] "+strings.Repeat("1", 1000001),
		"[0] ", "[1] ", "[0] last", "[1] last")
}

func TestNoOutputIsLost(t *testing.T) {
	r := tutti(t, "-n 3", "seq", "50000").exits(0)
	next := map[string]int{}
	for line := range strings.Lines(r.stdout.String()) {
		mark, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		if next[mark]++; number != strconv.Itoa(next[mark]) {
			t.Fatalf("line %d of %s is %q", next[mark], mark, line)
		}
	}
	if fmt.Sprint(next) != "map[[0]:50000 [1]:50000 [2]:50000]" {
		t.Errorf("lines by rank: %v", next)
	}
}

func TestProgressBarsMove(t *testing.T) {
	r := script(t, "-n 2", `[ $RANK = 1 ] && exit; printf '10%%\r'; read go; printf '100%%\r\n'`)
	stdin, err := r.StdinPipe()
	must(t, err)
	if got, err := r.start().lines.ReadString('\r'); got != "[0] 10%\r" {
		t.Fatalf("got %q, %v", got, err)
	}
	stdin.Close()
	r.exits(0).prints("[0] 100%\r")
}

func TestRankZeroReadsStandardInput(t *testing.T) {
	r := tutti(t, "-n 2", "wc", "-c")
	r.Stdin = strings.NewReader("hello")
	r.exits(0).prints("[0] 5", "[1] 0")
}

func TestClosedPipeEndsTheJobQuietly(t *testing.T) {
	r := tutti(t, "-n 2", "yes")
	pipe, stdout, err := os.Pipe()
	must(t, err)
	r.Stdout = stdout
	must(t, r.Start())
	stdout.Close()
	_, err = io.CopyN(io.Discard, pipe, 100)
	must(t, err)
	pipe.Close()
	if r.exits(141); r.stderr.Len() > 0 {
		t.Errorf("it complained: %s", &r.stderr)
	}
}

func TestFullDiskIsReported(t *testing.T) {
	r := tutti(t, "-n 2", "echo", "result")
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	must(t, err)
	defer full.Close()
	r.Stdout = full
	r.exits(1, "output is being lost", "no space left")
}

func TestProgramsThatCannotRun(t *testing.T) {
	for _, c := range []struct {
		program, text string
		mode          os.FileMode
		status        int
		complaint     string
	}{
		{"no-such-program", "", 0o755, 127, `cannot find the program "no-such-program" in PATH`},
		{"./no-such-program", "", 0o755, 127, "cannot find the program"},
		{"job", "#!/bin/sh\n", 0o755, 127, "write ./job"},
		{"./job", "#!/bin/sh\n", 0o644, 126, "marked executable"},
		{"./job", "echo\n", 0o755, 126, "must begin with a #! line"},
		{"./job", "#!/bin/sh\r\n", 0o755, 126, "carriage return"},
		{"./job", "#!/no/python\n", 0o755, 126, `interpreter "/no/python" is missing`},
	} {
		for _, flags := range []string{"", "-n 3 --restarts 2"} {
			r := tutti(t, flags, c.program)
			write(t, filepath.Join(r.Dir, "job"), c.text, c.mode)
			if r.exits(c.status, c.complaint); strings.Count(r.stderr.String(), "\n") != 1 {
				t.Errorf("want one line, got %q", &r.stderr)
			}
		}
	}
}

func TestARankThatCannotStartIsTheCause(t *testing.T) {
	r := prepare(t, "sh", "-c", `ulimit -n 40 && exec "$0" run -n 32 -- sleep 60`, testenv.Build(t, "cmd/tutti"))
	if r.exits(1, "too many open files; raise ulimit -n"); strings.Contains(r.stderr.String(), "SIGKILL") {
		t.Errorf("the ranks that had started are blamed:\n%s", &r.stderr)
	}
}

func TestAnAgentThatCannotStartNamesTheLimit(t *testing.T) {
	prepare(t, "sh", "-c", `ulimit -n 12 && exec "$0" run -n 1 -- true`, testenv.Build(t, "cmd/tutti")).exits(1, "too many open files; raise ulimit -n")
}

func TestBadOptionsAreRefused(t *testing.T) {
	for flags, complaint := range map[string]string{
		"-n 0":                           "at least 1",
		"-n 99999999":                    "must be 1 to 1024",
		"-n 2 --debug 2":                 "ranks are 0 to 1",
		"-n 2 --restarts=-1":             "cannot be negative",
		"-n 2 -x NOT_SET_ANYWHERE":       "no such variable",
		"-n 2 -x TUTTI_TIMEOUT=soon":     "TUTTI_TIMEOUT",
		"--keep-going":                   "add -n N",
		"-n 3 --hosts localhost:2":       "have 2 slots",
		"--hosts=-oProxyCommand=true":    "not a host name",
		"--hosts=":                       "no host",
		"--hostfile missing":             "cannot read the host file",
		"-n 1 --copy=missing":            "cannot copy missing",
		"-n 1 --nodes 2":                 "--node-rank",
		"-n 1 --node-rank 1":             "add --nodes",
		"-n 1 --nodes 2 --node-rank 2":   "nodes are 0 to 1",
		"-n 1 --nodes 2 --node-rank 1":   "add --addr",
		"-H a --nodes 2 --node-rank 1":   "no list of hosts",
		"-n 1 --nodes 1 --addr a:999999": "--node-rank",
	} {
		tutti(t, flags, "echo", "started").exits(1, complaint).prints()
	}
}

func TestFirstFailureIsReportedAndStopsTheRest(t *testing.T) {
	r := script(t, "-n 3", `if [ $RANK != 1 ]; then trap 'echo stopped; exit 5' TERM; touch $RANK; sleep 600 & wait; fi
		until [ -e 0 -a -e 2 ]; do sleep 0.01; done; seq 100 >&2; exit 42`)
	r.exits(42, "tutti: rank 1 (host ", ") exited with status 42; its last lines:\n    91\n", "    100\n")
	r.prints("[0] stopped", "[2] stopped")
}

func TestKilledRankIsBlamedAndNotItsVictims(t *testing.T) {
	// Rank 0 notices first and exits first; rank 1's end reaches the launcher later, as that of a large process does.
	const victim = `if [ $RANK = 0 ]; then echo $$ >pid; echo "AllReduce #3: rank 1 (host a, pid 7) exited" >&2; exit 1; fi
		until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done; `
	script(t, "-n 2", victim+"kill -9 $$").exits(137, "tutti: rank 1 (host ", "was killed by SIGKILL")
	script(t, "-n 2", victim+"exit 3").exits(3, "tutti: rank 1 (host ")
}

func TestStubbornRanksAreKilled(t *testing.T) {
	r := script(t, "-n 2 --grace 50ms", `if [ $RANK = 0 ]; then read go; exit 3; fi; `+brood)
	stdin, err := r.StdinPipe()
	must(t, err)
	gone := r.start().awaitBrood(1)
	stdin.Close()
	if r.exits(3, "tutti: rank 0 ", "killed rank 1, still running 50ms after the signal to end; --grace"); !gone() {
		t.Error("processes are left")
	}
}

func TestNothingOutlivesAGoodJob(t *testing.T) {
	r := script(t, "-n 1", `setsid sleep 600 & echo $TUTTI_TOKEN`).exits(0)
	if pids := processesWith("environ", strings.TrimSpace(r.stdout.String())); len(pids) > 0 {
		t.Errorf("%v are left", pids)
	}
}

func TestKilledLauncherLeavesNothing(t *testing.T) {
	for _, sign := range []int{1, -1} { // the process, and its whole group
		r := script(t, "-n 2", brood)
		gone := r.with("HOME="+r.Dir, "TMPDIR="+r.Dir, "XDG_CACHE_HOME="+r.Dir).start().awaitBrood(2)
		must(t, syscall.Kill(sign*r.Process.Pid, syscall.SIGKILL))
		eventually(t, "all processes are gone", gone)
		if files, _ := os.ReadDir(r.exits(-1).Dir); len(files) > 0 {
			t.Errorf("files are left: %v", files)
		}
	}
}

func TestKilledAgentLeavesNothing(t *testing.T) {
	for _, victim := range []string{"$PPID", "$(cut -d' ' -f4 /proc/$PPID/stat)"} { // the agent, and its watchdog
		r := script(t, "-n 1", "echo "+victim+"; "+brood).start()
		pid, err := strconv.Atoi(r.read(1)[0])
		must(t, err)
		gone := r.awaitBrood(1)
		must(t, syscall.Kill(pid, syscall.SIGKILL))
		if r.exits(1, "was killed"); !gone() {
			t.Errorf("processes are left after the death of %s", victim)
		}
	}
}

func TestAPausedReaderDoesNotKeepAFailedJobRunning(t *testing.T) {
	for flags, ending := range map[string]string{"": "exec sleep 600", "--keep-going": "sleep 0.2"} {
		r := script(t, "-n 3 "+flags, `case $RANK in 0) exec seq 2000000;; 2) echo $$ >pid; until [ -e failed ]; do sleep 0.01; done; `+ending+`;;
			1) until [ -s pid ]; do sleep 0.01; done; sleep 0.3; touch failed; exit 3;; esac`)
		pipe, output, err := os.Pipe()
		must(t, err)
		r.Stdout, r.Stderr = output, output
		must(t, r.Start())
		output.Close()
		eventually(t, "rank 2 has ended", func() bool {
			text, _ := os.ReadFile(filepath.Join(r.Dir, "pid"))
			pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
			return err == nil && syscall.Kill(pid, 0) != nil
		})
		text, err := io.ReadAll(pipe)
		if _ = r.Wait(); err != nil || !strings.Contains(string(text), "exited with status 3") || flags != "" && !strings.Contains(string(text), "[0] 2000000\n") {
			t.Errorf("%v; the output ends in %q", err, text[max(0, len(text)-300):])
		}
	}
}

// trainer is a rank in Python that has a worker, as a data loader does, and needs that in order to save.
const trainer = `import signal, subprocess, sys, time
asked = []
for sig in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(sig, lambda *_: asked.append(1))
worker = subprocess.Popen(["sleep", "600"])
print("ready")
while not asked:
    time.sleep(0.01)
time.sleep(0.3)
print("saved" if worker.poll() is None and len(asked) == 1 else "failed")
worker.kill()
`

func TestSignalsSpareARanksWorkers(t *testing.T) {
	testenv.Program(t, "python3")
	for _, command := range [][]string{
		{"train.py"},
		{"./wrapper"},
		{"sh", "-c", "python3 train.py | tee log"},
		{"python3", "-c", "import subprocess; subprocess.run(['python3', 'train.py'])"},
	} {
		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1} {
			if sig == syscall.SIGUSR1 && command[0] == "python3" { // that wrapper dies of it, and so fails the job
				continue
			}
			t.Run("", func(t *testing.T) {
				t.Parallel()
				r := tutti(t, "-n 1", command...)
				write(t, filepath.Join(r.Dir, "train.py"), trainer, 0o644)
				write(t, filepath.Join(r.Dir, "wrapper"), "#!/bin/bash\npython3 train.py\ntrue\n", 0o755)
				r.start().read(1)
				must(t, r.Process.Signal(sig))
				if got := r.read(1)[0]; got != "saved" {
					t.Errorf("after %v, %q printed %q", sig, command, got)
				}
				_ = r.Wait() // a wrapper's status is that of the signal
			})
		}
	}
}

func TestCtrlCReachesAProgramWhoseParentIgnoresIt(t *testing.T) {
	r := tutti(t, "-n 1", testenv.Program(t, "python3"), "-c", `import os; os.system("python3 train.py")`)
	write(t, filepath.Join(r.Dir, "train.py"), strings.Replace(trainer, "SIGTERM", "SIGINT", 1), 0o644)
	r.start().read(1)
	must(t, r.Process.Signal(syscall.SIGINT))
	if got := r.read(1)[0]; got != "saved" {
		t.Errorf("it printed %q", got)
	}
	r.exits(0)
}

func TestAFirstSignalLeavesAFailedJobItsGrace(t *testing.T) {
	r := script(t, "-n 2 --unmarked", `[ $RANK = 1 ] && { until [ -e ready ]; do sleep 0.01; done; exit 3; }
		trap 'sleep 0.7; echo saving; until [ -e signalled ]; do sleep 0.01; done; sleep 0.3; echo saved; kill -SEGV $$' TERM
		touch ready; while :; do sleep 0.05; done`).start()
	r.read(1)
	must(t, r.Process.Signal(syscall.SIGTERM))
	write(t, filepath.Join(r.Dir, "signalled"), "", 0o644)
	r.exits(3, "tutti: rank 1 ").prints("saved")
}

func TestTheDefaultGraceOutlastsASlowSave(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for seconds")
	}
	t.Parallel()
	r := script(t, "-n 1", strings.Replace(saver(syscall.SIGTERM), "sleep 0.2", "sleep 8", 1)).start()
	r.read(1)
	must(t, r.Process.Signal(syscall.SIGTERM))
	r.exits(0).prints("saved")
}

func TestSignalsArePassedOn(t *testing.T) {
	r := script(t, "-n 2 --restarts 1 --grace 1m", `trap 'echo usr1' USR1; trap 'echo saved; exit 0' TERM
		(trap '' USR1; echo ready; exec sleep 600) & while :; do wait; done`).start()
	r.read(2)
	must(t, r.Process.Signal(syscall.SIGUSR1))
	if got := r.read(2); !slices.Equal(got, []string{"[0] usr1", "[1] usr1"}) {
		t.Errorf("got %q", got)
	}
	must(t, r.Process.Signal(syscall.SIGTERM))
	r.exits(0).prints("[0] saved", "[1] saved")

	r = script(t, "-n 2 --restarts 1", `echo ready; exec sleep 600`).start()
	r.read(2)
	must(t, syscall.Kill(-r.Process.Pid, syscall.SIGINT))
	r.exits(130).prints()
}

// saver is a script for a rank that takes a moment to save its state when it gets the signal.
func saver(sig syscall.Signal) string {
	return fmt.Sprintf(`trap 'sleep 0.2; echo saved; exit 0' %d; echo $PPID; while :; do sleep 0.05; done 2>/dev/null`, sig)
}

func TestRanksKeepTheirGraceWhenTheAgentIsSignalled(t *testing.T) {
	terminateAgent := func(r *run) *run {
		agent, err := strconv.Atoi(r.start().read(1)[0])
		must(t, err)
		must(t, syscall.Kill(agent, syscall.SIGTERM))
		return r
	}
	terminateAgent(script(t, "-n 1 --grace 1m", saver(syscall.SIGTERM))).exits(0).prints("saved")
	terminateAgent(script(t, "-n 1 --grace 0s", `trap '' TERM; echo $PPID; exec sleep 600`)).exits(137, "SIGKILL", "killed rank 0")
}

func TestProgramBehindAScriptGetsItsGrace(t *testing.T) {
	r := script(t, "-n 1 --grace 1m", `sh -c 'trap "sleep 1; echo saved; exit" TERM; echo ready; while :; do sleep 0.1; done'; true`).start()
	r.read(1)
	must(t, r.Process.Signal(syscall.SIGTERM))
	r.exits(143).prints("saved")
}

func TestSuspendingTheLauncherSuspendsTheRanks(t *testing.T) {
	r := script(t, "-n 1", `echo $$; exec sleep 600`).start()
	rank, _ := strconv.Atoi(r.read(1)[0])
	stopped := func(pid int) bool { return slices.Contains(processesWith("status", "State:\tT"), pid) }
	must(t, r.Process.Signal(syscall.SIGTSTP))
	eventually(t, "both are stopped", func() bool { return stopped(rank) && stopped(r.Process.Pid) })
	must(t, r.Process.Signal(syscall.SIGCONT))
	eventually(t, "the rank runs", func() bool { return !stopped(rank) })
	must(t, r.Process.Signal(syscall.SIGTERM))
	r.exits(143)
}

// afterRankOne lets rank 1 do something, and has the others wait until it has ended.
func afterRankOne(action string) string {
	return `if [ $RANK = 1 ]; then echo $$ >pid; ` + action + `; fi
		until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done; `
}

func TestKeepGoing(t *testing.T) {
	script(t, "-n 3 --keep-going", afterRankOne("kill -9 $$")+"sleep 0.3; echo done").
		exits(0, "SIGKILL; the others go on", "2 of 3 ranks finished").prints("[0] done", "[2] done")
	script(t, "-n 3 --keep-going", afterRankOne("exit 4")+"exit 5").exits(4, "rank 1 (host ")
	script(t, "-n 2 --keep-going", afterRankOne("exit 0")+"exit 5").exits(5, "rank 0 (host ")
}

func TestKeepGoingDoesNotWaitForAFrozenRank(t *testing.T) {
	t.Parallel()
	script(t, "-n 2 --keep-going", `[ $RANK = 0 ] || kill -STOP $$`).exits(0, "still stopped")
}

func TestRestarts(t *testing.T) {
	const twice = `echo $TUTTI_TOKEN >>tokens; if [ $TUTTI_RESTART = 2 ]; then echo done; exit; fi
		[ $RANK = 1 ] && exit 3; exec sleep 600`
	r := script(t, "-n 2 --restarts 5", twice).exits(0, "status 3", "restarting all ranks (2 of 5)").prints("[0] done", "[1] done")
	tokens, err := os.ReadFile(filepath.Join(r.Dir, "tokens"))
	if distinct := slices.Compact(sortedLines(string(tokens))); err != nil || len(distinct) != 3 {
		t.Errorf("three attempts had the tokens %q (%v)", distinct, err)
	}
	script(t, "-n 2 --restarts 1", twice).exits(3).prints()
}

func TestRanksShareTheCores(t *testing.T) {
	cores := min(runtime.NumCPU(), 16)
	distinct := func(flags string) int {
		r := tutti(t, flags+" --unmarked", "grep", "Cpus_allowed:", "/proc/self/status").exits(0)
		return len(slices.Compact(sortedLines(r.stdout.String())))
	}
	if n := distinct(fmt.Sprint("-n ", cores)); n != cores {
		t.Errorf("%d ranks have %d shares", cores, n)
	}
	if n := distinct(fmt.Sprint("--no-bind -n ", cores)); n != 1 {
		t.Errorf("unbound ranks have %d shares", n)
	}
}

func TestOneNodesShare(t *testing.T) {
	const show = `echo $RANK $LOCAL_RANK $WORLD_SIZE $TUTTI_ADDR $MASTER_ADDR $MASTER_PORT ${TUTTI_TOKEN-none}`
	script(t, "-n 2 --nodes 3 --node-rank 1 --addr [fd00::1]:7000", show).exits(0).
		prints("[2] 2 0 6 [fd00::1]:7000 fd00::1 7001 none", "[3] 3 1 6 [fd00::1]:7000 fd00::1 7001 none")
	script(t, "-n 1", show).with("PET_NNODES=2:2", "PET_NODE_RANK=1", "PET_MASTER_ADDR=a", "PET_MASTER_PORT=29500", "TUTTI_TOKEN=t").
		exits(0).prints("[1] 1 0 2 a:29501 a 29500 t")
}
