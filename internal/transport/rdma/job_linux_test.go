package rdma_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/bridge"
)

// roleVariable makes the test program a process that a test has started.
const roleVariable = "RDMA_TEST_ROLE"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "victim":
		c, err := joinThree(context.Background(), 2)
		for err == nil {
			err = call(context.Background(), c, "all_gather", "go", 3*large)
		}
		fmt.Println(err)
	case "pair":
		fmt.Print(runPair())
	default:
		m.Run()
	}
}

// large is a message that moves with no copy, from any memory.
const large = 512 * bench.KiB

// call makes an operation twice, and checks its result.
func call(ctx context.Context, c *tutti.Comm, operation, memoryName string, size bench.Size) error {
	memory, err := bench.OpenMemory(c, memoryName)
	if err != nil {
		return err
	}
	w, err := bench.NewWorkload(c, memory, bench.Config{Operation: operation, Type: "float32", Op: "sum", Fresh: true}, size, false)
	if err != nil {
		return err
	}
	b, err := w.Batch(ctx, 1)
	if b.Wrong > 0 {
		err = fmt.Errorf("%s of %v in %s memory has %d wrong values", operation, size, memoryName, b.Wrong)
	}
	return errors.Join(err, w.Close())
}

func transportOf(c *tutti.Comm) string { return bridge.Engine(c).Transport() }

func testCollectives(t *testing.T) {
	operations := []string{
		"all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "gather", "scatter", "sendrecv", "pingpong", "barrier",
	}
	for ranks := 2; ranks <= 3; ranks++ {
		err := tutti.Local(t.Context(), ranks, func(ctx context.Context, c *tutti.Comm) (err error) {
			for _, operation := range operations {
				err = errors.Join(err, call(ctx, c, operation, "go", 24), call(ctx, c, operation, "go", 50_000),
					call(ctx, c, operation, "alloc", 300_000))
			}
			if err = errors.Join(err, call(ctx, c, "all_gather", "go", 3*large)); transportOf(c) != "rdma" {
				t.Errorf("the transport is %s", transportOf(c))
			}
			return err
		}, tutti.WithTransport("rdma"))
		if err != nil {
			t.Errorf("%d ranks: %v", ranks, err)
		}
	}
}

// In the machine, TCP goes through the loopback interface, and RoCE through the wire.
func testPayloadAvoidsTCP(t *testing.T) {
	sent := func(iface string) int {
		text, _ := os.ReadFile("/sys/class/net/" + iface + "/statistics/tx_bytes")
		n, err := strconv.Atoi(strings.TrimSpace(string(text)))
		if err != nil {
			t.Fatal(err)
		}
		return n
	}
	const payload = 8 << 20 // at least: eight calls
	for transport, through := range map[string][2]string{"rdma": {"wire0", "lo"}, "tcp": {"lo", "wire0"}} {
		used, spared := sent(through[0]), sent(through[1])
		cmd := exec.Command(os.Getenv(commandVariable), "bench", "all_reduce", "--json", "-b1M", "-e1M", "--batches=1", "--batch-time=0")
		cmd.Env, cmd.Stderr = append(os.Environ(), "TUTTI_TRANSPORT="+transport), os.Stderr
		out, err := cmd.Output()
		var row bench.Row
		if err != nil || json.Unmarshal(out, &row) != nil || row.Transport != transport || row.Wrong != 0 {
			t.Errorf("%s: got the error %v after %s", transport, err, out)
		}
		if used, spared = sent(through[0])-used, sent(through[1])-spared; used < payload || spared > payload/32 {
			t.Errorf("%s: %s carried %d bytes, and %s %d", transport, through[0], used, through[1], spared)
		}
	}
}

func testCopies(t *testing.T) {
	const count = 4 << 20
	err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		data, err := tutti.Alloc[int32](c, count)
		if err != nil {
			return err
		}
		for i := range data {
			data[i] = int32(i * (c.Rank() + 1))
		}
		// Until the link is open, nothing can be exposed on it.
		err = cmp.Or(c.Barrier(ctx), c.AllReduce(ctx, tutti.Of(data), tutti.Of(data), tutti.Sum))
		for i := 0; i < count && err == nil; i++ {
			if data[i] != int32(3*i) {
				err = fmt.Errorf("element %d is %d", i, data[i])
			}
		}
		copied := bridge.Engine(c).Copied()
		if t.Logf("rank %d copied %d of %d bytes", c.Rank(), copied, 4*count); copied == 0 || copied > 4*count/100 {
			t.Error("only headers should be copied")
		}
		return errors.Join(err, c.Free(tutti.Of(data)))
	}, tutti.WithTransport("rdma"))
	if err != nil {
		t.Error(err)
	}
}

func joinThree(ctx context.Context, rank int) (*tutti.Comm, error) {
	const addr = "127.0.0.1:20000" // nothing else runs in the machine
	return tutti.Join(ctx, tutti.WithRank(rank, 3), tutti.WithAddr(addr), tutti.WithToken("a token for the tests"), tutti.WithTransport("rdma"))
}

