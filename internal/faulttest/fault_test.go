package faulttest

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

var (
	faults    = flag.Int("faults", 18, "how many faults to inject")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first")
	atOnce    = flag.Int("jobs", 6, "how many jobs run at a time")
	timeout   = flag.Duration("silence", 4*time.Second, "the jobs' TUTTI_TIMEOUT")
)

const (
	hosts     = 3
	portsEach = 20

	// patience is how long a job may take to do anything, generously enough for a loaded machine.
	patience = time.Minute
)

var kinds = []string{"kill", "freeze", "cut"}

func TestFaults(t *testing.T) {
	if testing.Short() {
		t.Skip("takes half a minute")
	}
	testenv.Program(t, "nft")
	if !(testenv.Cluster{Hosts: hosts}).Enter(t) {
		return
	}
	var mu sync.Mutex
	delays := map[string][]time.Duration{}
	slots := make(chan struct{}, *atOnce)
	var jobs sync.WaitGroup
	stalls := watchForStalls(t)
	for i := range *faults {
		slots <- struct{}{}
		jobs.Go(func() {
			defer func() { <-slots }()
			seed := *firstSeed + uint64(i)
			kind := kinds[seed/3%3] // seed%3 chooses the memory
			t.Run(fmt.Sprintf("%d/%s", seed, kind), func(t *testing.T) {
				delay := (&trial{T: t, seed: seed, random: rand.New(rand.NewPCG(seed, 2)), port: 10000 + i%1000*portsEach, stalls: stalls, timeout: *timeout}).run(kind)
				mu.Lock()
				defer mu.Unlock()
				delays[kind] = append(delays[kind], delay)
			})
		})
	}
	jobs.Wait()
	for kind, list := range delays {
		slices.Sort(list)
		t.Logf("%s, %d times: the last rank knew after %v (median), %v (most)", kind, len(list), list[len(list)/2], list[len(list)-1])
	}
}

// A trial is one job and one fault.
type trial struct {
	*testing.T
	seed    uint64
	random  *rand.Rand
	port    int // the first of its range
	ranks   []*process
	stalls  *stalls
	timeout time.Duration
	env     []string
	filters int
}

type process struct {
	*exec.Cmd
	rank, host int
	stdin      io.Writer
	reports    *json.Decoder
	stderr     bytes.Buffer
}

// run returns how long it took until all survivors had an error.
func (t *trial) run(kind string) time.Duration {
	t.start(3 + t.random.IntN(3))
	for _, p := range t.ranks {
		if r := t.next(p); r.Error != "" {
			t.Fatalf("rank %d could not begin: %s", p.rank, r.Error)
		}
	}
	time.Sleep(time.Duration(t.random.Int64N(int64(40 * time.Millisecond))))
	struck := time.Now()
	survivors, victims := t.strike(kind)
	inEffect := time.Now()

	var delay time.Duration
	for _, rank := range survivors {
		r := t.next(t.ranks[rank])
		if r.At.Before(struck) || !slices.Contains(victims, r.Blamed) {
			t.Fatalf("ranks %v were struck, and %v later rank %d said: %s", victims, r.At.Sub(struck), rank, r.Error)
		}
		delay = max(delay, r.At.Sub(inEffect))
	}
	limit := *timeout
	if kind == "kill" {
		limit = time.Second
	}
	t.stalls.expectWithin(t.T, limit, inEffect, delay)
	for _, rank := range survivors {
		if r := t.next(t.ranks[rank]); !slices.Equal(r.Members, survivors) {
			t.Fatalf("rank %d shrank to %v, want %v: %s", rank, r.Members, survivors, r.Error)
		}
	}
	if kind != "kill" {
		t.expectExcluded(victims)
	}
	for _, rank := range survivors {
		fmt.Fprintln(t.ranks[rank].stdin)
	}
	for _, rank := range survivors {
		t.expectExit(t.ranks[rank])
	}
	return delay
}

