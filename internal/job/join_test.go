package job

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
)

// A joining is a call of Join that is under way. Its events are the lines of its log.
type joining struct {
	recorder
	done chan struct{}
	job  *Job
	err  error
}

func (g *joining) Write(line []byte) (int, error) {
	g.events <- string(line)
	return len(line), nil
}

func startJoin(ctx context.Context, t *testing.T, addr string, rank, size int, changes ...func(*Config)) *joining {
	g := &joining{recorder: recorder{make(chan string, 4096)}, done: make(chan struct{})}
	cfg := Config{Rank: rank, Size: size, Addr: addr, Token: "secret", Timeout: patience, firstWaitLog: 10 * time.Millisecond}
	cfg.Log = slog.New(slog.NewTextHandler(g, nil))
	for _, change := range changes {
		change(&cfg)
	}
	go func() {
		defer close(g.done)
		g.job, g.err = Join(ctx, cfg)
	}()
	t.Cleanup(func() {
		if <-g.done; g.job != nil {
			g.job.Close()
		}
	})
	return g
}

func (g *joining) wait() error { <-g.done; return g.err }

// waitsFor waits until the log says that Join waits for exactly whom.
func (g *joining) waitsFor(t *testing.T, whom string) {
	t.Helper()
	for !strings.Contains(g.next(t), "Join is waiting for "+whom) {
	}
}

func requireJoined(t *testing.T, ranks ...*joining) {
	t.Helper()
	for _, g := range ranks {
		if err := g.wait(); err != nil {
			t.Fatal(err)
		}
	}
}

func requireMismatch(t *testing.T, g *joining, parts ...string) {
	t.Helper()
	if _, ok := errors.AsType[*fault.MismatchError](g.wait()); !ok {
		t.Fatalf("Join returned %v, want a mismatch", g.err)
	}
	requireParts(t, g.err, parts...)
}

func TestRanksMustAgree(t *testing.T) {
	t.Parallel()
	for want, change := range map[string]func(*Config){
		"the job's size differs: rank 0 has 3, rank 2 has 4":               func(c *Config) { c.Size = 4 },
		"TUTTI_TLS differs: rank 0 has 0, rank 2 has 1":                    func(c *Config) { c.TLS = true },
		"TUTTI_REPRODUCIBLE differs: rank 0 has 0, rank 2 has 1":           func(c *Config) { c.Reproducible = true },
		"TUTTI_TRANSPORT differs: rank 0 has shm,rdma,tcp, rank 2 has tcp": func(c *Config) { c.Transports = []string{"tcp"} },
		"TUTTI_ALGORITHM differs: rank 0 has the default, rank 2 has ring": func(c *Config) { c.Algorithm = "ring" },
		"TUTTI_COPY differs: rank 0 has the default, rank 2 has staged":    func(c *Config) { c.Copy = "staged" },
		fmt.Sprintf("two processes are rank 1: pid %d on ", os.Getpid()):   func(c *Config) { c.Rank = 1 },
		"two processes are rank 0":                                         func(c *Config) { c.Rank = 0 },
	} {
		ctx, addr := testContext(t), reserve(t)
		first, second := startJoin(ctx, t, addr, 0, 3), startJoin(ctx, t, addr, 1, 3)
		second.waitsFor(t, "rank 2")
		requireMismatch(t, startJoin(ctx, t, addr, 2, 3, change), want)
		requireMismatch(t, second, want)
		defer requireMismatch(t, first, want) // it lingers for ranks that never come
	}
}

func TestAnotherWireVersionIsAMismatch(t *testing.T) {
	ctx, addr := testContext(t), reserve(t)
	first := startJoin(ctx, t, addr, 0, 2)
	key, _ := handshake.NewKey("secret", "job ", false)
	search := address.Search{Targets: []string{addr}, Shake: func(conn net.Conn) (net.Conn, []byte, error) {
		return key.Client(conn, append([]byte{wireVersion + 1, 1}, "whatever that version says"...))
	}}
	found, err := search.Run(ctx)
	if err != nil {
		t.Fatal(err)
	}
	found.Conn.Close()
	requireMismatch(t, first, fmt.Sprintf("wire version differs: rank 0 has %d, rank 1 has %d", wireVersion, wireVersion+1))
}

