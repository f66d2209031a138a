package kvstore_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/kvstore"
)

// homes returns the server of each of the counters.
func homes(servers int) (homes []int) {
	for _, span := range (shard.Spec{Key: "w", Type: shard.Type(tutti.TypeOf[float32]()), Len: blocks}).Spans(servers) {
		homes = append(homes, slices.Repeat([]int{span.Server}, span.Len())...)
	}
	for _, id := range count(rows) {
		homes = append(homes, shard.ServerOf(id, servers))
	}
	return homes
}

func TestARestartedServerRestoresItsShardAndSaysWhatIsLost(t *testing.T) {
	for _, saved := range []int{0, 2} { // with 0, there is no checkpoint yet
		j := newJob(t, 2, 2, counting(t, kvstore.Async))
		j.run(t, func(w *worker) {
			w.initCounters()
			for step := 1; step <= 7; step++ {
				w.countUp(0.5)
				if w.barrier(); step == saved {
					w.must(w.Checkpoint(w.ctx))
				}
				if step == 5 {
					w.once(func() { j.servers.Restart(1) })
				}
				w.barrier()
			}
			var want []float32
			for _, server := range homes(2) {
				want = append(want, float32(7-server*(5-saved)))
			}
			w.equal("the counters", w.counters(), want)
			lost := []kvstore.LostSteps{{Server: 1, Key: "w", First: saved + 1, Last: 5}, {Server: 1, Key: "t", First: saved + 1, Last: 5}}
			w.check(slices.Equal(w.Lost(), lost), "the losses are %v, want %v", w.Lost(), lost)
		})
		if !strings.Contains(j.log.text.String(), "is back, and has lost its part of steps") {
			t.Errorf("the log does not tell of the loss:\n%s", &j.log.text)
		}
	}
}

func TestASynchronousStoreNeverGoesOnWithAMixture(t *testing.T) {
	for replicas := 1; replicas <= 2; replicas++ {
		config := counting(t, kvstore.Sync)
		config.Replicas = replicas
		j := newJob(t, 2, 3, config)
		lose := func(w *worker) { // shard 1
			w.once(func() {
				for server := range replicas {
					j.servers.Kill(1 + server)
				}
				for server := range replicas {
					j.servers.Restart(1 + server)
				}
			})
		}
		err := j.try(t, func(w *worker) {
			w.initCounters()
			w.countUp(0.5)
			w.must(w.Checkpoint(w.ctx))
			lose(w) // which costs no step
			w.countUp(0.5)
			w.expectStep(2)
			lose(w)
			w.countUp(0.5)
			w.must(w.Checkpoint(w.ctx))
		})
		if !mentions(err, "has lost its part of steps 2 to 2", "newest checkpoint") {
			t.Errorf("with %d replicas, got %v", replicas, err)
		}
		newJob(t, 2, 3, config).run(t, func(w *worker) {
			w.initCounters()
			w.expectStep(1)
		})
	}
}

func TestARestartBeforeTheFirstCheckpointNeedsNoRank0(t *testing.T) {
	for _, mode := range []kvstore.Mode{kvstore.Async, kvstore.Geo} {
		j := newJob(t, 2, 2, counting(t, mode))
		j.run(t, func(w *worker) {
			if w.rank == 1 { // it comes late, and must keep the first value, not the one that it finds
				w.barrier()
			}
			w.init("w", noise(blocks, w.rank))
			if w.rank == 0 {
				w.push("w", filled(blocks, 5))
				w.must(w.Close())
				w.barrier()
				return
			}
			j.servers.Restart(0)
			j.servers.Restart(1)
			w.equal("the value", w.pull("w", blocks), noise(blocks, 0))
			w.push("w", noise(blocks, 0))
			w.must(w.Checkpoint(w.ctx))
		})
	}
}

func TestACheckpointWaitsForNoWorkerThatOnlyOtherShardsHaveSeenGo(t *testing.T) {
	j := newJob(t, 2, 2, counting(t, kvstore.Async))
	j.options = []tutti.Option{tutti.WithTimeout(time.Hour)}
	j.run(t, func(w *worker) {
		w.initCounters()
		if w.countUp(1); w.rank == 1 {
			w.must(w.Close())
		}
		if w.barrier(); w.rank == 1 {
			return
		}
		for range 2 {
			j.servers.Restart(1)
			w.counters()
		}
		w.must(w.Checkpoint(w.ctx))
		lost := []kvstore.LostSteps{{Server: 1, Key: "w", First: 1, Last: 1}, {Server: 1, Key: "t", First: 1, Last: 1}}
		w.check(slices.Equal(w.Lost(), lost), "the losses are %v, want %v", w.Lost(), lost)
	})
}

func TestARefusedRoundIsNoLostStep(t *testing.T) {
	j := newJob(t, 2, 1, counting(t, kvstore.Sync))
	j.run(t, func(w *worker) {
		w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1, Limit: 32 << 10}))
		push := func(ids int) error { return w.PushRows(w.ctx, "t", count(ids), tutti.Of(filled(ids, 1))) }
		w.refused(push(1+9000*w.rank), "Limit")
		w.must(push(1))
		w.must(w.Checkpoint(w.ctx))
		w.once(func() { j.servers.Restart(0) })
		w.must(push(1))
		w.equal("the row", w.peek("t", 1, 0), []float32{-4})
		w.check(w.step("t") == 2, "the step is %d, want 2", w.step("t"))
	})
}

