package doctor

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/testenv"
)

func matches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing matches %q in\n%s", pattern, text)
		}
	}
}

func TestHostNamesWhatItLacks(t *testing.T) {
	cmd := exec.Command("sh", "-c", `ulimit -n 200 && ulimit -l 32 && exec "$0" doctor`, testenv.Build(t, "cmd/tutti"))
	cmd.Env = append(cmd.Environ(), "TUTTI_IFACE=absent0", "CUDA_VISIBLE_DEVICES=")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	matches(t, string(out), fmt.Sprintf(`cores +%d `, runtime.NumCPU()), `vector instructions +(none|`+reduce.InstructionSet()+`)`,
		`open files +(199|200)\n +-> .*ulimit -Hn`, `locked memory +32 KiB\n +-> .*ulimit -l`,
		`addresses +none: .*absent0.*\n +-> .*TUTTI_IFACE`, `GPU +none: .*\n +-> `, `RDMA +\w`)
}

func TestEverybodyMeetsEverybodyOnce(t *testing.T) {
	for n := 1; n <= maxRounds+1; n++ {
		met := map[[2]int]int{}
		for round := range n - 1 + n%2 {
			for i := range n {
				if other := opponent(i, n, round); other < n {
					if met[[2]int{i, other}]++; other == i || opponent(other, n, round) != i {
						t.Fatalf("of %d, in round %d, %d meets %d alone", n, round, i, other)
					}
				}
			}
		}
		if len(met) != n*(n-1) {
			t.Errorf("of %d, only %v meet", n, met)
		}
	}
}

func TestOnlySlowLinksAreMarked(t *testing.T) {
	var table strings.Builder
	printLinks(&table, []link{
		{2, 0, "tcp", 30 * time.Microsecond, 125e6}, {0, 1, "rdma", 2 * time.Microsecond, 1250e6},
		{1, 0, "rdma", 20 * time.Microsecond, 700e6}, {1, 2, "tcp", time.Millisecond, 1e9},
	}, strconv.Itoa)
	matches(t, table.String(), `^0 +1 +rdma +2.0 µs +10.00 Gbit/s\n1 +0 .* Gbit/s\n`,
		`^1 +2 .*SLOW: 500 times the best latency$`, `^2 +0 .* 1.00 Gbit/s +SLOW: 10% of the best bandwidth$`)
}

func TestJobOnOneHost(t *testing.T) {
	var out strings.Builder
	if err := tutti.Local(t.Context(), 3, func(ctx context.Context, comm *tutti.Comm) error { return Job(ctx, comm, &out) }); err != nil {
		t.Fatal(err)
	}
	matches(t, out.String(), `\(rank 0\) +\S+ \(rank 1\) +(shm|tcp) .* Gbit/s`, `\(rank 1\) +\S+ \(rank 0\) +(shm|tcp) `)
}

func TestSlowHostStandsOut(t *testing.T) {
	if testing.Short() {
		t.Skip("test hosts take too long for -short")
	}
	command := testenv.Build(t, "cmd/tutti")
	out, err := testenv.Cluster{Hosts: 3}.Command(t, "sh", "-ec", `tc -n host2 qdisc add dev eth0 root tbf rate 20mbit burst 16kb latency 50ms
		"$0" run --unmarked --hosts host0:2,host1,host2 "$0" doctor`, command).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	matches(t, string(out), `^host2 \(rank 3\)\n(.*\n)*  addresses +10.88.0.3$`, `^host0 \(rank 0\) +host1 \(rank 2\) +tcp `,
		`^host2 \(rank 3\) +host0 \(rank 0\) +tcp .* 0.0[012] Gbit/s +SLOW`, `^host2 \(rank 3\) +host1 .*SLOW`)
}