func (t *trial) start(size int) {
	placement := []int{0, 1}
	for len(placement) < size {
		placement = append(placement, t.random.IntN(hosts))
	}
	t.random.Shuffle(size, func(i, j int) { placement[i], placement[j] = placement[j], placement[i] })
	for rank, host := range placement {
		p := &process{Cmd: exec.Command("ip", "netns", "exec", fmt.Sprint("host", host), os.Args[0]), rank: rank, host: host}
		p.Env = append(os.Environ(), fmt.Sprint(seedVariable, "=", t.seed), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
			fmt.Sprintf("TUTTI_ADDR=10.88.0.%d:%d", placement[0]+1, t.port), fmt.Sprintf("TUTTI_PORTS=%d-%d", t.port+1, t.port+portsEach-1),
			fmt.Sprint("TUTTI_TOKEN=fault", t.seed), fmt.Sprint("TUTTI_TIMEOUT=", t.timeout))
		p.Env = append(p.Env, t.env...)
		p.Stderr = &p.stderr
		stdout, err := p.StdoutPipe()
		if err == nil {
			p.stdin, err = p.StdinPipe()
		}
		if err == nil {
			err = p.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		p.reports, t.ranks = json.NewDecoder(stdout), append(t.ranks, p)
		stuck := time.AfterFunc(patience, func() { _ = p.Process.Signal(syscall.SIGQUIT) }) // for its stacks
		t.Cleanup(func() {
			stuck.Stop()
			_ = p.Process.Kill()
			if _ = p.Wait(); t.Failed() {
				t.Logf("rank %d on host %d: %s", rank, host, &p.stderr)
			}
		})
	}
}

// strike injects the fault, and returns the ranks that have a quorum, and the others.
func (t *trial) strike(kind string) (survivors, victims []int) {
	victim := t.ranks[t.random.IntN(len(t.ranks))]
	for _, p := range t.ranks {
		if p == victim || kind == "cut" && p.host == victim.host {
			victims = append(victims, p.rank)
		} else {
			survivors = append(survivors, p.rank)
		}
	}
	if len(victims) > len(survivors) || len(victims) == len(survivors) && victims[0] == 0 {
		survivors, victims = victims, survivors
	}
	var err error
	switch kind {
	case "kill":
		err = victim.Process.Kill()
	case "freeze":
		err = victim.Process.Signal(syscall.SIGSTOP)
	case "cut":
		err = t.filter(victim.host, fmt.Sprintf("%d-%d", t.port, t.port+portsEach-1), "drop")
	}
	if err != nil {
		t.Fatal(err)
	}
	return survivors, victims
}

// filter applies a verdict to the packets to and from a host that have some ports, given as an element of a set.
func (t *trial) filter(host int, ports, verdict string) error {
	nft := func(script string) error {
		cmd := exec.Command("ip", "netns", "exec", fmt.Sprint("host", host), "nft", "-f", "-")
		cmd.Stdin = strings.NewReader(script)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("nft: %w: %s", err, out)
		}
		return nil
	}
	t.filters++
	table := fmt.Sprintf("inet cut%d_%d", t.seed, t.filters)
	script := fmt.Sprintf("add table %s\nadd set %[1]s ports { type inet_service; flags interval, timeout; elements = { %s }; }\n", table, ports)
	for hook, side := range map[string]string{"input": "iifname", "postrouting": "oifname"} {
		if hook == "postrouting" && verdict != "drop" { // or the answers would be held back
			continue
		}
		script += fmt.Sprintf("add chain %s %s { type filter hook %[2]s priority 0; }\n", table, hook)
		for _, end := range []string{"sport", "dport"} {
			script += fmt.Sprintf("add rule %s %s %s eth0 tcp %s @ports %s\n", table, hook, side, end, verdict)
		}
	}
	t.Cleanup(func() { _ = nft("delete table " + table + "\n") }) // it only keeps the rules short
	return nft(script)
}

// expectExcluded lets ranks run on that the others have gone on without.
func (t *trial) expectExcluded(ranks []int) {
	for _, rank := range ranks {
		p := t.ranks[rank]
		_ = p.Process.Signal(syscall.SIGCONT) // one that was not frozen may have exited
		failed, shrunk := t.next(p), t.next(p)
		if failed.Error == "" || shrunk.Error == "" {
			t.Fatalf("rank %d was excluded, yet went on with %v after the error %q", rank, shrunk.Members, failed.Error)
		}
		t.expectExit(p)
	}
}

func (t *trial) next(p *process) (r report) {
	if err := p.reports.Decode(&r); err != nil {
		t.Fatalf("rank %d has ended: %v", p.rank, p.Wait())
	}
	return r
}

func (t *trial) expectExit(p *process) {
	if err := p.Wait(); err != nil {
		t.Fatalf("rank %d: %v", p.rank, err)
	}
}
