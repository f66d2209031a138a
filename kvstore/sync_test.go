package kvstore_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

func TestPushesAreSummed(t *testing.T) {
	withServers(t, anyServers, func(t *testing.T, servers int) {
		newJob(t, 3, servers, kvstore.Config{}).run(t, func(w *worker) {
			for _, n := range []int{0, 1, 1000, blocks} {
				key := fmt.Sprintf("../w/%d \"é\"\x00\n", n)
				own := noise(n, w.rank)
				w.init(key, own)
				w.equal("the buffer of Init", own, noise(n, w.rank))
				w.equal("the first value", w.pull(key, n), noise(n, 0))
				for step := range 3 {
					w.push(key, filled(n, 99)) // nobody pulls this round
					grad := filled(n, float32(step+w.rank))
					w.push(key, grad)
					w.equal("the sum", w.pull(key, n), filled(n, float32(3*step+3)))
					w.must(w.PushPull(w.ctx, key, tutti.Of(grad), tutti.Of(grad)))
					w.equal("the sum in place", grad, filled(n, float32(3*step+3)))
				}
				w.check(w.step(key) == 9, "the step is %d, want 9", w.step(key))
			}
		})
	})
}

func sumsOf[T tutti.Element](w *worker, own, want T) {
	key, value := fmt.Sprintf("%T", own), slices.Repeat([]T{own}, 77)
	w.must(w.Init(w.ctx, key, tutti.Of(value)))
	w.must(w.PushPull(w.ctx, key, tutti.Of(value), tutti.Of(value)))
	w.check(value[0] == want && value[76] == want, "the sum of %s is %v, want %v", key, value, want)
}

func TestEveryTypeIsSummed(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		newJob(t, 3, servers, kvstore.Config{Compression: kvstore.OneBit}).run(t, func(w *worker) {
			sumsOf[uint8](w, 100, 44)
			sumsOf[int64](w, 1<<60, 3<<60)
			sumsOf[float64](w, 1+0x1p-40, 3+0x3p-40)
			// In bfloat16, 256 + 1 is 256.
			sumsOf(w, tutti.NewBFloat16([]float32{256, 1, 1}[w.rank]), tutti.NewBFloat16(258))
		})
	})
}

func TestServersSumInRankOrderWhateverArrivesFirst(t *testing.T) {
	want := noise(blocks, 0)
	for rank := 1; rank < 4; rank++ {
		for i, x := range noise(blocks, rank) {
			want[i] += x
		}
	}
	newJob(t, 4, 2, kvstore.Config{}).run(t, func(w *worker) {
		w.init("w", want)
		for _, order := range [][]int{{3, 2, 1, 0}, {2, 0, 3, 1}} {
			for _, rank := range order {
				if rank == w.rank {
					w.push("w", noise(blocks, rank))
				}
				w.barrier()
			}
			w.equal("the sum", w.pull("w", blocks), want)
		}
	})
}

func TestLargeValuesAreSpreadOverEachTransport(t *testing.T) {
	for _, transport := range strings.Split(cmp.Or(*transport, "shm,tcp"), ",") {
		j := newJob(t, 2, 2, kvstore.Config{Optimizer: kvstore.SGD(0.5)})
		j.transport = transport
		j.run(t, func(w *worker) {
			const n = 3 << 19 // past the links' credit
			value := filled(n, 1)
			w.init("w", value)
			w.must(w.PushPull(w.ctx, "w", tutti.Of(value), tutti.Of(value)))
			w.check(slices.Max(value) == 0 && slices.Min(value) == 0, "the value is not 0")
		})
	}
}

func TestTLS(t *testing.T) {
	t.Setenv("TUTTI_TLS", "1")
	j := newJob(t, 2, 1, kvstore.Config{})
	j.transport = "tcp"
	j.run(t, func(w *worker) {
		w.init("w", filled(blocks, 0))
		w.push("w", filled(blocks, 2))
		w.equal("the sum", w.pull("w", blocks), filled(blocks, 4))
	})
}

