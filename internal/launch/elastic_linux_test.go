package launch_test

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func memberProgram(t *testing.T) string { return testenv.Build(t, "internal/launch/testdata/member") }

// watched is a running command whose output, of both kinds, a test can read at any time.
type watched struct {
	*run
	mu   sync.Mutex
	text bytes.Buffer
}

func (w *watched) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *watched) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

func watch(r *run) *watched {
	r.t.Helper()
	w := &watched{run: r}
	r.Stdout, r.Stderr = w, w
	must(r.t, r.Start())
	r.t.Cleanup(func() {
		if r.t.Failed() {
			r.t.Logf("%v printed:\n%s", r.Args[1:], w)
		}
	})
	return w
}

// elastic starts a job of members. Each is run by a shell script, in which $0 is the program.
func elastic(t *testing.T, flags, text string, env ...string) *watched {
	t.Helper()
	return watch(tutti(t, flags, "sh", "-c", text, memberProgram(t)).with(env...))
}

const direct = `exec "$0"`

// says waits for a match of a pattern, and returns its last group.
func (w *watched) says(pattern string) string {
	w.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	eventually(w.t, "the output has "+pattern, func() bool { match = re.FindStringSubmatch(w.String()); return match != nil })
	return match[len(match)-1]
}

var memberLine = regexp.MustCompile(`(?m)^(?:\[(\d+)\] )?(\d+) of (\d+)$`)

// members waits until the given ranks have live processes other than those named as gone, which all say that the job has
// the size. It returns their pids by rank.
func (w *watched) members(size int, ranks []int, gone ...int) (pids map[int]int) {
	w.t.Helper()
	eventually(w.t, fmt.Sprintf("ranks %v are among %d members", ranks, size), func() bool {
		pids = map[int]int{}
		for _, match := range memberLine.FindAllStringSubmatch(w.String(), -1) {
			rank, _ := strconv.Atoi(match[1])
			if pids[rank], _ = strconv.Atoi(match[2]); match[3] != strconv.Itoa(size) {
				delete(pids, rank)
			}
		}
		return !slices.ContainsFunc(ranks, func(rank int) bool { return pids[rank] == 0 || slices.Contains(gone, pids[rank]) })
	})
	return pids
}

// formed waits until the launcher has seen its job of the given size form, and returns the pids of the ranks.
func (w *watched) formed(size int) map[int]int {
	w.t.Helper()
	w.says("tutti: to add ranks")
	return w.members(size, upTo(size))
}

func upTo(n int) (ranks []int) {
	for rank := range n {
		ranks = append(ranks, rank)
	}
	return ranks
}

func (w *watched) signal(sig syscall.Signal, pids ...int) {
	w.t.Helper()
	for _, pid := range pids {
		must(w.t, syscall.Kill(pid, sig))
	}
}

func (w *watched) create(name string) { write(w.t, filepath.Join(w.Dir, name), "", 0o644) }

// ends waits for the end, and checks the status and that the output matches each pattern.
func (w *watched) ends(status int, patterns ...string) {
	w.t.Helper()
	w.exits(status)
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(w.String()) {
			w.t.Errorf("the output lacks %s", pattern)
		}
	}
}

// finishes has the members finish, and checks how many of this launcher's do.
func (w *watched) finishes(members int) {
	w.t.Helper()
	w.create("finish")
	if w.ends(0); strings.Count(w.String(), "finished\n") != members {
		w.t.Errorf("it is not %d members that have finished", members)
	}
}

func parentOf(t *testing.T, pid int) (parent int) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	must(t, err)
	_, err = fmt.Sscanf(string(stat[bytes.LastIndexByte(stat, ')'):]), ") %s %d", new(string), &parent)
	must(t, err)
	return parent
}

func isGone(pid int) bool { return syscall.Kill(pid, 0) != nil }

