package kvstore_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/kv/kvtest"
)

func BenchmarkIdleServer(b *testing.B) {
	j := &job{workers: 8, servers: kvtest.Spawn(b, 1, *command)}
	j.run(b, func(w *worker) {
		used := func() float64 {
			var now unix.Timespec
			w.must(unix.ClockGettime(int32(^j.servers.Pids[0]<<3|2), &now)) // as clock_getcpuclockid has it
			return float64(now.Nano())
		}
		w.init("w", filled(1, 0))
		w.once(func() {
			time.Sleep(time.Second)
			before := used()
			for b.Loop() {
				time.Sleep(time.Second)
			}
			b.ReportMetric(100*(used()-before)/float64(b.Elapsed()), "%core")
		})
	})
}
