package kvstore_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

func names(t *testing.T, folder string) (names []string) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if entry.Name() != ".lock" {
			names = append(names, entry.Name())
		}
	}
	return names
}

func TestTrainingResumesOnAnyNumberOfServers(t *testing.T) {
	var want []float32
	config := kvstore.Config{Optimizer: kvstore.Adam(0.1)}
	newJob(t, 2, 0, config).run(t, func(w *worker) {
		if got := train(w, 10); w.rank == 0 {
			want = got
		}
	})
	config.Checkpoints = filepath.Join(t.TempDir(), "a b", "c")
	for i, servers := range []int{3, 3, 0, 2, 1} {
		newJob(t, 2, servers, config).run(t, func(w *worker) {
			if i == 0 {
				w.init("../left alone", filled(2, 7))
			}
			got := train(w, 2*i+2)
			if w.must(w.Checkpoint(w.ctx)); i == 4 {
				w.equal("the values", got, want)
				w.refused(w.Init(w.ctx, "../left alone", tutti.Of(filled(3, 0))), `"../left alone"`, "checkpoint has float32 x 2")
				w.must(w.InitWith(w.ctx, "../left alone", tutti.Of(filled(2, 0)), kvstore.SGD(1)))
				w.push("../left alone", filled(2, 1))
				w.equal("the key that was left alone", w.pull("../left alone", 2), filled(2, 5))
			}
		})
	}
	if got := names(t, config.Checkpoints); !slices.Equal(got, []string{"checkpoint-00000004", "checkpoint-00000005"}) {
		t.Errorf("the folder holds %q", got)
	}
}

// trainAll trains a dense value and a table with each optimizer, and returns their values.
func trainAll(w *worker, until int) (all []float32) {
	sgd, rmsProp := kvstore.SGD(0.1), kvstore.RMSprop(0.1)
	sgd.Momentum, rmsProp.Momentum = 0.9, 0.5
	for _, o := range []kvstore.Optimizer{
		sgd, rmsProp, kvstore.Adagrad(0.1), kvstore.RowAdagrad(0.1), kvstore.Adadelta(1), kvstore.Adam(0.1), kvstore.AdamW(0.1), kvstore.Adamax(0.1),
	} {
		dense, table := "dense/"+o.Name, "table/"+o.Name
		w.must(w.InitTable(w.ctx, table, kvstore.Table{Width: 2, Seed: 7, Uniform: 1, Admit: 2, Evict: 3, Optimizer: o}))
		for step := w.step(table); step < until; step++ {
			w.must(w.PushRows(w.ctx, table, []uint64{0, uint64(step / 2), uint64(5 + step%2), 1 << 63}, tutti.Of(noise(8, step))))
		}
		if all = append(all, w.peek(table, 2, append(count(7), 1<<63)...)...); o.Name == "row-adagrad" {
			continue
		}
		w.must(w.InitWith(w.ctx, dense, tutti.Of(noise(3)), o))
		for step := w.step(dense); step < until; step++ {
			w.push(dense, noise(3, step))
		}
		all = append(all, w.pull(dense, 3)...)
	}
	return all
}

// testdata/version1 is trainAll after 3 steps, from one worker and two servers. It is never written again.
func TestVersion1ResumesWithEveryOptimizer(t *testing.T) {
	var want []float32
	newJob(t, 1, 0, kvstore.Config{}).run(t, func(w *worker) { want = trainAll(w, 6) })
	withServers(t, []int{0, 3}, func(t *testing.T, servers int) {
		config := kvstore.Config{Checkpoints: t.TempDir()}
		if err := os.CopyFS(config.Checkpoints, os.DirFS("testdata/version1")); err != nil {
			t.Fatal(err)
		}
		newJob(t, 1, servers, config).run(t, func(w *worker) {
			w.check(w.stats().Rows > 0, "nothing is restored")
			w.near("the values", trainAll(w, 6), want, 1e-6)
		})
	})
}

// With one worker, geo mode takes the synchronous steps, to rounding. So their checkpoints are interchangeable.
func TestGeoCheckpointsHoldTheOptimizersState(t *testing.T) {
	train := func(w *worker, until int) []float32 {
		w.init("w", noise(blocks))
		w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 2, Normal: 1, Optimizer: kvstore.Adagrad(0.1)}))
		for step := w.step("w"); step < until; step++ {
			w.push("w", noise(blocks, step))
			w.must(w.PushRows(w.ctx, "t", count(9-step%3), tutti.Of(noise(18-step%3*2, step))))
		}
		return append(w.pull("w", blocks), w.peek("t", 2, count(9)...)...)
	}
	var want []float32
	newJob(t, 1, 0, kvstore.Config{Optimizer: kvstore.Adam(0.1)}).run(t, func(w *worker) { want = train(w, 9) })
	folder := t.TempDir()
	for i, config := range []kvstore.Config{{Mode: kvstore.Geo, GeoSteps: 2}, {Mode: kvstore.Geo, GeoSteps: 3}, {}} {
		config.Optimizer, config.Checkpoints = kvstore.Adam(0.1), folder
		newJob(t, 1, 3-i, config).run(t, func(w *worker) {
			got := train(w, 3*i+3)
			if w.must(w.Checkpoint(w.ctx)); i == 2 {
				w.near("the values", got, want, 1e-5)
			}
		})
	}
}

