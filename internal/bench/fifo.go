package bench

import (
	"context"
	"errors"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
)

// A fifoCase is one row of the queue's benchmark.
type fifoCase struct {
	slots, producers int
	wait             bool
	least            int // triggers
}

// runFifo times the trigger queue, from the launch until the proxy has consumed the last trigger.
func runFifo(ctx context.Context, c *tutti.Comm, cfg Config, report *Report) (err error) {
	m, err := openGPU(c)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	for _, slots := range []int{1, 128, 512} {
		for _, producers := range []int{1, 8, 64, 512} {
			for _, wait := range []bool{false, true} {
				f := fifoCase{slots: slots, producers: producers, wait: wait}
				if slots == 512 && producers == 512 && !wait {
					f.least = 100_000_000
				}
				row, err := f.measure(ctx, m, cfg)
				if err != nil {
					return err
				}
				report.Add(row)
			}
		}
	}
	return nil
}

func (f fifoCase) measure(ctx context.Context, m *gpuMemory, cfg Config) (row Row, err error) {
	push, err := m.module.Kernel("push")
	if err != nil {
		return row, err
	}
	var rounds uint64
	next, strays := make([]uint64, f.producers), 0
	q, err := m.device.NewQueue(f.slots, func(producer, number uint64) error {
		if producer < uint64(len(next)) && next[producer] == number {
			next[producer]++
		} else {
			strays++
		}
		return nil
	})
	if err != nil {
		return row, err
	}
	batch := func(ctx context.Context, calls int) (Batch, error) {
		first := rounds
		rounds += uint64(calls)
		return m.timed(ctx, func() error {
			return m.stream.Launch(push, cuda.Grid{Blocks: 1, Threads: f.producers}, q, first, uint64(calls), f.wait)
		})
	}
	us, _, err := measure(ctx, m.comm, cfg, batch)
	if calls := (f.least + f.producers - 1) / f.producers; calls > 0 && err == nil {
		var b Batch
		b, err = batch(ctx, calls)
		us = b.Microseconds(calls)
	}
	if err := errors.Join(err, q.Close()); err != nil {
		return row, err
	}
	wrong, consumed := strays, 0
	for _, n := range next {
		wrong, consumed = wrong+int(rounds-n), consumed+int(n)
	}
	us /= float64(f.producers)
	return Row{
		Operation: cfg.Operation, Ranks: 1, Bytes: 16, Count: 1, Transport: "none", Result: NewResult(16, us, 1, wrong),
		Extra: []Field{{"slots", f.slots}, {"producers", f.producers}, {"wait", f.wait}, {"million_per_s", 1 / us}, {"triggers", consumed}},
	}, nil
}
