package bench

import (
	"context"
	"slices"
	"time"

	"github.com/tutti/tutti"
)

// Join adds another rank's view of the same batch: the slowest rank counts, and every wrong value.
func (b Batch) Join(other Batch) Batch {
	return Batch{max(b.Timed, other.Timed), max(b.Wall, other.Wall), b.Wrong + other.Wrong}
}

// Microseconds returns the time of one of the batch's calls.
func (b Batch) Microseconds(calls int) float64 { return b.Timed.Seconds() * 1e6 / float64(calls) }

// Calibrate runs growing batches, and returns how many calls take about as long as goal. A long batch may have
// been a stall, so it is believed only if twice the calls take clearly longer, or if it is far too long.
func Calibrate(goal time.Duration, run func(calls int) (Batch, error)) (int, error) {
	for calls, earlier := 1, 0.0; ; {
		b, err := run(calls)
		if err != nil {
			return 0, err
		}
		switch fit := float64(calls) * float64(goal) / float64(max(b.Wall, 1)); {
		case b.Wall < goal/4:
			calls, earlier = max(calls+1, min(int(fit/2), 100*calls)), 0
		case fit < 1.5*earlier || b.Wall >= 20*goal:
			return int(max(1, fit, earlier)), nil
		default:
			calls, earlier = 2*calls, fit
		}
	}
}

// Median returns the middle of one or more values.
func Median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

// measure returns the median time of a call on the slowest rank, in microseconds, and the wrong
// values of all batches and ranks. run is one rank's part of a batch.
func measure(ctx context.Context, c *tutti.Comm, cfg Config, run func(context.Context, int) (Batch, error)) (us float64, wrong int, err error) {
	everywhere := func(calls int) (Batch, error) {
		b, err := run(ctx, calls)
		if err != nil {
			return b, err
		}
		b, err = joinRanks(ctx, c, b)
		wrong += b.Wrong
		return b, err
	}
	calls, err := Calibrate(cfg.BatchTime, everywhere)
	if err != nil {
		return 0, 0, err
	}
	var times []float64
	for range cfg.Batches {
		b, err := everywhere(calls)
		if err != nil {
			return 0, 0, err
		}
		times = append(times, b.Microseconds(calls))
	}
	return Median(times), wrong, nil
}

// joinRanks joins all ranks' batches. It reduces nothing, so a broken reduction cannot hide itself.
func joinRanks(ctx context.Context, c *tutti.Comm, mine Batch) (all Batch, err error) {
	src := []int64{int64(mine.Timed), int64(mine.Wall), int64(mine.Wrong)}
	dst := make([]int64, len(src)*c.Size())
	if err := c.AllGather(ctx, tutti.Of(dst), tutti.Of(src)); err != nil {
		return all, err
	}
	for b := range slices.Chunk(dst, len(src)) {
		all = all.Join(Batch{time.Duration(b[0]), time.Duration(b[1]), int(b[2])})
	}
	return all, nil
}
