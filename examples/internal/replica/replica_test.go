package replica

import (
	"context"
	"math"
	"strings"
	"testing"

	"github.com/tutti/tutti"
)

// report runs Report on three ranks, the last of which has a weight of its own.
func report(t *testing.T, lastWeight float32) (string, error) {
	var out strings.Builder
	err := tutti.Local(t.Context(), 3, func(ctx context.Context, comm *tutti.Comm) error {
		weights := []float32{1, 0}
		if comm.Rank() == 2 {
			weights[1] = lastWeight
		}
		return Report(ctx, comm, &out, weights, comm.Rank()+1, 8)
	})
	return out.String(), err
}

func TestIdenticalWeights(t *testing.T) {
	if out, err := report(t, 0); err != nil || !strings.HasPrefix(out, "test accuracy 0.7500\nall ranks hold identical weights (3 compared") {
		t.Errorf("got %q, %v", out, err)
	}
}

func TestOneDifferentBitIsFound(t *testing.T) {
	if out, err := report(t, math.Float32frombits(1<<31)); err == nil || !strings.Contains(err.Error(), "differ") || out != "" {
		t.Errorf("got %q, %v", out, err)
	}
}