func TestAServerThatStaysAwayOrComesBackEmptyIsAnError(t *testing.T) {
	j := newJob(t, 1, 1, kvstore.Config{})
	j.run(t, func(w *worker) {
		w.init("w", filled(1, 1))
		j.servers.Restart(0)
		w.refused(w.Pull(w.ctx, "w", tutti.Of(filled(1, 0))), "server 0", "keeps no checkpoints")
	})
	j = newJob(t, 1, 1, kvstore.Config{})
	j.options = []tutti.Option{tutti.WithTimeout(2 * time.Second)}
	j.run(t, func(w *worker) {
		w.init("w", filled(1, 1))
		j.servers.Kill(0)
		w.refused(w.Pull(w.ctx, "w", tutti.Of(filled(1, 0))), "server 0 ("+j.servers.Addrs[0], "has not come back in 2s")
	})
}

func kills() int {
	if *long {
		return 200
	} else if testing.Short() {
		return 3
	}
	return 10
}

// Servers are killed while the workers push and take checkpoints. Each counter must end with exactly the steps
// that were not reported as lost.
func TestKillsLoseWhatIsReportedAndApplyNothingTwice(t *testing.T) {
	j := &job{workers: 2, config: counting(t, kvstore.Async), servers: kvtest.Spawn(t, 2, *command)}
	j.config.CheckpointEvery = 3
	var killer sync.WaitGroup
	defer killer.Wait()
	var done atomic.Bool
	var mu sync.Mutex
	progress, kept := make(chan struct{}), map[kvstore.LostSteps]float32{}
	j.run(t, func(w *worker) {
		w.initCounters()
		w.once(func() {
			killer.Go(func() {
				defer done.Store(true)
				for range kills() {
					select {
					case <-progress:
					case <-w.ctx.Done():
						return
					}
					time.Sleep(rand.N(20 * time.Millisecond))
					j.servers.Restart(rand.N(2))
				}
			})
		})
		for over := []int32{0}; over[0] == 0; w.must(w.comm.Broadcast(w.ctx, tutti.Of(over), 0)) {
			if w.countUp(1); done.Load() {
				over[0] = 1
			}
			select {
			case progress <- struct{}{}:
			default:
			}
		}
		w.counters() // any loss is known once all servers have answered
		mu.Lock()
		for _, key := range []string{"w", "t"} {
			for server := range 2 {
				kept[kvstore.LostSteps{Server: server, Key: key}] += float32(w.step(key) - lostSteps(w.Lost(), server, key))
			}
		}
		mu.Unlock()
		w.barrier()
		var want []float32
		for i, server := range homes(2) {
			want = append(want, kept[kvstore.LostSteps{Server: server, Key: []string{"w", "t"}[i/blocks]}])
		}
		w.equal("the counters", w.counters(), want)
	})
}

func lostSteps(losses []kvstore.LostSteps, server int, key string) int {
	lost := map[int]bool{}
	for _, l := range losses {
		for step := l.First; step <= l.Last && l.Server == server && l.Key == key; step++ {
			lost[step] = true
		}
	}
	return len(lost)
}

// The whole job dies, at a random moment of a loop that does little but take checkpoints.
func TestKillsNeverLoseTheLastFinishedCheckpoint(t *testing.T) {
	config, finished, torn := counting(t, kvstore.Sync), 0, 0
	for round := range kills() + 1 {
		j := &job{workers: 1, config: config, servers: kvtest.Spawn(t, 1+round%3, *command)}
		j.run(t, func(w *worker) {
			w.initCounters()
			// The one that was being taken may have been finished without the worker hearing of it.
			step := w.step("w")
			w.check(step == finished || step == finished+1, "step %d is restored, and %d was saved", step, finished)
			if w.expectStep(step); round == kills() {
				return
			}
			start := time.Now()
			w.must(w.Checkpoint(w.ctx))
			ctx, cancel := context.WithCancel(w.ctx)
			killed := make(chan struct{})
			time.AfterFunc(rand.N(3*time.Since(start)), func() {
				defer close(killed)
				for _, i := range rand.Perm(len(j.servers.Addrs)) {
					j.servers.Kill(i)
				}
				cancel()
			})
			push := []kvstore.Op{{Key: "w", Push: tutti.Of(filled(blocks, -1))}, {Key: "t", IDs: count(rows), Push: tutti.Of(filled(rows, -1))}}
			for finished = step; w.Start(ctx, push...).Wait() == nil && w.Checkpoint(ctx) == nil; {
				finished++
			}
			<-killed
			w.Close()
		})
		if log := j.log.text.String(); strings.Contains(log, "damaged") {
			t.Fatalf("a kill has damaged a checkpoint:\n%s", log)
		}
		if round < kills() && slices.ContainsFunc(names(t, config.Checkpoints), func(name string) bool { return strings.HasPrefix(name, "draft") }) {
			torn++
		}
	}
	t.Logf("%d checkpoints were finished; %d of %d kills left a draft", finished, torn, kills())
}
