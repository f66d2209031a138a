package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/shared"
)

// sumRight all-reduces n floats of ordinary memory on two ranks.
func sumRight(ctx context.Context, c *Comm, n int) error {
	call := sum(n)
	src := buffer.As[float32](call.Src.Bytes())
	for i := range src {
		src[i] = float32(i * (c.Rank() + 1))
	}
	if err := c.Collective(ctx, call); err != nil {
		return err
	}
	for i, got := range buffer.As[float32](call.Dst.Bytes()) {
		if got != float32(3*i) {
			return fmt.Errorf("element %d of %d is %v on rank %d", i, n, got, c.Rank())
		}
	}
	return nil
}

func TestOneTrayServesCallsOfAnyLength(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	const round = 2 * maxSlot / 4 // floats
	for _, n := range []int{minTray / 4, round - 1, round, round + 1, 3*round + 1025} {
		both(t, a, b, func(c *Comm) error { return sumRight(t.Context(), c, n) })
	}
	if len(a.engine.trays.free) != 1 || a.rounds != 1+1+1+2+4 {
		t.Errorf("a rank has %d trays after %d rounds", len(a.engine.trays.free), a.rounds)
	}
}

// Memory that a peer cannot map stands in for a tray that could not be made.
func TestARankWithNoTrayHasAllRunThePlan(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	b.engine.trays.free = []tray{make(tray, traySize)}
	both(t, a, b, func(c *Comm) error {
		return errors.Join(sumRight(t.Context(), c, traySize), sumRight(t.Context(), c, minTray))
	})
	if b.engine.trays.free = nil; a.rounds != 2 {
		t.Errorf("the calls took %d rounds", a.rounds)
	}
}

func TestATrayIsNotUsedAgainAfterAFailure(t *testing.T) {
	a, b := pair(t, slog.New(slog.DiscardHandler))
	both(t, a, b, func(c *Comm) error { return sumRight(t.Context(), c, minTray) })
	ctx, cancel := context.WithCancel(t.Context())
	used := a.engine.trays.free[0]
	go whileWaiting(a, func(*request) { cancel() })
	if err := sumRight(ctx, a, minTray); !errors.Is(err, context.Canceled) {
		t.Fatalf("got the error %v", err)
	}
	if len(a.engine.trays.free) > 0 || shared.Find(used) != nil {
		t.Error("a tray that the peer may still write to has been kept")
	}
}

func TestTraysAreFew(t *testing.T) {
	var ts trays
	var taken []tray
	for range 2 * maxTrays {
		if next := ts.get(slog.Default()); next != nil {
			taken = append(taken, next)
		}
	}
	for _, used := range taken {
		ts.put(used, false)
	}
	if err := ts.close(); err != nil || len(taken) != maxTrays {
		t.Errorf("got %d trays at once, and the error %v", len(taken), err)
	}
	if ts.refused = time.Now().Add(time.Hour); ts.get(slog.Default()) != nil {
		t.Error("a tray is asked for straight after a refusal")
	}
}
