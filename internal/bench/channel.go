package bench

import (
	"context"
	"errors"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bridge"
)

// runChannel times port channels between two ranks. Kernels of two processes would take turns on one GPU, so there
// rank 0 plays both parts, on two streams.
func runChannel(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) (err error) {
	m, err := openGPU(c)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	if !m.shared {
		return sweepChannel(ctx, m, cfg, report)
	} else if c.Rank() != 0 {
		return nil
	}
	return tutti.Local(ctx, 2, func(ctx context.Context, c *tutti.Comm) (err error) {
		part, report := *m, report
		if part.comm = c; c.Rank() != 0 {
			report = &Report{silent: true}
		}
		if part.stream, err = m.device.NewStream(); err != nil {
			return err
		}
		return errors.Join(sweepChannel(ctx, &part, cfg, report), part.stream.Close())
	})
}

func sweepChannel(ctx context.Context, m *gpuMemory, cfg Config, report *Report) error {
	last := -1
	for _, size := range append([]Size{0}, cfg.sizes(KiB, 64*MiB, 4)...) {
		words := (int(size) + 7) / 8
		if words == last {
			continue
		}
		last = words
		row, err := measureChannel(ctx, m, cfg, words)
		if err != nil {
			return err
		}
		report.Add(row)
	}
	return nil
}

// measureChannel times one put and its signal, or for no words a signal's round trip. The kernel trips in gpu.cu
// says what the window holds.
func measureChannel(ctx context.Context, m *gpuMemory, cfg Config, words int) (row Row, err error) {
	const header = 2
	rank, host := uint64(m.comm.Rank()), make([]uint64, header+2*words)
	for i := range words {
		host[header+i] = uint64(i)<<1 | rank
	}
	trips, err := m.module.Kernel("trips")
	if err != nil {
		return row, err
	}
	window, err := cuda.Alloc[uint64](m.stream, len(host))
	if err != nil {
		return row, err
	}
	defer func() { err = errors.Join(err, cuda.Free(window)) }()
	if err := cuda.Copy(ctx, window, tutti.Of(host)); err != nil {
		return row, err
	}
	ch, err := cuda.Connect(ctx, m.comm, window)
	if err != nil {
		return row, err
	}
	var done uint64
	us, _, err := measure(ctx, m.comm, cfg, func(ctx context.Context, calls int) (Batch, error) {
		first := done
		done += uint64(calls)
		return m.timed(ctx, func() error {
			return m.stream.Launch(trips, cuda.Grid{Blocks: 1, Threads: 1}, ch, first, uint64(calls), uint64(8*words))
		})
	})
	if err := errors.Join(err, ch.Close(), cuda.Copy(ctx, tutti.Of(host), window)); err != nil {
		return row, err
	}
	mine := Batch{Wrong: int(host[0])}
	for i := range words - 1 {
		if host[header+words+i] != uint64(i)<<1|(1-rank) {
			mine.Wrong++
		}
	}
	all, err := joinRanks(ctx, m.comm, mine)
	if words > 0 {
		us /= 2
	}
	return Row{
		Operation: cfg.Operation, Ranks: 2, Bytes: 8 * words, Count: 8 * words, Type: "uint8",
		Transport: bridge.Engine(m.comm).Transport(), Result: NewResult(8*words, us, 1, all.Wrong),
	}, err
}