// counting is a store in which each push of all workers adds 1 to everything.
func counting(t *testing.T, mode kvstore.Mode) kvstore.Config {
	return kvstore.Config{Mode: mode, Optimizer: kvstore.SGD(1), Checkpoints: t.TempDir()}
}

const rows = 50

func (w *worker) initCounters() {
	w.init("w", filled(blocks, 0))
	w.must(w.InitTable(w.ctx, "t", kvstore.Table{Width: 1}))
}

func (w *worker) countUp(by float32) {
	w.push("w", filled(blocks, -by))
	w.must(w.PushRows(w.ctx, "t", count(rows), tutti.Of(filled(rows, -by))))
}

func (w *worker) counters() []float32 {
	return append(w.pull("w", blocks), w.peek("t", 1, count(rows)...)...)
}

func (w *worker) expectStep(step int) {
	w.check(w.step("w") == step && w.step("t") == step, "the steps are %d and %d, want %d", w.step("w"), w.step("t"), step)
	w.equal("the counters", w.counters(), filled(blocks+rows, float32(step)))
}

func TestPeriodicCheckpointsFallBetweenSteps(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		config := counting(t, kvstore.Sync)
		config.CheckpointEvery = 3
		for _, from := range []int{0, 6, 12} {
			newJob(t, 2, servers, config).run(t, func(w *worker) {
				w.initCounters()
				w.expectStep(from)
				for range 8 {
					w.countUp(0.5)
				}
			})
		}
	})
}

func TestAnAsyncCheckpointHasEachPushWholeOrNotAtAll(t *testing.T) {
	config := counting(t, kvstore.Async)
	for range 3 {
		newJob(t, 3, 3, config).run(t, func(w *worker) {
			w.initCounters()
			all := w.counters()
			w.equal("the value", all[:blocks], filled(blocks, all[0]))
			w.equal("the rows", all[blocks:], filled(rows, all[blocks]))
			w.barrier()
			for step := range 12 {
				if w.countUp(1); step == 3+w.rank {
					w.must(w.Checkpoint(w.ctx))
				}
			}
		})
	}
}

func TestADamagedCheckpointIsNamedAndPassedOver(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		config := counting(t, kvstore.Sync)
		damage := func(number int) string {
			path := filepath.Join(config.Checkpoints, fmt.Sprintf("checkpoint-%08d/shard-%d", number, max(servers-1, 0)))
			data, err := os.ReadFile(path)
			if err == nil {
				data[len(data)/2] ^= 1
				err = os.WriteFile(path, data, 0o666)
			}
			if err != nil {
				t.Fatal(err)
			}
			return path
		}
		resume := func(from, steps int) *job {
			j := newJob(t, 2, servers, config)
			j.run(t, func(w *worker) {
				w.initCounters()
				w.expectStep(from)
				for range steps {
					w.countUp(0.5)
					w.must(w.Checkpoint(w.ctx))
				}
			})
			return j
		}
		resume(0, 2)
		path := damage(2)
		if log := resume(1, 1).log.text.String(); !strings.Contains(log, path+" is damaged") {
			t.Errorf("the log does not name %s:\n%s", path, log)
		}
		damage(3)
		resume(1, 0) // the damaged one has not pushed the good one out
		path = damage(1)
		if err := newJob(t, 2, servers, config).try(t, func(*worker) {}); !mentions(err, path, "no checkpoint is whole") {
			t.Errorf("with none whole, Open gives %v", err)
		}
	})
}

func TestPeriodicCheckpointsFollowAnyKeyAndAnyWorker(t *testing.T) {
	config := counting(t, kvstore.Async)
	config.CheckpointEvery = 3
	newJob(t, 2, 1, config).run(t, func(w *worker) {
		w.init("body", filled(1, 0))
		w.init("head", filled(1, 0))
		for step := range 14 * w.rank { // rank 0 only watches
			w.push([]string{"body", "head"}[step/10], filled(1, -1))
		}
		w.barrier()
	})
	j := newJob(t, 1, 1, config)
	j.run(t, func(w *worker) {
		w.init("head", filled(1, 0))
		w.equal("the key that came late", w.pull("head", 1), filled(1, 3))
	})
}

func TestAFolderIsForOneStoreAndIsNoCheckpoint(t *testing.T) {
	withServers(t, []int{0, 1}, func(t *testing.T, servers int) {
		t.Parallel() // each waits for the folder
		config := kvstore.Config{Optimizer: kvstore.Adam(1), Checkpoints: t.TempDir()}
		second := newJob(t, 1, 1-servers, config)
		newJob(t, 1, servers, config).run(t, func(w *worker) {
			w.init("w", filled(1, 0))
			w.must(w.Checkpoint(w.ctx))
			w.refused(second.try(t, func(*worker) {}), "another store is using")
		})
		config.Optimizer = kvstore.SGD(1)
		j := newJob(t, 1, servers, config)
		if j.run(t, func(w *worker) { w.init("w", filled(1, 0)) }); !strings.Contains(j.log.text.String(), "key=w old=adam") {
			t.Errorf("the log does not say that state is dropped:\n%s", &j.log.text)
		}
		config.Checkpoints = filepath.Join(config.Checkpoints, "checkpoint-00000001")
		if err := newJob(t, 1, servers, config).try(t, func(*worker) {}); !mentions(err, "is one checkpoint") {
			t.Errorf("a checkpoint for a folder gives %v", err)
		}
	})
}

