package kvstore_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/client"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

var (
	long      = flag.Bool("long", false, "kill servers 200 times, and try a forced transport with each number of servers")
	command   = flag.String("command", "", "the tutti command, where it cannot be built")
	transport = flag.String("transport", "", "allow only this transport, and check that the servers are reached over it")
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A job is workers in this process, and their servers.
type job struct {
	workers   int
	config    kvstore.Config
	servers   *kvtest.Servers
	options   []tutti.Option
	transport string
	log       logBook
}

type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func newJob(t *testing.T, workers, servers int, config kvstore.Config) *job {
	return &job{workers: workers, config: config, servers: kvtest.Start(t, servers)}
}

// A worker's methods end its body, by a panic that try catches, at the first thing that is wrong.
type worker struct {
	*kvstore.Store
	ctx  context.Context
	comm *tutti.Comm
	rank int
}

type complaint struct{ error }

// try runs body on each worker, between Open and Close.
func (j *job) try(t testing.TB, body func(w *worker)) error {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	config := j.config
	config.Servers, config.Token = j.servers.Addrs, j.servers.Token
	options, over := append(j.options, tutti.WithLogger(slog.New(slog.NewTextHandler(&j.log, nil)))), cmp.Or(j.transport, *transport)
	if over != "" {
		options = append(options, tutti.WithTransport(over))
	}
	return tutti.Local(ctx, j.workers, func(ctx context.Context, c *tutti.Comm) (err error) {
		st, err := kvstore.Open(ctx, c, config)
		if err != nil {
			return err
		}
		defer func() {
			switch caught := recover().(type) {
			case nil:
				err = st.Close()
			case complaint:
				err = caught.error
				c.Abort(err)
				st.Close()
			default:
				panic(caught)
			}
		}()
		w, used := &worker{st, ctx, c, c.Rank()}, client.Inside(st).Transport()
		w.check(over == "" || used == over || len(config.Servers) == 0, "the store uses %s, want %s", used, over)
		body(w)
		return nil
	}, options...)
}

func (j *job) run(t testing.TB, body func(w *worker)) {
	t.Helper()
	if err := j.try(t, body); err != nil {
		t.Fatalf("%v\nthe log:\n%s", err, &j.log.text)
	}
}

// withServers runs a test with each number of servers. A transport that is forced may be emulated, and gets only the last.
func withServers(t *testing.T, counts []int, test func(t *testing.T, servers int)) {
	if *transport != "" && !*long {
		counts = counts[len(counts)-1:]
	}
	for _, n := range counts {
		t.Run(fmt.Sprintf("servers=%d", n), func(t *testing.T) { test(t, n) })
	}
}

var (
	anyServers  = []int{0, 1, 3}
	someServers = []int{1, 3}
)

func (w *worker) check(ok bool, format string, args ...any) {
	if !ok {
		panic(complaint{fmt.Errorf(format, args...)})
	}
}

func (w *worker) must(err error) { w.check(err == nil, "%w", err) }

func (w *worker) barrier() { w.must(w.comm.Barrier(w.ctx)) }

// once runs fn on rank 0, while the others do nothing.
func (w *worker) once(fn func()) {
	if w.barrier(); w.rank == 0 {
		fn()
	}
	w.barrier()
}

func mentions(err error, words ...string) bool {
	return err != nil && !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) })
}

func (w *worker) refused(err error, words ...string) {
	w.check(mentions(err, words...), "got the error %v, want one with %q", err, words)
}

func (w *worker) blames(err error, rank int) {
	peer, ok := errors.AsType[*tutti.PeerError](err)
	w.check(ok && peer.Rank == rank, "got the error %v, want a PeerError for rank %d", err, rank)
}

func (w *worker) init(key string, value []float32) { w.must(w.Init(w.ctx, key, tutti.Of(value))) }
func (w *worker) push(key string, grad []float32)  { w.must(w.Push(w.ctx, key, tutti.Of(grad))) }

func (w *worker) pull(key string, n int) []float32 {
	value := make([]float32, n)
	w.must(w.Pull(w.ctx, key, tutti.Of(value)))
	return value
}

func (w *worker) peek(key string, width int, ids ...uint64) []float32 {
	rows := make([]float32, width*len(ids))
	w.must(w.PeekRows(w.ctx, key, ids, tutti.Of(rows)))
	return rows
}

func (w *worker) stats() kvstore.Stats {
	stats, err := w.Stats(w.ctx)
	w.must(err)
	return stats
}

func (w *worker) step(key string) int {
	step, err := w.Step(key)
	w.must(err)
	return step
}

func (w *worker) near(what string, got, want []float32, tolerance float64) {
	w.check(len(got) == len(want), "%s has %d elements, want %d", what, len(got), len(want))
	for i := range got {
		if !(math.Abs(float64(got[i]-want[i])) <= tolerance) {
			w.check(false, "%s: element %d is %v, want %v", what, i, got[i], want[i])
		}
	}
}

func (w *worker) equal(what string, got, want []float32) { w.near(what, got, want, 0) }

// blocks is a length that is cut into several blocks, of unequal lengths.
const blocks = 140_001

func filled(n int, x float32) []float32 { return slices.Repeat([]float32{x}, n) }

func noise(n int, seeds ...int) []float32 {
	var seed uint64
	for _, s := range seeds {
		seed = seed*1000 + uint64(s)
	}
	random, values := rand.New(rand.NewPCG(seed, 1)), make([]float32, n)
	for i := range values {
		values[i] = random.Float32()*2 - 1
	}
	return values
}

func count(n int) []uint64 {
	ids := make([]uint64, n)
	for i := range ids {
		ids[i] = uint64(i)
	}
	return ids
}