// as returns a command that runs the test program in a role, behind a prefix such as env or prlimit.
func as(t *testing.T, role string, prefix ...string) *exec.Cmd {
	argv := append(prefix, os.Args[0])
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	return cmd
}

func testKilledPeer(t *testing.T) {
	victim := as(t, "victim")
	victim.Stdout, victim.Stderr = os.Stderr, os.Stderr
	if err := victim.Start(); err != nil {
		t.Fatal(err)
	}
	defer victim.Wait()
	defer victim.Process.Kill()
	survive := func(ctx context.Context, rank int) error {
		c, err := joinThree(ctx, rank)
		if err != nil {
			return err
		}
		defer c.Close()
		for calls := 0; err == nil; calls++ {
			if calls == 1 && rank == 0 {
				go victim.Process.Kill() // during a call
			}
			err = call(ctx, c, "all_gather", "go", 3*large)
		}
		if peer, ok := errors.AsType[*tutti.PeerError](err); !ok || peer.Rank != 2 {
			return fmt.Errorf("want a *PeerError for rank 2, got: %w", err)
		}
		if c, err = c.Shrink(ctx); err != nil {
			return err
		}
		return errors.Join(call(ctx, c, "all_gather", "go", 3*large), c.Close())
	}
	var survivors sync.WaitGroup
	for rank := range 2 {
		survivors.Go(func() {
			if err := survive(t.Context(), rank); err != nil {
				t.Errorf("rank %d: %v", rank, err)
			}
		})
	}
	survivors.Wait()
}

// runPair returns the log of two ranks that exchange a large message, and then their transport or error.
func runPair() string {
	var log bytes.Buffer // the handler writes under a lock
	var outcome string
	err := tutti.Local(context.Background(), 2, func(ctx context.Context, c *tutti.Comm) error {
		err := call(ctx, c, "broadcast", "go", 4*large)
		if c.Rank() == 0 {
			outcome = "over " + transportOf(c)
		}
		return err
	}, tutti.WithLogger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))))
	if err != nil {
		outcome = "error: " + strings.ReplaceAll(err.Error(), "\n", "; ")
	}
	return log.String() + outcome
}

func testFallbacks(t *testing.T) {
	broken := t.TempDir()
	if err := os.WriteFile(filepath.Join(broken, "libibverbs.so.1"), nil, 0o666); err != nil {
		t.Fatal(err)
	}
	memlock := func(bytes string) []string {
		return []string{"prlimit", "--memlock=" + bytes, "setpriv", "--bounding-set=-ipc_lock"}
	}
	// In each of these, RDMA cannot work.
	for name, c := range map[string]struct {
		prefix []string
		cause  string
	}{
		"memlock":            {memlock("65536"), `memlock limit of 64 KiB is too low.*ulimit -l`},
		"memlock for a link": {memlock("900000"), `memlock limit of 878 KiB is too low.*ulimit -l`},
		"library":            {[]string{"env", "LD_LIBRARY_PATH=" + broken}, `libibverbs cannot be loaded.*install rdma-core`},
		"namespace":          {[]string{"unshare", "-n", "sh", "-c", `ip link set lo up && exec "$0"`}, `has an address in this network namespace`},
		"partition":          {[]string{"env", "TUTTI_RDMA_PKEY=0x8012"}, `no active port is in that partition`},
		"name":               {[]string{"env", "TUTTI_RDMA_DEVICE=mlx5_0"}, `names \\?"mlx5_0\\?", but the devices are rxe0, rxe1`},
	} {
		t.Run(name, func(t *testing.T) { wantFallback(t, c.cause, c.prefix...) })
	}
	t.Run("no device", func(t *testing.T) {
		hidden := []string{"unshare", "-m", "--propagation=unchanged", "sh", "-c", `mount -t tmpfs none /sys/class/infiniband && exec "$0"`}
		wantPair(t, "rdma,tcp", `over tcp`, hidden...)
		wantPair(t, "rdma", `error: .*no RDMA device.*driver.*`, hidden...)
	})
	t.Run("soft memlock", func(t *testing.T) { wantPair(t, "rdma", `over rdma`, memlock("65536:unlimited")...) })
	t.Run("unreachable", testUnreachable)
	t.Run("TLS", func(t *testing.T) {
		wantPair(t, "rdma,tcp", `over tcp`, "env", "TUTTI_TLS=1")
		wantPair(t, "rdma", `error: .*RDMA is not encrypted.*`, "env", "TUTTI_TLS=1")
	})
	t.Run("memlock for a message", func(t *testing.T) {
		wantPair(t, "rdma", `.*WARN.*being copied.*memlock limit of 2048 KiB.*\nover rdma`, memlock("2097152")...)
	})
	t.Run("overrides", func(t *testing.T) {
		wantPair(t, "rdma,tcp", `over rdma`, "env", "TUTTI_RDMA_DEVICE=rxe1:1:1", "TUTTI_RDMA_CLASS=104", "TUTTI_RDMA_SL=3", "TUTTI_RDMA_PKEY=0xffff")
	})
}

