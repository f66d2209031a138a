package kvstore_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

func BenchmarkInitMany(b *testing.B) {
	j := &job{workers: 1, servers: kvtest.Spawn(b, 1, *command)}
	j.run(b, func(w *worker) {
		for round := 0; b.Loop(); round++ {
			values := map[string]tutti.Buffer{}
			for i := range 100_000 {
				values[fmt.Sprint(round, "/", i)] = tutti.Of(filled(16, 1))
			}
			w.must(w.InitMany(w.ctx, values))
		}
	})
}

// The store is 256 keys of 4 MiB, which are pushed in turn while it is saved.
func BenchmarkPushesBesideACheckpoint(b *testing.B) {
	const keys, length = 256, 1 << 20
	j := &job{workers: 1, config: kvstore.Config{Optimizer: kvstore.SGD(1), Checkpoints: b.TempDir()}, servers: kvtest.Spawn(b, 1, *command)}
	j.run(b, func(w *worker) {
		value := filled(length, 1)
		for key := range keys {
			w.init(fmt.Sprint(key), value)
		}
		var longest time.Duration
		for key := 0; b.Loop(); {
			saved := make(chan error, 1)
			go func() { saved <- w.Checkpoint(w.ctx) }()
			for ; len(saved) == 0; key++ {
				start := time.Now()
				w.push(fmt.Sprint(key%keys), value)
				longest = max(longest, time.Since(start))
			}
			w.must(<-saved)
		}
		b.ReportMetric(1000*longest.Seconds(), "longest-push-ms")
	})
}

func BenchmarkAllReduceBesideAStore(b *testing.B) {
	j := &job{workers: 2, servers: kvtest.Spawn(b, 1, *command)}
	j.run(b, func(w *worker) {
		w.init("w", filled(1, 0))
		w.push("w", filled(1, 0))
		for _, state := range []string{"open", "closed"} {
			const calls = 1_000_000
			data, start := tutti.Of(filled(2, 0)), time.Now()
			for range calls {
				if err := w.comm.AllReduce(w.ctx, data, data, tutti.Sum); err != nil {
					w.must(err)
				}
			}
			w.once(func() { b.ReportMetric(float64(time.Since(start))/calls, "ns-"+state) })
			w.must(w.Close())
		}
	})
}
