package kvstore_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/kvstore"
)

func TestRowsAreMadeOnFirstUseAndRepeatsAreSummed(t *testing.T) {
	withServers(t, anyServers, func(t *testing.T, servers int) {
		newJob(t, 2, servers, kvstore.Config{Optimizer: kvstore.Adagrad(1)}).run(t, func(w *worker) {
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 3, Seed: 5, Uniform: 0.1}))
			ids := []uint64{math.MaxUint64, 0, 1 << 40, 0}
			first := w.peek("t", 3, ids...)
			w.check(w.stats().Rows == 0, "a peek has made rows")
			w.check(slices.Equal(first[3:6], first[9:]) && first[0] != first[3] && slices.Max(first) <= 0.1, "the first values are %v", first)
			w.barrier()
			rows := make([]float32, 12)
			w.must(w.PullRows(w.ctx, "t", ids, tutti.Of(rows)))
			w.equal("the new rows", rows, first)
			w.check(w.stats().Rows == 3, "there are %d rows, want 3", w.stats().Rows)

			// Adagrad's first step is 1 against the sign of the sum, and would be longer if repeats took their own.
			if w.rank == 0 {
				w.must(w.PushRows(w.ctx, "t", ids, tutti.Of([]float32{1, 1, 1, 2, 2, 2, -1, -1, -1, 3, 3, 3})))
			} else {
				w.must(w.PushRows(w.ctx, "t", nil, tutti.Of([]float32{})))
			}
			for i := range first {
				first[i] += []float32{-1, -1, 1, -1}[i/3]
			}
			w.near("the rows", w.peek("t", 3, ids...), first, 1e-6)
		})
	})
}

func TestAPushLeavesTheCallersRowsAlone(t *testing.T) {
	for _, c := range []struct {
		mode    kvstore.Mode
		servers int
	}{{kvstore.Sync, 0}, {kvstore.Sync, 1}, {kvstore.Geo, 1}} {
		optimizer := kvstore.SGD(1)
		optimizer.Clip = 3
		newJob(t, 1, c.servers, kvstore.Config{Mode: c.mode, Optimizer: optimizer}).run(t, func(w *worker) {
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1}))
			rows := []float32{1, 5, 1}
			w.must(w.PushRows(w.ctx, "t", []uint64{7, 8, 7}, tutti.Of(rows)))
			w.equal("the gradients", rows, []float32{1, 5, 1})
			w.equal("the rows", w.peek("t", 1, 7, 8), []float32{-2, -3})
		})
	}
}

func TestAdmissionAndEviction(t *testing.T) {
	withServers(t, anyServers, func(t *testing.T, servers int) {
		newJob(t, 1, servers, kvstore.Config{Optimizer: kvstore.SGD(1)}).run(t, func(w *worker) {
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1, Admit: 3, Evict: 2}))
			for step, c := range []struct {
				pushed []uint64
				rows   int
				values []float32
			}{
				{[]uint64{0, 1, 1, 2}, 0, []float32{0, 0, 0}},
				{[]uint64{0, 1}, 1, []float32{0, -1, 0}},
				{[]uint64{0}, 2, []float32{-1, -1, 0}},
				{[]uint64{0, 2, 2}, 1, []float32{-2, 0, 0}}, // 1 is evicted, and 2's first push is forgotten
				{[]uint64{1, 2}, 2, []float32{-2, 0, -1}},
			} {
				w.must(w.PushRows(w.ctx, "t", c.pushed, tutti.Of(filled(len(c.pushed), 1))))
				values := make([]float32, 3)
				w.must(w.PullRows(w.ctx, "t", count(3), tutti.Of(values)))
				rows := w.stats().Rows
				w.check(rows == c.rows && slices.Equal(values, c.values), "step %d leaves %d rows and %v, want %v", step, rows, values, c)
			}
		})
	})
}

// train takes steps on a dense key and on a table that uses all that tables can do. It returns their values.
func train(w *worker, until int) []float32 {
	w.init("w", noise(blocks))
	w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 5, Seed: 1, Normal: 1, Admit: 2, Evict: 3}))
	for step := w.step("w"); step < until; step++ {
		random, ids := rand.New(rand.NewPCG(uint64(step), uint64(w.rank))), make([]uint64, 300)
		for i := range ids {
			ids[i] = random.Uint64N(1000)
		}
		rows := make([]float32, 5*len(ids))
		w.must(w.PullRows(w.ctx, "t", ids, tutti.Of(rows)))
		w.must(w.PushRows(w.ctx, "t", ids, tutti.Of(rows)))
		w.push("w", noise(blocks, step, w.rank))
	}
	return append(w.pull("w", blocks), w.peek("t", 5, count(1000)...)...)
}

func TestTheNumberOfServersChangesNoBit(t *testing.T) {
	var want []float32
	withServers(t, anyServers, func(t *testing.T, servers int) {
		newJob(t, 2, servers, kvstore.Config{Optimizer: kvstore.Adam(0.1)}).run(t, func(w *worker) {
			got := train(w, 8)
			w.once(func() {
				if want == nil {
					want = got
				}
			})
			w.equal("the values", got, want)
		})
	})
}