func TestWrongCallsNameTheKeyAndChangeNothing(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		newJob(t, 2, servers, kvstore.Config{Optimizer: kvstore.SGD(1)}).run(t, func(w *worker) {
			w.init("w", filled(4, 1))
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 2}))
			four, five := tutti.Of(filled(4, 9)), tutti.Of(filled(5, 9))
			cancelled, cancel := context.WithCancel(w.ctx)
			cancel()
			if w.rank == 1 { // alone, so that nothing can have been sent
				w.refused(w.Push(w.ctx, "v", four), `Push("v")`, "no such key")
				w.refused(w.Pull(w.ctx, "v", four), `Pull("v")`, "no such key")
				w.refused(w.Push(w.ctx, "w", five), `"w"`, "float32 x 4", "float32 x 5")
				w.refused(w.Pull(w.ctx, "w", tutti.Of(make([]int32, 4))), `"w"`, "int32 x 4")
				w.refused(w.Push(w.ctx, "w", tutti.Buffer{}), `"w"`, "no buffer")
				w.refused(w.PushPull(w.ctx, "w", four, tutti.Buffer{}), `"w"`, "missing")
				w.refused(w.PushPull(w.ctx, "w", tutti.Buffer{}, four), `"w"`, "missing")
				w.refused(w.Pull(w.ctx, "t", four), `"t"`, "a table", "no ids")
				w.refused(w.PushPull(w.ctx, "w", five.Slice(0, 4), five.Slice(1, 5)), `"w"`, "overlap")
				w.refused(w.Push(cancelled, "w", four), `"w"`, "canceled")
				w.refused(w.Init(w.ctx, "w", five), `Init("w")`, "float32 x 4", "float32 x 5")
				w.refused(w.InitWith(w.ctx, "w", four, kvstore.Adam(1)), `"w"`, "sgd", "adam")
				w.refused(w.InitTable(w.ctx, "w", kvstore.Table{Width: 4}), `"w"`, "a table")
				w.refused(w.PushRows(w.ctx, "w", count(1), four), `"w"`, "no rows")
				w.refused(w.PushRows(w.ctx, "t", count(3), four), `"t"`, "float32 x 6")
				w.refused(w.Start(w.ctx, kvstore.Op{Key: "w", Push: four}, kvstore.Op{Key: "v", Push: four}).Wait(), `"v"`)
				w.refused(w.Start(w.ctx, kvstore.Op{Key: "w", Push: four}, kvstore.Op{Key: "w", Pull: four}).Wait(), `"w"`, "twice")
				w.refused(w.Init(w.ctx, "", four), "1 to 1024 bytes")
				w.refused(w.Init(w.ctx, strings.Repeat("k", 1025), four), "1 to 1024 bytes")
				w.refused(w.Init(w.ctx, "\xff", four), "UTF-8")
				w.refused(w.Init(w.ctx, "ints", tutti.Of([]int{1})), `"ints"`, "float32 or float64")
				w.refused(w.InitTable(w.ctx, "u", kvstore.Table{}), `"u"`, "Width")
				w.refused(w.SetRate(5, "w", "v"), `"v"`)
				_, err := w.Stats(w.ctx, "w", "v")
				w.refused(err, `"v"`, "no such key")
				w.refused(w.SetRate(-1), "Rate")
				w.refused(w.Checkpoint(w.ctx), "folder")
				w.must(w.Init(w.ctx, "w", four))
			}
			err := w.Init(w.ctx, "v", tutti.Of(filled(4+w.rank, 0)))
			w.refused(err, `"v"`, "rank 0 has float32 x 4, rank 1 has float32 x 5")
			w.check(errors.As(err, new(*tutti.MismatchError)), "%v is no MismatchError", err)
			w.init("v", filled(7, 0))

			w.equal("the value", w.pull("w", 4), filled(4, 1))
			w.push("w", filled(4, 2))
			w.equal("the value after a step", w.pull("w", 4), filled(4, -3))
			w.must(w.Close())
			w.refused(w.Pull(w.ctx, "w", four), "closed")
		})
	})
}

func TestOpenRefusesBadSettings(t *testing.T) {
	t.Setenv("TUTTI_SERVERS", "")
	servers := []string{"127.0.0.1:1"} // never dialled
	for words, config := range map[string]kvstore.Config{
		"--servers":           {Mode: kvstore.Async},
		"no mode 7":           {Mode: 7},
		"mode async":          {Staleness: 1},
		"mode geo":            {GeoSteps: 1},
		"2-bit":               {Threshold: 1},
		"positive":            {Compression: kvstore.TwoBit, Threshold: -1},
		"choose from sg":      {Optimizer: kvstore.Optimizer{Name: "lion"}},
		"Momentum is 1":       {Optimizer: kvstore.Optimizer{Name: "sgd", Momentum: 1}},
		"name a folder":       {CheckpointEvery: 1},
		"two or more servers": {Replicas: 2},
		"HOST:PORT":           {Servers: []string{"node1"}},
		"twice":               {Servers: append(servers, servers...)},
	} {
		err := tutti.Local(t.Context(), 1, func(ctx context.Context, c *tutti.Comm) error {
			_, err := kvstore.Open(ctx, c, config)
			return err
		})
		if !mentions(err, words) {
			t.Errorf("%+v gives %v, want an error with %q", config, err, words)
		}
	}
	err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		_, err := kvstore.Open(ctx, c, kvstore.Config{Optimizer: kvstore.SGD(float64(c.Rank()))})
		return err
	})
	if !mentions(err, "Config differs") {
		t.Errorf("workers with different settings get %v", err)
	}
}

