package kvstore_test

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/client"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

func (w *worker) replicated() bool {
	all, err := client.Inside(w.Store).Replicated(w.ctx)
	w.must(err)
	return all
}

// underFire calls step on each worker until servers have been killed often enough, each at a random moment after the
// one before has caught up. It returns how many steps that were, and the longest.
func underFire(t *testing.T, j *job, begin func(*worker), step func(*worker, int), end func(*worker, int)) (steps int) {
	var killer sync.WaitGroup
	defer killer.Wait()
	var killing atomic.Bool
	var longest time.Duration
	j.config.Replicas = 2
	j.run(t, func(w *worker) {
		begin(w)
		n, left := 0, []int32{int32(kills())}
		for ; left[0] >= 0; w.must(w.comm.Broadcast(w.ctx, tutti.Of(left), 0)) {
			start := time.Now()
			if step(w, n); w.rank == 0 && !killing.Load() && w.replicated() {
				killing.Store(true)
				if left[0]--; left[0] >= 0 {
					killer.Go(func() {
						time.Sleep(rand.N(10 * time.Millisecond))
						j.servers.Restart(rand.N(len(j.servers.Addrs)))
						killing.Store(false)
					})
				}
			}
			if n++; w.rank == 0 {
				steps, longest = n, max(longest, time.Since(start))
			}
		}
		w.check(w.Lost() == nil, "the store has lost %v", w.Lost())
		end(w, n)
	})
	t.Logf("%d kills in %d steps, of which the longest took %v", kills(), steps, longest)
	return steps
}

func TestKillsChangeNoBitOfSynchronousTraining(t *testing.T) {
	config := kvstore.Config{Optimizer: kvstore.Adam(0.1)}
	grads := [2][]float32{noise(blocks, 0), noise(blocks, 1)}
	begin := func(w *worker) { train(w, 0) }
	step := func(w *worker, n int) {
		random, ids := rand.New(rand.NewPCG(uint64(n), uint64(w.rank))), make([]uint64, 300)
		for i := range ids {
			ids[i] = random.Uint64N(1000)
		}
		rows, value := make([]float32, 5*len(ids)), slices.Clone(grads[(n+w.rank)%2])
		w.must(w.PullRows(w.ctx, "t", ids, tutti.Of(rows)))
		w.must(w.PushRows(w.ctx, "t", ids, tutti.Of(rows)))
		w.must(w.PushPull(w.ctx, "w", tutti.Of(value), tutti.Of(value)))
		w.push("w", value)
	}
	var got []float32
	j := &job{workers: 2, config: config, servers: kvtest.Spawn(t, 3, *command)}
	j.config.Checkpoints, j.config.CheckpointEvery = t.TempDir(), 40
	steps := underFire(t, j, begin, step, func(w *worker, _ int) {
		all := train(w, 0)
		w.once(func() { got = all })
	})
	newJob(t, 2, 0, config).run(t, func(w *worker) {
		begin(w)
		for n := range steps {
			step(w, n)
		}
		w.equal("the values", got, train(w, 0))
	})
}

func TestKillsLeaveEachPushAppliedOnce(t *testing.T) {
	for name, config := range map[string]kvstore.Config{"async": {Mode: kvstore.Async}, "geo": {Mode: kvstore.Geo, GeoSteps: 1}} {
		t.Run(name, func(t *testing.T) {
			config.Optimizer = kvstore.SGD(1)
			by := map[string]float32{"async": 0.5, "geo": 1}[name]
			underFire(t, &job{workers: 2, config: config, servers: kvtest.Spawn(t, 2, *command)},
				(*worker).initCounters, func(w *worker, _ int) { w.countUp(by) }, func(w *worker, steps int) {
					w.barrier()
					w.expectStep(steps)
				})
		})
	}
}

func TestARestartedBackupGetsAnOpenRoundAndAllThatACheckpointHeld(t *testing.T) {
	config := counting(t, kvstore.Sync)
	newJob(t, 1, 0, config).run(t, func(w *worker) {
		w.initCounters()
		w.countUp(1)
		w.must(w.Checkpoint(w.ctx))
	})
	config.Replicas = 2
	j := newJob(t, 2, 2, config)
	j.run(t, func(w *worker) {
		restartBoth := func() {
			for server := range 2 {
				for j.servers.Restart(server); !w.replicated(); {
					time.Sleep(time.Millisecond)
				}
			}
		}
		w.once(restartBoth)
		w.initCounters()
		w.once(func() {
			w.push("w", filled(blocks, -1))
			restartBoth()
		})
		if w.rank == 1 {
			w.push("w", filled(blocks, 0))
		}
		w.must(w.PushRows(w.ctx, "t", count(rows), tutti.Of(filled(rows, -0.5))))
		w.expectStep(2)
	})
}

func TestAFrozenServerIsLeftBehindAndCatchesUpWhenItWakes(t *testing.T) {
	j := &job{workers: 1, config: kvstore.Config{Optimizer: kvstore.SGD(1), Replicas: 2}, servers: kvtest.Spawn(t, 2, *command)}
	j.options = []tutti.Option{tutti.WithTimeout(2 * time.Second)}
	j.run(t, func(w *worker) {
		w.initCounters()
		w.countUp(1)
		w.must(syscall.Kill(j.servers.Pids[1], syscall.SIGSTOP))
		w.countUp(1)
		w.must(syscall.Kill(j.servers.Pids[1], syscall.SIGCONT))
		for !w.replicated() {
			time.Sleep(time.Millisecond)
		}
		j.servers.Kill(0)
		w.countUp(1)
		w.expectStep(3)
	})
}
