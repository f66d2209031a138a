//go:build linux && !tutti_static

package gpu_test

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/gpu"
	"github.com/tutti/tutti/internal/gpu/gputest"
)

func TestAStillStreamIsLoggedEvenIfNoRankIsLate(t *testing.T) {
	var log strings.Builder
	err := tutti.Local(t.Context(), 1, func(_ context.Context, c *tutti.Comm) error {
		d, err := gpu.NewDevice(&gputest.Fake{})
		if err != nil {
			return err
		}
		s, err := d.NewStream()
		if err != nil {
			return err
		}
		return cmp.Or(s.StandStill(bridge.Engine(c)), s.Close())
	}, tutti.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	if want := "a GPU stream of rank 0 has not passed a call for 30s"; err != nil || !strings.Contains(log.String(), want) {
		t.Errorf("got the error %v and the log %q", err, log.String())
	}
}
