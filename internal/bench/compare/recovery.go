//go:build linux

package main

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/bench"
)

//go:embed recovery_worker.py
var recoveryWorker string

// The aims: a pause beyond a step in seconds, the share of steps kept, and a step's time over DDP's.
const (
	longestPause = 0.25
	leastKept    = 0.99
	mostOverDDP  = 1.03
)

// recovery times what a lost rank costs a PyTorch job of three, and what readiness for that costs.
func (r *run) recovery() error {
	if r.PyTorch == "" {
		return errors.New("say where PyTorch is installed with --pytorch, or use make compare")
	}
	python := filepath.Join(r.PyTorch, "bin", "python")
	rows := [][]string{{"system", "a step", "from a kill to the next step", "most", "beyond a step", "a join, beyond a step"}}
	var lost []float64 // tutti's, and then the others'
	for _, s := range []struct {
		name     string
		launcher []string
	}{
		{"tutti", []string{python, "-m", "tutti", "run", "-n", "3", "--elastic", "2", "--", python}},
		{"torchrun", []string{python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "3", "--max-restarts", "1000", "--local-addr", "localhost"}},
		{"torchft", []string{filepath.Join(r.TorchFT, "bin", "python")}},
	} {
		if !r.wants(&peer{name: s.name}) {
			continue
		}
		var steps, kills, joins []float64
		if err := r.withTraining(s.name, s.launcher, func(t *trainingJob) {
			for range r.Runs {
				step := t.steady()
				kill, join := t.loseOne(step)
				if steps, kills = append(steps, step.Seconds()), append(kills, kill.Seconds()); join > 0 {
					joins = append(joins, join.Seconds())
				}
			}
		}); err != nil {
			return err
		}
		step, kill := bench.Median(steps), bench.Median(kills)
		cell := func(seconds float64) string {
			if s.name != "tutti" {
				return fmt.Sprintf("%.3f", seconds)
			}
			return r.judge(fmt.Sprintf("%.3f", seconds), seconds <= longestPause)
		}
		row := []string{s.name, median(steps), median(kills), fmt.Sprintf("%.3f", slices.Max(kills)), cell(kill - step), ""}
		if joins != nil { // two ranks have gone on alone
			row[5] = cell(bench.Median(joins) - step)
		}
		rows, lost = append(rows, row), append(lost, kill)
	}
	r.printTable("A kill -9 in PyTorch, in seconds (3 ranks on 2 cores)", rows)
	if !r.wants(&peer{name: "tutti"}) {
		return nil
	}
	return r.readiness(python, lost)
}

// readiness prints tutti's other figures.
func (r *run) readiness(python string, lost []float64) error {
	rows := [][]string{{"tutti.Elastic", "figure", "aim"}}
	if len(lost) > 1 {
		share := lost[0] / slices.Min(lost[1:])
		rows = append(rows, []string{"from a kill to the next step, over the best peer's", r.judge(fmt.Sprintf("%.2f", share), share <= 0.5), "0.5"})
	}
	if err := r.withTraining("tutti-forked", []string{python}, func(t *trainingJob) {
		steps := 15 * r.Runs
		kept := t.loseOneInEach(t.steady(), steps)
		rows = append(rows, []string{fmt.Sprintf("steps kept of %d, with a kill in each", steps), r.judge(fmt.Sprintf("%.3f", kept), kept >= leastKept), fmt.Sprint(leastKept)})
	}); err != nil {
		return err
	}
	elastic := torchPeer("tutti-elastic", "elastic", true)
	results, err := r.measure([]*peer{torchTutti, elastic}, 2, r.cpusFor(2, 0), []order{{operation: "ddp", size: 16 * bench.MiB}})
	if err != nil {
		return err
	}
	if times := results[0].times; times[elastic] != nil && times[torchTutti] != nil {
		ratio := bench.Median(times[elastic]) / bench.Median(times[torchTutti])
		rows = append(rows, []string{fmt.Sprintf("a step of 2 ranks with no failure, over DDP's %s µs on tutti", median(times[torchTutti])),
			r.judge(fmt.Sprintf("%.3f", ratio), ratio <= mostOverDDP), fmt.Sprint(mostOverDDP)})
	}
	r.printTable("Training that loses no step", rows)
	return nil
}

// A stepReport is what a rank of recovery_worker.py says after a step.
type stepReport struct {
	Pid, Step, Passes, Size int
	Group                   string
	At                      int64
}

