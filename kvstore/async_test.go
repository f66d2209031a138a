package kvstore_test

import (
	"errors"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

func TestAsyncAppliesEachPushOnce(t *testing.T) {
	withServers(t, someServers, func(t *testing.T, servers int) {
		newJob(t, 3, servers, kvstore.Config{Mode: kvstore.Async, Optimizer: kvstore.SGD(1)}).run(t, func(w *worker) {
			w.init("w", filled(blocks, float32(100*w.rank)))
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1}))
			for range 5 * w.rank { // rank 0 pushes nothing, and nobody waits for it
				w.push("w", filled(blocks, 1))
				w.must(w.PushRows(w.ctx, "t", count(20), tutti.Of(filled(20, 2))))
			}
			w.barrier()
			w.equal("the value", w.pull("w", blocks), filled(blocks, -15))
			w.equal("the rows", w.peek("t", 1, count(20)...), filled(20, -30))
			if err := w.Init(w.ctx, "v", tutti.Of(filled(1+w.rank/2, 0))); w.rank == 2 {
				w.refused(err, `"v"`, "float32 x 1", "float32 x 2")
			} else {
				w.must(err)
			}
		})
	})
	newJob(t, 1, 1, kvstore.Config{Mode: kvstore.Async}).run(t, func(w *worker) {
		w.refused(w.Init(w.ctx, "w", tutti.Of(filled(1, 0))), `"w"`, "needs an optimizer")
	})
}

func TestAsyncDropsWhatIsTooStale(t *testing.T) {
	newJob(t, 2, 2, kvstore.Config{Mode: kvstore.Async, Staleness: 2, Optimizer: kvstore.SGD(1)}).run(t, func(w *worker) {
		w.init("w", filled(blocks, 0))
		for _, c := range []struct {
			between, dropped int
			value            float32
		}{{2, 0, -102}, {3, 1, -105}, {0, 1, -205}} {
			w.pull("w", blocks)
			w.once(func() {
				for range c.between {
					w.push("w", filled(blocks, 1))
				}
			})
			if w.rank == 1 {
				w.push("w", filled(blocks, 100))
			}
			w.barrier()
			w.equal("the value", w.pull("w", blocks), filled(blocks, c.value))
			w.check(w.stats().Dropped == c.dropped*w.rank, "%d pushes were dropped", w.stats().Dropped)
			w.barrier()
		}
	})
}

func TestAsyncOutlivesAFailedWorker(t *testing.T) {
	j := newJob(t, 2, 2, kvstore.Config{Mode: kvstore.Async, Optimizer: kvstore.SGD(1), Checkpoints: t.TempDir()})
	j.run(t, func(w *worker) {
		if w.init("w", filled(3, 0)); w.rank == 0 {
			_, err := w.WaitFor(w.ctx, "ready")
			w.must(err)
			w.comm.Abort(errors.New("it has had enough"))
			return
		}
		w.must(w.Publish(w.ctx, "ready", nil))
		w.blames(w.comm.Barrier(w.ctx), 0)
		w.push("w", filled(3, 1))
		w.must(w.Checkpoint(w.ctx))
		w.equal("the value", w.pull("w", 3), filled(3, -1))
	})
}

func TestGeoAveragesLocalMoves(t *testing.T) {
	withServers(t, someServers, func(t *testing.T, servers int) {
		j := newJob(t, 2, servers, kvstore.Config{Mode: kvstore.Geo, GeoSteps: 3, Optimizer: kvstore.SGD(1), Checkpoints: t.TempDir()})
		ids := []uint64{7, 9, 7}
		expect := func(w *worker, what string, x float32) {
			w.equal(what, w.pull("w", blocks), filled(blocks, 10+x))
			w.equal(what+", in the table", w.peek("t", 2, 7, 8, 9), []float32{2 * x, 2 * x, 0, 0, x, x})
		}
		j.run(t, func(w *worker) {
			w.init("w", filled(blocks, 10))
			w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 2}))
			own := float32(2 + 2*w.rank)
			step := func() {
				w.push("w", filled(blocks, own))
				w.must(w.PushRows(w.ctx, "t", ids, tutti.Of(filled(6, own))))
			}
			step()
			step()
			w.barrier()
			expect(w, "the worker's own copy", -2*own)
			w.barrier()
			step()
			w.barrier()
			expect(w, "the mean of both", -9)
			w.barrier()
			step() // neither of the two ways to hand this in must lose it
			if w.rank == 1 {
				w.must(w.Close())
			}
			w.once(func() {
				w.must(w.Checkpoint(w.ctx))
				expect(w, "the value at the end", -12)
			})
		})
	})
}
