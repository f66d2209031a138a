package job

import (
	"bufio"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/tutti/tutti/internal/testenv"
)

// roleVariable makes the test binary a rank.
const roleVariable = "JOB_TEST_RANK"

func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) != "" {
		playRank()
		return
	}
	testing.Init()
	flag.Set("test.parallel", "6") // these tests wait far more than they compute
	goleak.VerifyTestMain(m)
}

// playRank joins the job that the environment names, obeys the lines of its input, and prints what happens.
func playRank() {
	ctx := context.Background()
	cfg, err := FromEnv()
	var j *Job
	if err == nil {
		j, err = Join(ctx, cfg)
	}
	if err != nil {
		fmt.Println("failed:", err)
		return
	}
	defer j.Close()
	fmt.Println("joined")
	events := record(j).events
	go func() {
		for event := range events {
			fmt.Println(event)
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var verb string
		var n int
		fmt.Sscan(lines.Text(), &verb, &n)
		switch verb {
		case "agree":
			d, err := j.Agree(ctx, "Shrink", uint64(n), upTo(j.Size()), 0)
			fmt.Println("agreed:", cmp.Or(d, new(Decision)).Survivors, err)
		case "dial":
			if data, err := j.Dial(ctx, n); err != nil {
				fmt.Println("not dialled:", err)
			} else {
				fmt.Println("dialled", data.RemoteAddr())
			}
		case "broadcast":
			j.Broadcast([]byte("hello"))
		case "spin":
			var turns atomic.Int64
			for range n {
				go func() {
					for {
						turns.Add(1)
					}
				}()
			}
		case "exit":
			os.Exit(0)
		}
	}
}

func upTo(n int) []int {
	ranks := make([]int, n)
	for i := range ranks {
		ranks[i] = i
	}
	return ranks
}

// A process is a rank that playRank plays.
type process struct {
	recorder
	cmd   *exec.Cmd
	input io.WriteCloser
}

// here stands for the test's own host, in place of one of a cluster.
const here = -1

func startRank(t *testing.T, host, rank, size int, env ...string) *process {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	p := &process{recorder: recorder{make(chan string, 4096)}, cmd: exec.CommandContext(t.Context(), self)}
	if host != here {
		p.cmd = testenv.On(t, host, self)
	}
	p.cmd.Env = append(os.Environ(), roleVariable+"=1", fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
		"TUTTI_TOKEN=secret", "GORACE=atexit_sleep_ms=0")
	p.cmd.Env = append(p.cmd.Env, env...)
	p.cmd.Stderr = os.Stderr
	p.input, _ = p.cmd.StdinPipe()
	output, _ := p.cmd.StdoutPipe()
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.events <- lines.Text()
		}
	}()
	t.Cleanup(func() { p.input.Close(); p.cmd.Wait() })
	return p
}

// startJob starts one rank on each of hosts, and waits until they have joined.
func startJob(t *testing.T, hosts []int, env ...string) []*process {
	t.Helper()
	ranks := startRanks(t, hosts, env...)
	for _, p := range ranks {
		p.expect(t, "joined")
	}
	return ranks
}

func startRanks(t *testing.T, hosts []int, env ...string) []*process {
	t.Helper()
	var ranks []*process
	for rank, host := range hosts {
		ranks = append(ranks, startRank(t, host, rank, len(hosts), env...))
	}
	return ranks
}

func (p *process) do(command string)         { fmt.Fprintln(p.input, command) }
func (p *process) signal(sig syscall.Signal) { p.cmd.Process.Signal(sig) }

// expectLine requires the next event to contain all of parts.
func (r *recorder) expectLine(t *testing.T, parts ...string) {
	t.Helper()
	requireParts(t, r.next(t), parts...)
}

// skipTo returns the next event that starts with prefix.
func (r *recorder) skipTo(t *testing.T, prefix string) string {
	t.Helper()
	for {
		if event := r.next(t); strings.HasPrefix(event, prefix) {
			return event
		}
	}
}

func requireParts(t *testing.T, text any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(text), part) {
			t.Fatalf("got %q, want %q in it", fmt.Sprint(text), part)
		}
	}
}

// reserve returns a loopback address for a rendezvous. A socket that is bound but does not listen keeps
// the kernel from giving the port to anybody else.
func reserve(t *testing.T) string {
	t.Helper()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	syscall.CloseOnExec(fd)
	t.Cleanup(func() { syscall.Close(fd) })
	syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	if err := syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err != nil {
		t.Fatal(err)
	}
	bound, err := syscall.Getsockname(fd)
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprint("127.0.0.1:", bound.(*syscall.SockaddrInet4).Port)
}
