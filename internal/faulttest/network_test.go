package faulttest

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/testenv"
)

var (
	disruptions   = flag.Int("disruptions", 10, "how many outages and resets to inject")
	longestOutage = flag.Float64("outage", 0.65, "of the timeout; 0.75 is promised, but leaves a loaded machine too little time to recover")
)

// enduringVariable makes a rank go on after each failure.
const enduringVariable = "FAULT_RANK_ENDURES"

// Each job meets this many, one after another.
const disruptionsEach = 2

func TestOutagesAndResetsExcludeNobody(t *testing.T) {
	if testing.Short() {
		t.Skip("takes a quarter of a minute")
	}
	testenv.Program(t, "nft")
	if !testenv.Inside() {
		t.Parallel()
	}
	if !(testenv.Cluster{Hosts: hosts}).Enter(t) {
		return
	}
	t.Setenv(enduringVariable, "1")
	slots := make(chan struct{}, *atOnce)
	var jobs sync.WaitGroup
	for i := range (*disruptions + disruptionsEach - 1) / disruptionsEach {
		slots <- struct{}{}
		jobs.Go(func() {
			defer func() { <-slots }()
			seed := *firstSeed + uint64(i)
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				(&trial{T: t, seed: seed, random: rand.New(rand.NewPCG(seed, 3)), port: 10000 + i%1000*portsEach, timeout: 2 * *timeout}).disrupt()
			})
		})
	}
	jobs.Wait()
}

// disrupt troubles a job's network in ways that pass.
func (t *trial) disrupt() {
	if t.seed%4 == 0 {
		t.env = []string{"TUTTI_TLS=1"}
	}
	t.start(3 + t.random.IntN(2))
	t.expectCalls(false)
	for i := range uint64(disruptionsEach) {
		host, longest := t.ranks[t.random.IntN(len(t.ranks))].host, time.Duration(*longestOutage*float64(t.timeout))
		length := min(time.Duration(t.random.Int64N(int64(longest)*3/2)), longest)
		switch (t.seed + i*3) % 4 {
		case 0, 1:
			t.Logf("host %d is cut off for %v", host, length)
			t.interrupt(host, "drop", length)
			t.expectCalls(false)
		case 2:
			t.Logf("host %d answers with resets for %v", host, length/4)
			t.interrupt(host, "reject with tcp reset", length/4)
			t.expectCalls(true)
		case 3:
			t.Logf("the sockets of host %d are destroyed", host)
			last := t.port + portsEach - 1
			sockets := fmt.Sprintf("( sport >= :%d and sport <= :%d ) or ( dport >= :%[1]d and dport <= :%[2]d )", t.port, last)
			if out, err := exec.Command("ip", "netns", "exec", fmt.Sprint("host", host), "ss", "-tK", sockets).CombinedOutput(); err != nil {
				t.Fatalf("ss: %v: %s", err, out)
			}
			t.expectCalls(true)
		}
		time.Sleep(t.timeout / 20) // or two outages are one to the heartbeats
	}
	fmt.Fprintln(t.ranks[0].stdin, "end")
	for _, p := range t.ranks {
		t.expectExit(p)
	}
}

// interrupt applies a verdict to this job's packets for some time. The kernel ends it, so a slow test cannot prolong it.
func (t *trial) interrupt(host int, verdict string, length time.Duration) {
	ports := fmt.Sprintf("%d-%d timeout %dms", t.port, t.port+portsEach-1, max(length.Milliseconds(), 10))
	if err := t.filter(host, ports, verdict); err != nil {
		t.Fatal(err)
	}
	time.Sleep(length)
}

// expectCalls waits until all ranks have made calls that began after now.
func (t *trial) expectCalls(mayFail bool) {
	fmt.Fprintln(t.ranks[0].stdin, "report")
	for _, p := range t.ranks {
		r := t.next(p)
		if len(r.Members) != len(t.ranks) || r.Error != "" && !mayFail {
			t.Fatalf("rank %d is left with the ranks %v, after the error %q", p.rank, r.Members, r.Error)
		}
		if r.Error != "" && (r.Blamed < 0 || !strings.Contains(r.Error, "lives, but a connection to it broke")) {
			t.Fatalf("rank %d got the error %q", p.rank, r.Error)
		}
	}
}

// endure makes calls in rounds, and shrinks after each failure. Rank 0 counts the lines of its input. At each, all ranks use
// all their links and report the first error since the line before; at "end" they return.
func (r *rank) endure(ctx context.Context, seed uint64) error {
	var lines atomic.Int64
	if r.comm.Rank() == 0 {
		go func() {
			for input := bufio.NewScanner(os.Stdin); input.Scan() && input.Text() != "end"; {
				lines.Add(1)
			}
			lines.Store(-1)
		}()
	}
	var failure error
	for first, reported, count := r.comm.Rank(), int64(0), int64(0); ; count++ {
		time.Sleep(20 * time.Millisecond)
		round := []int64{lines.Load(), count}
		err := r.comm.Broadcast(ctx, tutti.Of(round), 0)
		if err == nil && round[0] < 0 {
			return nil
		}
		for i, random := 0, rand.New(rand.NewPCG(seed, uint64(round[1]))); i < 3 && err == nil; i++ {
			err = r.call(ctx, random)
		}
		if size := r.comm.Size(); err == nil {
			err = cmp.Or(r.comm.AllToAll(ctx, tutti.Of(r.dst[:size]), tutti.Of(r.src[:size])), r.comm.Barrier(ctx))
		}
		if errors.Is(err, errWrong) {
			return err
		} else if err != nil {
			failure = cmp.Or(failure, err)
			if _, err := r.shrink(ctx, first); err != nil {
				return errors.Join(failure, err)
			}
		} else if round[0] > reported {
			say(report{Members: make([]int, r.comm.Size())}, failure)
			failure, reported = nil, round[0]
		}
	}
}