func TestAFullTableRefusesTheWholeCall(t *testing.T) {
	withServers(t, anyServers, func(t *testing.T, servers int) {
		for _, mode := range []kvstore.Mode{kvstore.Sync, kvstore.Async, kvstore.Geo}[:min(1+2*servers, 3)] {
			config, steps := kvstore.Config{Mode: mode, Optimizer: kvstore.SGD(1)}, float32(2)
			if mode == kvstore.Geo {
				config.GeoSteps, steps = 1, 1
			}
			newJob(t, 2, servers, config).run(t, func(w *worker) { refuseWhole(w, mode, servers, steps) })
		}
	})
}

// refuseWhole makes calls that are too much for one table on one server. steps is what a push of both workers weighs.
func refuseWhole(w *worker, mode kvstore.Mode, servers int, steps float32) {
	w.init("w", filled(3, 0))
	w.must(w.InitTable(w.ctx, "roomy", kvstore.Table{Width: 1}))
	w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1, Limit: 32 << 10}))
	few, many := count(10), count(10)
	for id := uint64(10); len(many) < 3000; id++ {
		if shard.ServerOf(id, max(servers, 1)) == 0 {
			many = append(many, id)
		}
	}
	batch := func(ids []uint64) *kvstore.Pending {
		return w.Start(w.ctx, kvstore.Op{Key: "w", Push: tutti.Of(filled(3, 1))}, kvstore.Op{Key: "roomy", IDs: few, Push: tutti.Of(filled(10, 1))},
			kvstore.Op{Key: "t", IDs: ids, Push: tutti.Of(filled(len(ids), 1))})
	}
	expect := func(rounds int) {
		w.barrier()
		got := slices.Concat(w.pull("w", 3), w.peek("roomy", 1, few...), w.peek("t", 1, few...))
		w.equal("the values", got, filled(23, -steps*float32(rounds)))
		w.check(w.step("w") == rounds && w.step("t") == rounds, "the steps are %d and %d, want %d", w.step("w"), w.step("t"), rounds)
		w.check(w.stats().Rows == 20*min(rounds, 1), "there are %d rows after %d rounds", w.stats().Rows, rounds)
		w.barrier()
	}
	for round := range 2 { // the second time, room has been promised in advance
		rows := tutti.Of(filled(len(many), 0))
		if err := w.PullRows(w.ctx, "t", many, rows); mode == kvstore.Sync {
			w.must(err) // or the others would wait for this worker's push
		} else {
			w.refused(err, `"t"`, "Limit")
		}
		w.must(w.PeekRows(w.ctx, "t", many, rows))
		w.refused(batch(many).Wait(), `"t"`, "Limit of 32768 bytes")
		expect(round)

		// In a synchronous store all workers are refused if one is.
		var tooMuch *kvstore.Pending
		if w.rank == 1 {
			tooMuch = batch(many)
		} else if mode == kvstore.Sync {
			tooMuch = batch(few)
		}
		if w.must(batch(few).Wait()); tooMuch != nil {
			w.refused(tooMuch.Wait(), `"t"`, "Limit")
		}
		expect(round + 1)
	}
}

func TestARefusedRoundLeavesNoTraceInResidualsOrCheckpoints(t *testing.T) {
	var results [2][]float32
	for refusals := range results {
		config := kvstore.Config{Optimizer: kvstore.SGD(1), Compression: kvstore.OneBit, Checkpoints: t.TempDir()}
		for run := range 2 {
			newJob(t, 2, 2, config).run(t, func(w *worker) {
				w.init("w", filled(100, 0))
				w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1, Limit: 32 << 10}))
				push := func(ids int) error {
					return w.Start(w.ctx, kvstore.Op{Key: "w", Push: tutti.Of(noise(100, w.rank))},
						kvstore.Op{Key: "t", IDs: count(ids), Push: tutti.Of(filled(ids, 1))}).Wait()
				}
				for range refusals {
					w.refused(push(1+9000*w.rank), "Limit")
				}
				w.must(push(1))
				w.check(w.step("w") == run+1 && w.step("t") == run+1, "the steps are %d and %d", w.step("w"), w.step("t"))
				w.must(w.Checkpoint(w.ctx))
				w.once(func() { results[refusals] = w.pull("w", 100) })
			})
		}
	}
	if !slices.Equal(results[0], results[1]) {
		t.Error("the refusals have changed the result")
	}
}

func TestARefusalThatComesTooLateForAnotherWorkerFailsTheStore(t *testing.T) {
	err := newJob(t, 2, 1, kvstore.Config{Optimizer: kvstore.SGD(1)}).try(t, func(w *worker) {
		w.init("w", filled(1, 0))
		w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1, Limit: 32 << 10}))
		if w.rank == 0 {
			w.push("w", filled(1, 1))
			w.refused(w.PushRows(w.ctx, "t", count(1), tutti.Of(filled(1, 1))), "rank 1")
		} else {
			w.must(w.Start(w.ctx, kvstore.Op{Key: "w", Push: tutti.Of(filled(1, 1))}, kvstore.Op{Key: "t", IDs: count(9000), Push: tutti.Of(filled(9000, 1))}).Wait())
		}
	})
	if !mentions(err, "Limit", "cannot take that back") {
		t.Errorf("got %v", err)
	}
}