// The job's port is open at all addresses, so even one host is a test host.
func TestElasticOnOneHost(t *testing.T) {
	if !enter(t) {
		return
	}
	all := upTo(3)
	t.Run("ranks are replaced more often than the limit", func(t *testing.T) {
		w := elastic(t, "-n 3 --elastic 2", `echo restart $TUTTI_RESTART on $LOCAL_RANK; exec "$0"`)
		pids := w.formed(3)
		agent := parentOf(t, pids[0])
		files := func() int {
			open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", agent))
			must(t, err)
			return len(open)
		}
		before := files()
		for _, rank := range []int{1, 2, 0, 0, 0, 0, 0, 0, 0, 0} {
			w.signal(syscall.SIGKILL, pids[rank])
			w.says(fmt.Sprintf(`tutti: rank %d \(host host0, pid %d\) was killed by SIGKILL; starting it again`, rank, pids[rank]))
			pids = w.members(3, all, pids[rank])
		}
		eventually(t, "the agent has closed the files of lost ranks", func() bool { return files() <= before })
		w.says(`\[0\] restart 8 on 0\n`)
		w.finishes(3)
	})
	t.Run("a rank below a wrapper, and its helpers", func(t *testing.T) {
		w := elastic(t, "-n 3 --elastic 1", `sleep 600 & echo helper $!; timeout 600 "$0"`)
		pids := w.formed(3)
		helper, _ := strconv.Atoi(w.says(`\[1\] helper (\d+)`))
		w.signal(syscall.SIGUSR1, pids[1])
		w.says(`rank 1 \(host host0, pid \d+\) exited with status 1; starting it again\n`)
		eventually(t, "the helper is gone", func() bool { return isGone(helper) })
		pids = w.members(3, all, pids[1])
		w.signal(syscall.SIGTERM, pids[0])
		w.says(`\[0\] left`)
		w.members(3, all, pids[0])
		w.finishes(3)
	})
	t.Run("a frozen rank", func(t *testing.T) {
		w := elastic(t, "-n 3 --elastic 2", `"$0"; exit`, "TUTTI_TIMEOUT=3s")
		frozen := w.formed(3)[0]
		w.signal(syscall.SIGSTOP, frozen)
		w.says(`rank 0 \(host host0, pid \d+\) was excluded by the others \(.+\), and was killed; starting it again`)
		if w.members(3, all, frozen); !isGone(frozen) {
			t.Error("the frozen process is left")
		}
		w.finishes(3)
	})
	t.Run("a wrapper that outlives its rank", func(t *testing.T) {
		w := elastic(t, "-n 3 --elastic 1 --grace 100ms", `[ $RANK = 2 ] && exec "$0"; "$0" || sleep 600`)
		pids := w.formed(3)
		w.signal(syscall.SIGKILL, pids[1], pids[2])
		w.says(`rank 1 \(host host0, pid \d+\) is no longer in the job, and was killed; starting it again`)
		w.members(3, all, pids[1], pids[2])
		w.finishes(3)
	})
	t.Run("a frozen newcomer", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 1", `[ $TUTTI_RESTART = 1 ] && kill -STOP $$; exec "$0"`, "TUTTI_TIMEOUT=2s")
		lost := w.formed(2)[1]
		w.signal(syscall.SIGKILL, lost)
		w.says(`rank 1 .* gave no sign of life for 4s, and was killed; starting it again`)
		w.members(2, upTo(2), lost)
		w.finishes(2)
	})
	const broken = `[ $TUTTI_RESTART = 0 ] && exec "$0"; echo no device; exit 7`
	t.Run("a rank that keeps failing", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 1", broken)
		w.signal(syscall.SIGKILL, w.formed(2)[1])
		w.says(`(?s)status 7; starting it again in 500ms.*in 1s.*in 2s.*in 4s.*status 7; it has failed 6 times in a row, and is not started again`)
		if w.finishes(1); strings.Count(w.String(), "no device") != 5 {
			t.Error("it was not started five times")
		}
	})
	t.Run("too few are left", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 2", broken, "TUTTI_TIMEOUT=3s")
		w.signal(syscall.SIGKILL, w.formed(2)[1])
		w.ends(7, `\[0\] left\n`, `tutti: for 3s the job has had only 1 of the 2 ranks that --elastic needs; rank 1 .* status 7; its last lines:\n    no device\n$`)
	})
	t.Run("a replacement starts slowly", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 2", `[ $TUTTI_RESTART = 0 ] || sleep 4; exec "$0"`, "TUTTI_TIMEOUT=2s")
		lost := w.formed(2)[1]
		w.signal(syscall.SIGKILL, lost)
		w.says("has joined the job")
		w.finishes(2)
	})
	t.Run("another launcher's replacement starts slowly", func(t *testing.T) {
		const slow = `[ $TUTTI_RESTART = 0 ] || sleep 4; exec "$0"`
		first := elastic(t, "-n 2 --elastic 2 --port 7001", broken, "TUTTI_TIMEOUT=2s")
		own := first.formed(2)[1]
		second := elastic(t, "-n 2 --elastic 2 --join localhost:7001", slow, "TUTTI_TIMEOUT=2s")
		added := second.members(4, upTo(2))
		first.says("2 of them started elsewhere")
		first.signal(syscall.SIGKILL, own, added[0], added[1])
		second.members(3, upTo(2), added[0], added[1])
		first.finishes(1)
		second.ends(0)
	})
	t.Run("none is left", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 1", direct, "TUTTI_TIMEOUT=1h")
		pids := w.formed(2)
		w.create("closed")
		w.signal(syscall.SIGUSR1, pids[0], pids[1])
		w.ends(1, `tutti: no member of the job is left; rank \d .* exited with status 1; its last lines:\n(.*\n)*.*the program's own error\n$`)
	})
	t.Run("all restart when none is left", func(t *testing.T) {
		w := elastic(t, "-n 1 --elastic 1 --restarts 1", direct)
		first := w.formed(1)[0]
		w.signal(syscall.SIGKILL, first)
		w.says(`no member of the job is left; rank 0 .* SIGKILL(?s:.*)restarting all ranks \(1 of 1\)`)
		w.members(1, upTo(1), first)
		w.finishes(1)
	})
	// waiting returns a job of two members and a newcomer that they do not admit.
	waiting := func(t *testing.T, text string) (w *watched, newcomer int) {
		w = elastic(t, "-n 3 --elastic 1", `echo start $TUTTI_RESTART $$; `+text, "TUTTI_TIMEOUT=1h")
		pids := w.formed(3)
		w.create("closed")
		w.signal(syscall.SIGKILL, pids[2])
		newcomer, _ = strconv.Atoi(w.says(`start 1 (\d+)`))
		return w, newcomer
	}
	t.Run("a newcomer waits at the end", func(t *testing.T) {
		w, newcomer := waiting(t, direct)
		if w.finishes(2); !isGone(newcomer) {
			t.Error("the newcomer is left")
		}
	})
	t.Run("work after the job is waited for, and its failure counts", func(t *testing.T) {
		w, newcomer := waiting(t, `"$0" || exit; [ $RANK = 1 ] && exit 0; until [ -e go ]; do sleep 0.05; done; echo disk full; exit 9`)
		w.create("finish")
		eventually(t, "the newcomer is gone", func() bool { return isGone(newcomer) })
		w.create("go")
		w.ends(9, `tutti: rank 0 .* status 9; its last lines:\n(.*\n)*    disk full\n$`)
	})
	t.Run("SIGTERM", func(t *testing.T) {
		w, _ := waiting(t, direct)
		w.members(2, upTo(2))
		w.signal(syscall.SIGTERM, w.Process.Pid)
		if w.ends(143, `\[0\] left`, `\[1\] left`); strings.Count(w.String(), "] start") != 4 {
			t.Error("ranks that were told to end have been replaced")
		}
	})
	t.Run("an error before the job has formed", func(t *testing.T) {
		elastic(t, "-n 3 --elastic 1", `[ $RANK = 1 ] && echo typo && exit 5; exec "$0"`).
			ends(5, `tutti: rank 1 .* status 5; its last lines:\n    typo\n$`)
	})
	t.Run("a kill before the job has formed", func(t *testing.T) {
		w := elastic(t, "-n 3 --elastic 1", `[ $RANK$TUTTI_RESTART = 00 ] && kill -9 $$; exec "$0"`)
		w.formed(3)
		w.finishes(3)
	})
	t.Run("a job that is over at once", func(t *testing.T) {
		tutti(t, "-n 3 --elastic 2", sumProgram(t)).exits(0).prints(sums(3)...)
	})
	t.Run("on loopback alone", func(t *testing.T) {
		w := elastic(t, "-n 1 --elastic 1 --port 7000", direct, "TUTTI_IFACE=lo")
		if w.formed(1); strings.Fields(on(t, 0, "ss -Hlnt sport = :7000"))[3] != "127.0.0.1:7000" {
			t.Error("the job listens elsewhere")
		}
		w.finishes(1)
	})
	t.Run("a lost agent", func(t *testing.T) {
		w := elastic(t, "-n 2 --elastic 1", direct)
		w.signal(syscall.SIGKILL, parentOf(t, w.formed(2)[0]))
		w.ends(1, "no member of the job is left; lost host host0, with ranks 0, 1")
	})
}

