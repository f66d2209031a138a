package job

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job/status"
	"github.com/tutti/tutti/internal/testenv"
)

type reporter struct {
	recorder
	status.Activity
}

func (r *reporter) Status() []byte {
	text, _ := json.Marshal(r.Activity)
	return text
}

// awaitStatus asks the process pid until what it prints has all of parts. On a loaded machine, any rank
// may be too late for one query.
func awaitStatus(t *testing.T, pid int, parts ...string) {
	t.Helper()
	if !abstractSockets {
		t.Skip("the status needs Linux")
	}
	for start := time.Now(); ; {
		jobs, _, err := status.Ask(pid)
		if err != nil {
			t.Fatal(err)
		}
		var text strings.Builder
		for _, job := range jobs {
			job.Print(&text)
		}
		missing := false
		words := strings.Join(strings.Fields(strings.ReplaceAll(text.String(), "\n", " | ")), " ")
		for _, part := range parts {
			missing = missing || !strings.Contains(words, part)
		}
		if !missing {
			return
		}
		if time.Since(start) > patience {
			t.Fatalf("the status is\n%swhich lacks one of %q", &text, parts)
		}
	}
}

func TestStatusMarksTheStraggler(t *testing.T) {
	const size, late = 12, 5
	jobs, err := Local(testContext(t), size, testConfig("tcp"))
	if err != nil {
		t.Fatal(err)
	}
	defer closeAll(jobs)
	var rows []string
	for rank, j := range jobs {
		r := &reporter{Activity: status.Activity{Call: "Barrier #7", Calls: 7, Waited: 90 * time.Second, WaitingFor: []int{(rank + 1) % size}}}
		row := fmt.Sprintf("Barrier #7 1m30s waits for %d |", (rank+1)%size)
		if rank == late {
			r.Activity, row = status.Activity{Calls: 6}, "none, after #6 - <- straggler |"
		}
		r.events = make(chan string, size)
		j.Start(r)
		rows = append(rows, fmt.Sprintf("| %d %s %d %s", rank, hostname(), os.Getpid(), row))
	}
	awaitStatus(t, os.Getpid(), rows...)
	for _, j := range jobs {
		j.mu.Lock()
		if len(j.peers) > 8 {
			t.Errorf("after a query, rank %d has %d peers", j.Rank(), len(j.peers))
		}
		j.mu.Unlock()
	}
}

func TestStatusOfAJobInTrouble(t *testing.T) {
	t.Parallel()
	env := []string{"TUTTI_ADDR=" + reserve(t), "TUTTI_TIMEOUT=off"}
	ranks := []*process{startRank(t, here, 0, 3, env...), startRank(t, here, 1, 3, env...)}
	awaitStatus(t, ranks[1].cmd.Process.Pid, "Join", "waits for rank 2 |")

	ranks = append(ranks, startRank(t, here, 2, 3, env...))
	for _, p := range ranks {
		p.expect(t, "joined")
	}
	ranks[0].signal(syscall.SIGSTOP)
	ranks[2].signal(syscall.SIGKILL)
	awaitStatus(t, ranks[1].cmd.Process.Pid,
		fmt.Sprint(ranks[0].cmd.Process.Pid, " - - <- straggler: no answer"), fmt.Sprint(ranks[2].cmd.Process.Pid, " - - exited"))
	if !testing.Short() {
		out, err := exec.Command(testenv.Build(t, "cmd/tutti"), "status", "--json", fmt.Sprint(ranks[0].cmd.Process.Pid)).CombinedOutput()
		requireParts(t, fmt.Sprint(string(out), err), "is a rank, but gives no answer", "exit status 1")
	}
	if jobs, silent, _ := status.Ask(ranks[0].cmd.Process.Pid); len(jobs) > 0 || len(silent) != 1 {
		t.Errorf("a stopped process gave %v, and %v were silent", jobs, silent)
	}
}