func TestBatchesOverlapAndKeepTheOrderOfEachKey(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		newJob(t, 2, servers, kvstore.Config{Optimizer: kvstore.SGD(1)}).run(t, func(w *worker) {
			lengths := []int{3, blocks, 50}
			for i, n := range lengths {
				w.init(fmt.Sprint(i), filled(n, 0))
			}
			var pending []*kvstore.Pending
			var values [][]float32
			for step := range 4 {
				w.must(w.SetRate(float64(step + 1 + 10*w.rank))) // rank 0's counts
				var ops []kvstore.Op
				for i, n := range lengths {
					values = append(values, make([]float32, n))
					ops = append(ops, kvstore.Op{Key: fmt.Sprint(i), Push: tutti.Of(filled(n, 1)), Pull: tutti.Of(values[len(values)-1]), Priority: i})
				}
				pending = append(pending, w.Start(w.ctx, ops...))
				w.barrier() // the program's own calls go on meanwhile
			}
			for step, p := range pending {
				<-p.Done()
				w.must(p.Wait())
				for i, n := range lengths {
					w.equal("the value", values[3*step+i], filled(n, -float32((step+1)*(step+2))))
				}
			}
		})
	})
}

func TestWithServersKeysGoInAnyOrder(t *testing.T) {
	newJob(t, 3, 2, kvstore.Config{}).run(t, func(w *worker) {
		errs := make([]error, 6)
		for i := range errs {
			w.init(fmt.Sprint(i), filled(5, 0))
		}
		var running sync.WaitGroup
		for i := range errs {
			running.Go(func() {
				value := filled(5, 1)
				for range 8 {
					errs[i] = errors.Join(errs[i], w.PushPull(w.ctx, fmt.Sprint(i), tutti.Of(value), tutti.Of(value)))
				}
				if value[4] != 6561 {
					errs[i] = errors.Join(errs[i], fmt.Errorf("key %d is %v, want 6561", i, value))
				}
			})
		}
		running.Wait()
		w.must(errors.Join(errs...))
	})
}

func TestWithoutServersDifferentKeysAreAMismatch(t *testing.T) {
	newJob(t, 2, 0, kvstore.Config{}).run(t, func(w *worker) {
		w.init("a", filled(2, 0))
		w.init("b", filled(2, 0))
		w.refused(w.Push(w.ctx, []string{"a", "b"}[w.rank], tutti.Of(filled(2, 1))), `rank 0 has push #1 of "a", rank 1 has push #1 of "b"`)
	})
}

func TestAWorkerThatLeavesOrGivesUpIsAnError(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		newJob(t, 3, servers, kvstore.Config{}).run(t, func(w *worker) {
			value := tutti.Of(filled(blocks, 1))
			w.must(w.Init(w.ctx, "w", value))
			if w.barrier(); w.rank == 1 {
				w.Close()
			} else {
				w.blames(w.PushPull(w.ctx, "w", value, value), 1)
				w.blames(w.Pull(w.ctx, "w", value), 1)
			}
			w.barrier()
		})
		newJob(t, 2, servers, kvstore.Config{}).run(t, func(w *worker) {
			value := tutti.Of(filled(blocks, 1))
			w.must(w.Init(w.ctx, "w", value))
			if w.barrier(); w.rank == 1 {
				ctx, cancel := context.WithCancel(w.ctx)
				p := w.Start(ctx, kvstore.Op{Key: "w", Push: value, Pull: value})
				cancel()
				w.check(errors.Is(p.Wait(), context.Canceled), "got %v, want a cancellation", p.Wait())
			}
			if w.barrier(); w.rank == 0 {
				w.PushPull(w.ctx, "w", value, value) // the cancelled push may have arrived
				w.blames(w.PushPull(w.ctx, "w", value, value), 1)
			}
		})
	})
}

func TestStoresShareTheirServers(t *testing.T) {
	j := newJob(t, 2, 2, kvstore.Config{})
	j.run(t, func(w *worker) {
		w.init("w", filled(1, 1))
		for range 2 {
			other, err := kvstore.Open(w.ctx, w.comm, kvstore.Config{Servers: j.servers.Addrs, Token: j.servers.Token})
			w.must(err)
			second := &worker{other, w.ctx, w.comm, w.rank}
			second.init("w", filled(2, 2))
			second.equal("the second store's value", second.pull("w", 2), filled(2, 2))
			second.push("w", filled(2, 5))
			w.must(other.Close())
		}
		w.equal("the first store's value", w.pull("w", 1), filled(1, 1))
	})
}