func TestElasticOverSSH(t *testing.T) {
	if !enter(t) {
		return
	}
	t.Run("the first host is lost and comes back", func(t *testing.T) {
		plugIn := func() { must(t, exec.Command("ip", "-n", "switch", "link", "set", "port1", "master", "bridge").Run()) }
		defer plugIn()
		w := elastic(t, "--hosts host1,host2,host0 --elastic 2", direct, "TUTTI_TIMEOUT=3s")
		pids := w.formed(3)
		must(t, exec.Command("ip", "-n", "switch", "link", "set", "port1", "nomaster").Run())
		w.says(`lost host host1, with rank 0: no sign of life for 3s; trying it again`)
		on(t, 2, fmt.Sprint("kill -9 ", pids[1]))
		w.members(2, []int{1, 2}, pids[1])
		w.says(`cannot start on host1: .*; trying on`)
		plugIn()
		w.says("host host1 is back")
		w.members(3, upTo(3), pids[0])
		eventually(t, "the process that was cut off is gone", func() bool { return on(t, 1, fmt.Sprintf("ls /proc/%d/stat || :", pids[0]))[0] != '/' })
		w.finishes(3)
	})
	t.Run("a host that only the launcher reaches", func(t *testing.T) {
		testenv.Program(t, "nft")
		w := elastic(t, "--hosts host1,host0:2 --elastic 2", direct, "TUTTI_TIMEOUT=2s")
		cut := w.formed(3)[0]
		on(t, 1, `nft 'add table ip f; add chain ip f in { type filter hook input priority 0; }; add rule ip f in iifname eth0 tcp dport != 22 drop
			add chain ip f out { type filter hook output priority 0; }; add rule ip f out oifname eth0 tcp sport != 22 drop'`)
		w.members(2, []int{1, 2})
		w.says(`tutti: rank 0 \(host host1, .*; starting it again`)
		on(t, 1, "nft delete table ip f")
		if w.members(3, upTo(3), cut); regexp.MustCompile(`(?m)^tutti: rank [12] .*starting it again`).MatchString(w.String()) {
			t.Error("a rank of the larger side was replaced")
		}
		w.finishes(3)
	})
	t.Run("a host's agent is asked to end", func(t *testing.T) {
		w := elastic(t, "--hosts host1:2,host2 --elastic 1", direct)
		pids := w.formed(3)
		on(t, 1, fmt.Sprintf("kill $(cut -d' ' -f4 /proc/%d/stat)", pids[0]))
		w.says(`(?s)\] left.*\] left.*host host1 is back`)
		w.members(3, upTo(3), pids[0], pids[1])
		w.finishes(3)
	})
	t.Run("the port is free on all hosts", func(t *testing.T) {
		for port := range 3 {
			taken, err := net.Listen("tcp", fmt.Sprint(":", 40000+port))
			must(t, err)
			defer taken.Close()
		}
		script(t, "--hosts host1,host0 --elastic 1", `echo ${TUTTI_ADDR##*:}`).with("TUTTI_PORTS=40002-40003").exits(0).prints("[0] 40003", "[1] 40003")
		tutti(t, "--hosts host1,host0 --elastic 1 --port 40000", "true").exits(1, "cannot have port 40000 on host0: address already in use")
	})
	eventually(t, "the agents are gone", func() bool { return len(processesWith("cmdline", "\x00agent\x00")) == 0 })
}