func TestMissingRanksAreNamedOnAll(t *testing.T) {
	addr := reserve(t)
	impatient, giveUp := context.WithCancel(testContext(t))
	early := startJoin(impatient, t, addr, 2, 9)
	early.waitsFor(t, "rank 0 at "+addr+" (connection refused)")
	ranks := []*joining{early, startJoin(testContext(t), t, addr, 0, 9), startJoin(testContext(t), t, addr, 4, 9)}
	for _, g := range ranks {
		g.waitsFor(t, "ranks 1, 3, 5-8")
	}
	giveUp()
	for _, g := range ranks {
		requireParts(t, g.wait(), "rank 2 gave up waiting for ranks 1, 3, 5-8 to join")
	}
	if !errors.Is(early.err, context.Canceled) {
		t.Errorf("%v does not wrap the context's error", early.err)
	}
}

func TestRankZeroSaysWhyItGaveUp(t *testing.T) {
	addr := reserve(t)
	impatient, giveUp := context.WithCancel(testContext(t))
	first, second := startJoin(impatient, t, addr, 0, 3), startJoin(testContext(t), t, addr, 1, 3)
	first.waitsFor(t, "rank 2")
	giveUp()
	requireParts(t, second.wait(), "rank 0 gave up waiting for rank 2")
}

func TestJoinEndsAtItsDeadline(t *testing.T) {
	t.Parallel()
	for rank := range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if err := startJoin(ctx, t, reserve(t), rank, 2).wait(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%v does not wrap the context's error", err)
		}
	}
}

func TestARankThatFailsDuringJoinIsNamed(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		victim int
		signal syscall.Signal
		want   string
	}{{1, syscall.SIGKILL, "exited"}, {0, syscall.SIGKILL, "exited"}, {1, syscall.SIGSTOP, "no sign of life"}, {0, syscall.SIGSTOP, "no sign of life"}} {
		addr := reserve(t)
		victim := startRank(t, here, c.victim, 3, "TUTTI_ADDR="+addr)
		other := startJoin(testContext(t), t, addr, 1-c.victim, 3, func(c *Config) { c.Timeout = 2 * time.Second })
		other.waitsFor(t, "rank 2")
		victim.signal(c.signal)
		defer func() {
			if peer, ok := errors.AsType[*fault.PeerError](other.wait()); !ok || peer.Rank != c.victim || peer.Pid != victim.cmd.Process.Pid {
				t.Errorf("after %v of rank %d, Join returned %v", c.signal, c.victim, other.err)
			}
			requireParts(t, other.err, c.want)
		}()
	}
}

func TestJoinAgainAndAgain(t *testing.T) {
	ctx, addr := testContext(t), reserve(t)
	const size, rounds = 3, 20
	errs := make(chan error)
	for rank := range size {
		go func() {
			var err error
			for i := 0; i < rounds && err == nil; i++ {
				cfg := testConfig()
				cfg.Rank, cfg.Size, cfg.Addr, cfg.Token, cfg.Metadata = rank, size, addr, "secret", []byte{byte(i)}
				var j *Job
				if j, err = Join(ctx, cfg); err == nil {
					if metadata := j.Member((rank + 1) % size).Metadata; metadata[0] != byte(i) {
						err = fmt.Errorf("Join %d of rank %d met Join %d of another", i, rank, metadata[0])
					}
					j.Close()
				}
			}
			errs <- err
		}()
	}
	for range size {
		if err := <-errs; err != nil {
			t.Error(err)
		}
	}
}

// pester opens connections to addr that a job must shrug off, and leaves some of them open.
func pester(t *testing.T, addr string) {
	t.Helper()
	lines := []string{"GET /healthz HTTP/1.1\r\n\r\n", "\x16\x03\x01\x02\x00", "\x00tutti\r\n", "\x00tutti\r\n" + strings.Repeat("\xff", 4000)}
	for _, line := range append(lines, make([]string, 300)...) { // more idle ones than a listener holds
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			t.Fatal(err)
		}
		conn.Write([]byte(line))
		t.Cleanup(func() { conn.Close() })
	}
	scan, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	scan.(*net.TCPConn).SetLinger(0)
	scan.Close()
}

