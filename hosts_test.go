package tutti_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/testenv"
)

// onHosts runs the test again on each of n test hosts, where it calls fn.
func onHosts(t *testing.T, n int, fn func(host int)) {
	const variable = "TEST_HOST_OF_RANKS"
	if host, err := strconv.Atoi(os.Getenv(variable)); err == nil {
		fn(host)
		return
	}
	if testing.Short() {
		t.Skip("takes seconds")
	}
	if !(testenv.Cluster{Hosts: n}).Enter(t) {
		return
	}
	self, err := os.Executable()
	if err == nil {
		err = together(n, func(host int) error {
			cmd := testenv.On(t, host, self, "-test.run=^"+t.Name()+"$")
			cmd.Env = append(os.Environ(), fmt.Sprint(variable, "=", host))
			if out, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("host %d: %w\n%s", host, err, out)
			}
			return nil
		})
	}
	if err != nil {
		t.Fatal(err)
	}
}

// joinOnHosts joins the numbered job of a test. The hosts are private, so their ports are free.
func joinOnHosts(ctx context.Context, job, rank, size int, opts ...tutti.Option) (*tutti.Comm, error) {
	return tutti.Join(ctx, append(opts, tutti.WithRank(rank, size), tutti.WithAddr(fmt.Sprint("host0:", 7000+job)), tutti.WithToken("hosts"))...)
}

// connections returns this host's TCP connections, each as its two ports.
func connections() (ports [][2]string, err error) {
	out, err := exec.Command("ss", "--no-header", "--tcp", "--numeric", "state", "established").Output()
	for line := range strings.Lines(string(out)) {
		f := strings.Fields(line)
		port := func(address string) string { return address[strings.LastIndex(address, ":")+1:] }
		ports = append(ports, [2]string{port(f[2]), port(f[3])})
	}
	return ports, err
}

// filter applies a firewall rule to what comes in to this host.
func filter(t *testing.T, rule string) error {
	nft := exec.Command(testenv.Program(t, "nft"), "-f", "-")
	nft.Stdin = strings.NewReader("table inet cut { chain in { type filter hook input priority 0; " + rule + "; }; }\n")
	return nft.Run()
}

// loadUntilStriped keeps two ranks busy until each has three more connections, which it returns.
func loadUntilStriped(ctx context.Context, c *tutti.Comm) (added [][2]string, err error) {
	if err := sumsRight(ctx, c, 1); err != nil {
		return nil, err
	}
	before, err := connections()
	data := make([]byte, 32<<20)
	for fewest := []int32{0}; err == nil && fewest[0] < 3; {
		if err = cmp.Or(c.AllReduce(ctx, tutti.Of(data), tutti.Of(data), tutti.Max), sumsRight(ctx, c, 1<<20)); err == nil {
			added, err = connections()
		}
		added = slices.DeleteFunc(added, func(ports [2]string) bool { return slices.Contains(before, ports) })
		fewest[0] = int32(len(added))
		err = cmp.Or(err, c.AllReduce(ctx, tutti.Of(fewest), tutti.Of(fewest), tutti.Min))
	}
	return added, err
}

func TestBusyLinksAreStriped(t *testing.T) {
	t.Setenv("TUTTI_STREAMS", "4")
	onHosts(t, 2, func(rank int) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		for job, tls := range []string{"0", "1"} {
			t.Setenv("TUTTI_TLS", tls)
			c, err := joinOnHosts(ctx, job, rank, 2)
			if err == nil {
				_, err = loadUntilStriped(ctx, c)
			}
			if err == nil {
				err = runScript(ctx, c, rapid.SliceOfN(modelCalls(2<<20), 30, 30).Example(job), false)
			}
			if err = errors.Join(err, c.Close()); err != nil {
				t.Fatalf("TUTTI_TLS=%s: %v", tls, err)
			}
		}
	})
}

func TestOneCutStripeIsAnError(t *testing.T) {
	t.Setenv("TUTTI_STREAMS", "4")
	onHosts(t, 2, func(rank int) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		c, err := joinOnHosts(ctx, 0, rank, 2, tutti.WithTimeout(3*time.Second))
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		added, err := loadUntilStriped(ctx, c)
		if err == nil && rank == 0 {
			err = filter(t, fmt.Sprintf("tcp dport %s tcp sport %s drop", added[0][0], added[0][1]))
		}
		for err == nil {
			err = sumsRight(ctx, c, 1<<20)
		}
		if err := wantText(err, "has acknowledged no data"); err != nil {
			t.Error(err)
		}
	})
}

func TestALinkOutlivesRefusedStripes(t *testing.T) {
	t.Setenv("TUTTI_STREAMS", "4")
	onHosts(t, 2, func(rank int) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		c, err := joinOnHosts(ctx, 0, rank, 2)
		if err != nil {
			t.Fatal(err)
		}
		err = cmp.Or(c.Barrier(ctx), filter(t, "tcp flags syn / syn,ack counter reject with tcp reset"), c.Barrier(ctx))
		data := make([]byte, 32<<20)
		for refused := []int32{0}; err == nil && refused[0] == 0; {
			rules, listErr := exec.Command(testenv.Program(t, "nft"), "list", "ruleset").Output()
			if !strings.Contains(string(rules), "packets 0 ") {
				refused[0] = 1
			}
			err = cmp.Or(listErr, c.AllReduce(ctx, tutti.Of(data), tutti.Of(data), tutti.Max),
				c.AllReduce(ctx, tutti.Of(refused), tutti.Of(refused), tutti.Max))
		}
		time.Sleep(1500 * time.Millisecond) // a rank that refuses a link for so long is given up
		if err = errors.Join(err, sumsRight(ctx, c, 1<<20), c.Close()); err != nil {
			t.Error(err)
		}
	})
}
