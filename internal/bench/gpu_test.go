//go:build linux && !tutti_static

package bench

import (
	"testing"

	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

func TestGPUBenchmarksPassTheirChecks(t *testing.T) {
	if !gputest.Real() {
		if err := devices.Adopt(&gputest.Fake{}); err != nil {
			t.Fatal(err)
		}
	}
	for _, operation := range []string{"all_reduce", "alltoall", "sendrecv", "channel"} {
		cfg := brief(operation)
		cfg.Memory = "cuda"
		if rows, err := runLocal(t, 2, cfg, nil); err != nil || len(rows) == 0 {
			t.Errorf("%s: got %d rows, and the error %v", operation, len(rows), err)
		}
	}
}