func TestStrangersDisturbNothing(t *testing.T) {
	t.Parallel()
	ctx, addr := testContext(t), reserve(t)
	tcp := func(c *Config) { c.Transports = []string{"tcp"} }
	earlier := []*joining{startJoin(ctx, t, addr, 0, 2, tcp), startJoin(ctx, t, addr, 1, 2, tcp)}
	requireJoined(t, earlier...)

	first := startJoin(ctx, t, addr, 0, 2, tcp)
	first.waitsFor(t, "rank 1")
	pester(t, addr)
	wrong := startJoin(ctx, t, addr, 1, 2, tcp, func(c *Config) { c.Token = "hunter2" })
	if requireParts(t, wrong.wait(), "different token", "set TUTTI_TOKEN"); strings.Contains(wrong.err.Error(), "hunter2") {
		t.Errorf("the token is in %q", wrong.err)
	}
	first.waitsFor(t, "rank 1 (a process at 127.0.0.1 was refused")
	second := startJoin(ctx, t, addr, 1, 2, tcp)
	requireJoined(t, first, second)
	events := record(first.job)

	own := first.job.entries[0].addrs[0]
	pester(t, own.String())
	stale := earlier[1].job.searchFor(0, entry{addrs: first.job.entries[0].addrs}, earlier[1].job.entries[1], forControl)
	stale.GiveUp = onRefusal(refusalGrace, true)
	if _, err := stale.Run(ctx); err != errRefused || !stale.Met(errNotIt) {
		t.Errorf("a rank of an earlier job, with the same token, got %v", err)
	}
	conn, err := second.job.Dial(ctx, 0)
	if err != nil {
		t.Fatal(err)
	}
	conn.Close()
	second.job.Send(0, []byte("still here"))
	events.expect(t, "1 says still here")
}

func TestTakenPorts(t *testing.T) {
	t.Parallel()
	squatter, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer squatter.Close()
	port := int(address.Of(squatter.Addr()).Port())
	requireParts(t, startJoin(testContext(t), t, squatter.Addr().String(), 0, 2).wait(), fmt.Sprintf("port %d is in use", port), "TUTTI_ADDR")

	ctx, addr := testContext(t), reserve(t)
	tcp := func(c *Config) { c.Transports = []string{"tcp"} }
	first := startJoin(ctx, t, addr, 0, 2, tcp)
	startJoin(ctx, t, addr, 1, 2, tcp, func(c *Config) { c.ports = address.Ports{First: port, Last: port} })
	requireParts(t, first.wait(), "rank 1 (host", "cannot listen", "TUTTI_PORTS")
}

func TestOneHostListensOnLoopbackAtMost(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		jobs, _ := local(t, 3, testConfig(transport))
		for rank, s := range jobs[0].entries {
			if shared := transport == "shm" && abstractSockets; shared && (s.Node != 0 || len(s.addrs) > 0) {
				t.Errorf("with shm, rank %d is on node %d and listens at %v", rank, s.Node, s.addrs)
			} else if !shared && (s.Node != rank || len(s.addrs) != 1 || !s.addrs[0].Addr().IsLoopback()) {
				t.Errorf("without shm, rank %d is on node %d and listens at %v", rank, s.Node, s.addrs)
			}
		}
	}
}

func TestAJobOfOneNeedsNothing(t *testing.T) {
	t.Setenv("HOME", "")
	j, err := Join(t.Context(), testConfig())
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	if j.Rank() != 0 || j.Size() != 1 || len(j.listeners) > 0 || j.statusServer != nil {
		t.Errorf("rank %d of %d has %d listeners", j.Rank(), j.Size(), len(j.listeners))
	}
	if d, err := j.Agree(t.Context(), "Shrink", 1, []int{0}, 7); err != nil || !slices.Equal(d.Survivors, []int{0}) || d.Vote != 7 {
		t.Errorf("Agree returned %v, %v", d, err)
	}
}

func TestJoinSaysWhatItLacks(t *testing.T) {
	t.Setenv("HOME", "")
	requireParts(t, startJoin(t.Context(), t, "", 1, 2).wait(), "does not know where rank 0 is", "TUTTI_ADDR")
	requireParts(t, startJoin(t.Context(), t, reserve(t), 1, 2, func(c *Config) { c.Token = "" }).wait(), "no home", "TUTTI_TOKEN")
	requireParts(t, startJoin(t.Context(), t, reserve(t), 2, 2).wait(), "rank 2 is not in a job of size 2")
	cfg := testConfig()
	cfg.iface, _ = address.ParseFilter("nosuch0")
	_, err := Local(testContext(t), 2, cfg)
	requireParts(t, err, "TUTTI_IFACE=nosuch0 matches nothing", "(127.0.0.1)")
}

func TestNoDescriptorLeaks(t *testing.T) {
	count := func() int {
		entries, _ := os.ReadDir("/dev/fd")
		return len(entries)
	}
	cycle := func() {
		for _, transport := range []string{"shm", "tcp"} {
			jobs, _ := local(t, 5, testConfig(transport))
			crash(jobs[2])
			closeAll(jobs)
		}
	}
	cycle()
	before := count()
	for range 5 {
		cycle()
	}
	if after := count(); after > before || before == 0 {
		t.Errorf("%d descriptors before, and %d after", before, after)
	}
}