func (s stepReport) time() time.Time { return time.Unix(0, s.At) }

// A trainingJob is a job of recovery_worker.py. After an error, its methods return at once.
type trainingJob struct {
	reports net.PacketConn
	latest  stepReport
	ranks   map[int]stepReport // the latest of each process in the latest group
	err     error
}

func (r *run) withTraining(system string, launcher []string, use func(*trainingJob)) error {
	script, socket := filepath.Join(r.dir, "recovery_worker.py"), filepath.Join(r.dir, system+".reports")
	reports, err := net.ListenPacket("unixgram", socket)
	if err = errors.Join(err, os.WriteFile(script, []byte(recoveryWorker), 0o666)); err != nil {
		return err
	}
	defer reports.Close()
	var output bytes.Buffer
	cmd := exec.Command(launcher[0], append(launcher[1:], script, system, socket)...)
	cmd.Env = append(os.Environ(), "GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "OMP_NUM_THREADS=1")
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr, cmd.WaitDelay = &output, &output, &syscall.SysProcAttr{Setpgid: true}, time.Second
	if err := cmd.Start(); err != nil {
		return err
	}
	t := &trainingJob{reports: reports}
	use(t)
	reports.Close()                                     // which ends the ranks
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // unless it has ended
	if _ = cmd.Wait(); t.err != nil {
		return fmt.Errorf("%s: %w\n%s", system, t.err, output.Bytes()[max(0, output.Len()-8000):])
	}
	return nil
}

// await returns the first report that is wanted.
func (t *trainingJob) await(wanted func(stepReport) bool) stepReport {
	t.reports.SetReadDeadline(time.Now().Add(2 * time.Minute))
	for datagram := make([]byte, 1024); t.err == nil; {
		var s stepReport
		n, _, err := t.reports.ReadFrom(datagram)
		if t.err = err; err == nil {
			t.err = json.Unmarshal(datagram[:n], &s)
		}
		if s.Group != t.latest.Group {
			t.ranks = map[int]stepReport{}
		}
		if t.latest = s; t.err == nil {
			if t.ranks[s.Pid] = s; wanted(s) {
				break
			}
		}
	}
	return t.latest
}

// steady waits for some steps of three ranks, and returns the time of one.
func (t *trainingJob) steady() time.Duration {
	const steps = 10
	for t.err == nil {
		first := t.await(func(s stepReport) bool { return s.Size == 3 && len(t.ranks) == 3 })
		last := t.await(func(s stepReport) bool {
			return s.Group != first.Group || s.Pid == first.Pid && s.Step == first.Step+steps
		})
		if last.Group == first.Group {
			return last.time().Sub(first.time()) / steps
		}
	}
	return 0
}

// kill kills the rank that has reported last, at any moment within some time.
func (t *trainingJob) kill(within time.Duration) time.Time {
	time.Sleep(rand.N(within + 1))
	now := time.Now()
	if t.err == nil {
		t.err = syscall.Kill(t.latest.Pid, syscall.SIGKILL)
	}
	return now
}

// loseOne returns the time from a kill to the end of the first step without that rank, and the time from the last step
// without its replacement to the end of the first with it.
func (t *trainingJob) loseOne(step time.Duration) (kill, join time.Duration) {
	group, reached := t.latest.Group, t.latest.Step
	killed := t.kill(step)
	before := t.await(func(s stepReport) bool { return s.Group != group })
	kill = before.time().Sub(killed)
	if before.Size < 3 {
		if before.Step < reached && t.err == nil {
			t.err = errors.New("the survivors have begun again")
		}
		after := t.await(func(s stepReport) bool {
			if s.Size < 3 && s.Step > before.Step {
				before = s
			}
			return s.Size == 3 && s.Step > before.Step
		})
		join = after.time().Sub(before.time())
	}
	return kill, join
}

// loseOneInEach returns the share of the ranks' passes that became steps, in a job that waits for each replacement.
func (t *trainingJob) loseOneInEach(step time.Duration, steps int) float64 {
	var passes, applied int
	seen := map[int]stepReport{}
	for range steps {
		victim := t.latest
		t.kill(step)
		t.await(func(s stepReport) bool {
			if earlier, ok := seen[s.Pid]; ok {
				passes, applied = passes+s.Passes-earlier.Passes, applied+s.Step-earlier.Step
			}
			seen[s.Pid] = s
			return s.Step > victim.Step && s.Pid != victim.Pid
		})
	}
	return float64(applied) / float64(passes)
}