func TestServersAdmitOnlyTheirToken(t *testing.T) {
	j := newJob(t, 2, 1, kvstore.Config{})
	wrong := *j.servers
	wrong.Token = "another"
	if err := (&job{workers: 2, servers: &wrong}).try(t, func(*worker) {}); !mentions(err, "server 0", "TUTTI_TOKEN") {
		t.Errorf("a wrong token gives %v", err)
	}
	j.run(t, func(w *worker) { w.init("w", filled(1, 1)) })
}

func TestBlobs(t *testing.T) {
	withServers(t, []int{0, 1}, func(t *testing.T, servers int) {
		newJob(t, 3, servers, kvstore.Config{}).run(t, func(w *worker) {
			blob := func(rank int) string { return strings.Repeat("\x00\xff", rank<<13) } // from empty to the limit
			w.must(w.Publish(w.ctx, fmt.Sprint("from ", w.rank), []byte(blob(w.rank))))
			for rank := range 3 {
				got, err := w.WaitFor(w.ctx, fmt.Sprint("from ", rank))
				w.check(err == nil && string(got) == blob(rank), "got %d bytes from rank %d, and %v", len(got), rank, err)
			}
			w.refused(w.Publish(w.ctx, "from 0", []byte("more")), `"from 0"`, "already")
			w.refused(w.Publish(w.ctx, "large", make([]byte, 32<<10+1)), `"large"`, "limit")
			ctx, cancel := context.WithCancel(w.ctx)
			go cancel()
			_, err := w.WaitFor(ctx, "never")
			w.check(errors.Is(err, context.Canceled), "got %v, want a cancellation", err)
			if w.init("w", filled(1, 1)); w.rank == 0 {
				_, err := w.WaitFor(w.ctx, "never")
				w.refused(err, `"never"`, "closed the store")
			}
		})
	})
}

func TestCompressionLosesNothingInTheLongRun(t *testing.T) {
	const n, steps = 70_000, 12 // two blocks
	for name, c := range map[string]struct {
		config    kvstore.Config
		tolerance float64
	}{
		"float16":  {kvstore.Config{Compression: kvstore.Float16}, 1e-3},
		"bfloat16": {kvstore.Config{Compression: kvstore.BFloat16}, 1e-2},
		"2bit":     {kvstore.Config{Compression: kvstore.TwoBit, Threshold: 1}, 2},
		"adaptive": {kvstore.Config{Compression: kvstore.TwoBit}, 4},
		"1bit":     {kvstore.Config{Compression: kvstore.OneBit}, 5},
	} {
		t.Run(name, func(t *testing.T) {
			var results [2][]float32
			for i, servers := range []int{0, 3} {
				c.config.Optimizer = kvstore.SGD(1)
				newJob(t, 2, servers, c.config).run(t, func(w *worker) {
					w.init("w", filled(n, 0))
					grad, want := noise(n), noise(n)
					for range steps {
						w.push("w", grad)
					}
					for i := range want {
						want[i] *= -2 * steps
					}
					if got := w.pull("w", n); w.rank == 0 {
						w.near("the value", got, want, 2*c.tolerance)
						w.check(!slices.Equal(got, want), "nothing was compressed")
						results[i] = got
					}
				})
			}
			if !slices.Equal(results[0], results[1]) {
				t.Error("the result depends on the number of servers")
			}
		})
	}
}

func TestManyKeysAreMadeInOneCallOrNoneIs(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		newJob(t, 2, servers, kvstore.Config{}).run(t, func(w *worker) {
			values := map[string]tutti.Buffer{}
			for i := range 300 {
				values[fmt.Sprint(i)] = tutti.Of(noise(i, i, w.rank))
			}
			w.init("7", filled(7, 5))
			values["odd"] = tutti.Of(filled(1+w.rank, 0))
			w.refused(w.InitMany(w.ctx, values), `float32 x 1 for "odd"`, "float32 x 2")
			w.refused(w.Pull(w.ctx, "1", tutti.Of(filled(1, 0))), "no such key")
			delete(values, "odd")
			w.must(w.InitMany(w.ctx, values))
			w.equal("the key that was there", w.pull("7", 7), filled(7, 5))
			for i := 8; i < 300; i++ {
				w.equal("a first value", w.pull(fmt.Sprint(i), i), noise(i, i, 0))
			}
		})
	})
}