func TestResidualsAndTheRateAreInACheckpoint(t *testing.T) {
	train := func(w *worker, until int) []float32 {
		w.init("w", filled(blocks, 0))
		for step := w.step("w"); step < until; step++ {
			if step == 1 {
				w.must(w.SetRate(0.25))
			}
			w.push("w", noise(blocks, step, w.rank))
		}
		return w.pull("w", blocks)
	}
	var want []float32
	config := kvstore.Config{Optimizer: kvstore.SGD(1), Compression: kvstore.OneBit}
	newJob(t, 2, 0, config).run(t, func(w *worker) {
		got := train(w, 8)
		w.once(func() { want = got })
	})
	config.Checkpoints, config.CheckpointEvery = t.TempDir(), 2
	for i, servers := range []int{2, 0, 3, 1} { // the first two leave a periodic checkpoint
		newJob(t, 2, servers, config).run(t, func(w *worker) {
			got := train(w, []int{3, 5, 6, 8}[i])
			if i == 2 {
				w.must(w.Checkpoint(w.ctx))
			} else if i == 3 {
				w.equal("the value", got, want)
			}
		})
	}

	// One worker takes over the residuals of both, and a program that names another rate gets that.
	config.Optimizer, config.Compression, config.CheckpointEvery = kvstore.SGD(2), kvstore.BFloat16, 0
	newJob(t, 1, 1, config).run(t, func(w *worker) {
		before := train(w, 0)
		w.push("w", filled(blocks, 0))
		exact := filled(blocks, 0)
		for step := range 12 {
			for i, x := range noise(blocks, step/2, step%2) {
				exact[i] += x
			}
		}
		// The first step was at the rate 1, and the next five at a quarter. What they have left out now comes at 2.
		var first []float32
		newJob(t, 2, 0, kvstore.Config{Optimizer: kvstore.SGD(1), Compression: kvstore.OneBit}).run(t, func(w *worker) {
			got := train(w, 1)
			w.once(func() { first = got })
		})
		for i := range exact {
			exact[i] = before[i] - 2*(exact[i]+first[i]+4*(before[i]-first[i]))
		}
		w.near("the value", w.pull("w", blocks), exact, 0.1)
	})
}

func TestPeriodicCheckpointsDoNotFailInSilence(t *testing.T) {
	withServers(t, []int{0, 1}, func(t *testing.T, servers int) {
		for steps, want := range map[int]string{2: "the latest periodic checkpoint has failed", 9: "3 periodic checkpoints in a row have failed"} {
			config := counting(t, kvstore.Sync)
			config.CheckpointEvery = 1
			err := newJob(t, 1, servers, config).try(t, func(w *worker) {
				w.initCounters()
				w.must(errors.Join(os.RemoveAll(config.Checkpoints), os.WriteFile(config.Checkpoints, nil, 0o666)))
				for range steps {
					w.countUp(1)
				}
			})
			if !mentions(err, want, "not a") {
				t.Errorf("after %d steps, got %v", steps, err)
			}
		}
	})
}

func TestPushesGoOnBesideACheckpointAndAreNotInIt(t *testing.T) {
	withServers(t, []int{0, 2}, func(t *testing.T, servers int) {
		config, ballast := counting(t, kvstore.Sync), make([]float32, 4<<20)
		newJob(t, 1, servers, config).run(t, func(w *worker) {
			w.init("ballast", ballast) // which is written first
			w.initCounters()
			saved := make(chan error, 1)
			go func() { saved <- w.Checkpoint(w.ctx) }()
			for len(saved) == 0 {
				w.must(w.Start(w.ctx, kvstore.Op{Key: "w", Push: tutti.Of(filled(blocks, -1))},
					kvstore.Op{Key: "t", IDs: count(rows), Push: tutti.Of(filled(rows, -1))}).Wait())
			}
			w.must(<-saved)
		})
		newJob(t, 1, servers, config).run(t, func(w *worker) {
			w.initCounters()
			w.expectStep(w.step("w"))
		})
	})
}

func TestTheFolderStaysLockedWhileServer0IsDown(t *testing.T) {
	config := counting(t, kvstore.Sync)
	j := newJob(t, 1, 1, config)
	j.run(t, func(w *worker) {
		w.initCounters()
		j.servers.Kill(0)
		lock, err := os.Open(filepath.Join(config.Checkpoints, ".lock"))
		w.must(err)
		defer lock.Close()
		w.check(unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil, "the lock has lapsed")
		j.servers.Restart(0)
		w.countUp(1)
	})
}