func TestASecondLauncherAddsRanks(t *testing.T) {
	if !enter(t) {
		return
	}
	first := elastic(t, "-n 2 --elastic 2", `echo $TUTTI_TOKEN >token; exec "$0"`)
	pids := first.formed(2)
	flags := first.says(`tutti: to add ranks, with this ~/.tutti/token: tutti run (--elastic 2 --join 10.88.0.1:\d+) -n N -- PROGRAM\n`)
	for _, file := range []string{filepath.Join(first.Dir, "token"), filepath.Join(os.Getenv("HOME"), ".tutti/token")} {
		if secret := on(t, 0, "cat "+file); len(secret) < 20 || strings.Contains(first.String(), secret) {
			t.Errorf("the secret %q is short, or was printed", secret)
		}
	}

	stranger := prepare(t, "on", slices.Concat([]string{"host1", testenv.Build(t, "cmd/tutti"), "run", "-n", "1"}, strings.Fields(flags), []string{memberProgram(t)})...)
	stranger.with("TUTTI_TIMEOUT=2s").exits(1, "token").prints()

	on(t, 1, "hostname unknown1") // a name need not resolve
	on(t, 2, "hostname unknown2")
	second := elastic(t, flags+" --hosts host1,host2", direct)
	added := second.members(4, upTo(2))
	first.says("the job has 4 members, 2 of them started elsewhere")
	second.says(`(?s)has joined the job.*has joined the job`)
	on(t, 2, fmt.Sprint("kill -9 ", added[1]))
	second.members(4, upTo(2), added[1])

	// The first launcher's ranks come back through those of the second, which are enough for the job.
	first.members(4, upTo(2))
	first.signal(syscall.SIGKILL, pids[0], pids[1])
	first.members(4, upTo(2), pids[0], pids[1])

	first.signal(syscall.SIGKILL, first.Process.Pid)
	second.members(2, upTo(2))
	second.finishes(2)

	elastic(t, flags+" -n 1", direct, "TUTTI_TIMEOUT=1s").ends(1, "no member has answered at 10.88.0.1:")
}