func ip(t *testing.T, args string) {
	if out, err := exec.Command("ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		t.Errorf("ip %s: %v\n%s", args, err, out)
	}
}

// cutWire has rxe0 send its IPv4 packets to nobody, until mend is called or the test ends.
func cutWire(t *testing.T) (mend func()) {
	const neighbour = " 192.0.2.2 lladdr 02:00:00:00:00:99 dev wire0"
	ip(t, "neighbour replace"+neighbour)
	mend = sync.OnceFunc(func() { ip(t, "neighbour delete"+neighbour) })
	t.Cleanup(mend)
	return mend
}

// disrupt has rank 0 of two do something between barriers, and returns what each rank's next ones return. Both then
// shrink if they must, and go on over the transport that is returned.
func disrupt(t *testing.T, timeout time.Duration, transports string, action func()) (failures [2]error, transport string) {
	t.Setenv("TUTTI_TIMEOUT", timeout.String())
	err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		rank, err := c.Rank(), c.Barrier(ctx)
		if rank == 0 {
			action()
		}
		for i := 0; i < 2 && err == nil; i++ {
			err = c.Barrier(ctx)
		}
		if failures[rank] = err; err != nil {
			if c, err = c.Shrink(ctx); err != nil {
				return err
			}
			defer c.Close()
		}
		if err = call(ctx, c, "all_reduce", "alloc", large); rank == 0 && c.Size() == 2 {
			transport = transportOf(c)
		}
		return err
	}, tutti.WithTransport(transports))
	if err != nil {
		t.Error(err)
	}
	return failures, transport
}

// In testCutWire both ranks live and their sockets work, so only a card can tell what is wrong.
func testCutWire(t *testing.T) {
	t.Run("for a while", func(t *testing.T) {
		failures, transport := disrupt(t, 12*time.Second, "rdma", func() { time.AfterFunc(8*time.Second, cutWire(t)) })
		if failures != [2]error{} || transport != "rdma" {
			t.Errorf("the ranks got %v, and went on over %q", failures, transport)
		}
	})
	failures, transport := disrupt(t, 8*time.Second, "rdma", func() { cutWire(t) })
	if peer, ok := errors.AsType[*tutti.PeerError](failures[0]); !ok || !strings.Contains(peer.Error(), "card does not answer") || transport != "rdma" {
		t.Errorf("want a *PeerError that names the card, and another pair of ports; got %v and %q", failures, transport)
	}
}

// Both ends of a virtual wire go down together, so each rank has a card of its own to blame.
func testDeadPort(t *testing.T) {
	failures, transport := disrupt(t, 8*time.Second, "rdma,tcp", func() { ip(t, "link set wire0 down") })
	for _, err := range failures {
		if peer, ok := errors.AsType[*tutti.PeerError](err); !ok || !strings.Contains(peer.Error(), fmt.Sprintf("port rxe%d:1 is down", peer.Rank)) {
			t.Errorf("want a *PeerError for a rank and its own port, got: %v", err)
		}
	}
	if transport != "tcp" {
		t.Errorf("the ranks went on over %q", transport)
	}
}

func testUnreachable(t *testing.T) {
	cutWire(t)
	wantPair(t, "rdma", `over rdma`) // by another pair of ports

	command := os.Getenv(commandVariable)
	out, err := exec.Command(command, "run", "-n2", "--", "sh", "-c",
		`TUTTI_TRANSPORT=rdma,tcp TUTTI_RDMA_DEVICE=rxe$RANK:1:1 exec "$0" bench barrier --json`, command).CombinedOutput()
	warnings := regexp.MustCompile(`using TCP, not RDMA.*cannot reach.*ib_write_bw`).FindAll(out, -1)
	if err != nil || len(warnings) != 1 || !bytes.Contains(out, []byte(`"transport":"tcp"`)) {
		t.Errorf("want one warning and TCP, got the error %v and:\n%s", err, out)
	}
}

func wantFallback(t *testing.T, cause string, prefix ...string) {
	wantPair(t, "rdma,tcp", `.*WARN.*using TCP, not RDMA.*`+cause+`.*\nover tcp`, prefix...)
	wantPair(t, "rdma", `error: .*`+cause+`.*`, prefix...)
}

func wantPair(t *testing.T, transports, pattern string, prefix ...string) {
	cmd := as(t, "pair", prefix...)
	cmd.Env = append(cmd.Env, "TUTTI_TRANSPORT="+transports)
	if out, err := cmd.CombinedOutput(); err != nil || !regexp.MustCompile("^"+pattern+"$").Match(out) {
		t.Errorf("with %s, want output like %s, got the error %v and:\n%s", transports, pattern, err, out)
	}
}