func TestElasticRefusals(t *testing.T) {
	for flags, complaint := range map[string]string{
		"--elastic 1":                                                 "add -n N or hosts",
		"-n 2 --elastic 0":                                            "--elastic is 0",
		"-n 2 --elastic 3":                                            "the job starts with only 2",
		"-n 2 --elastic 1 --keep-going":                               "leave out --keep-going",
		"-n 2 --elastic 1 --debug 0":                                  "--debug holds up",
		"-n 2 --elastic 1 --servers 1":                                "cannot be used with --servers",
		"-n 2 --elastic 1 --port 65536":                               "--port is 65536",
		"-n 2 --elastic 1 --port 0":                                   "--port is 0",
		"-n 2 --port 7000":                                            "add --elastic MIN",
		"-n 2 --join localhost:7000":                                  "add --elastic MIN",
		"-n 2 --elastic 1 --join=":                                    "--join is empty",
		"-n 2 --elastic 1 --join localhost":                           "write a member's host and the job's port",
		"-n 2 --elastic 1 --join localhost:1,127.0.0.1:2":             "may differ in the host",
		"-n 2 --elastic 1 --join localhost:1 --port 2":                "have a port of their own",
		"-n 2 --elastic 1 --join localhost:1 --restarts 1":            "--restarts cannot restart",
		"-n 2 --elastic 1 --join localhost:1 --nodes 2 --node-rank 0": "leave one of them out",
	} {
		tutti(t, flags, "echo", "started").exits(1, complaint).prints()
	}
}
