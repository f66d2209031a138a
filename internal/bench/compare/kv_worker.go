//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/kvstore"
)

// The table, whose ids are dealt out to batches at random. kv_worker.py has the same.
const (
	kvWidth   = 16
	kvBatch   = 4096
	kvBatches = 256
)

// kvWorkerCommand is a store's one worker. All gradients are ones, so each value is minus its steps.
type kvWorkerCommand struct {
	Socket string `arg:""`

	store  *kvstore.Store
	dense  map[bench.Size][2][]float32 // a value, and its gradient
	ids    [kvBatches][]uint64
	pushes [kvBatches]int
	turn   int
}

func (w *kvWorkerCommand) Run() (err error) {
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if w.store, err = kvstore.Open(ctx, c, kvstore.Config{Optimizer: kvstore.SGD(1)}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.store.Close()) }()
	w.dense = map[bench.Size][2][]float32{}
	for i, id := range rand.Perm(kvBatches * kvBatch) {
		w.ids[i/kvBatch] = append(w.ids[i/kvBatch], uint64(id))
	}
	if err := w.store.InitTable(ctx, "table", kvstore.Table{Width: kvWidth}); err != nil {
		return err
	} else if _, err := w.rows(ctx, order{operation: "pull_rows", calls: kvBatches}); err != nil {
		return err
	}
	rand.Shuffle(kvBatches*kvBatch, func(i, j int) { // so that no batch's rows lie together
		a, b := &w.ids[i/kvBatch][i%kvBatch], &w.ids[j/kvBatch][j%kvBatch]
		*a, *b = *b, *a
	})
	conn, err := net.Dial("unix", w.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	return serve(conn, func(o order) (bench.Batch, error) {
		if o.operation == "push_pull" {
			return w.pushPull(ctx, o)
		}
		return w.rows(ctx, o)
	})
}

// warmAndTime makes the calls twice, and times the second round.
func warmAndTime(calls int, call func() error) (b bench.Batch, err error) {
	for range 2 {
		start := time.Now()
		for i := 0; i < calls && err == nil; i++ {
			err = call()
		}
		b.Timed = time.Since(start)
	}
	b.Wall = b.Timed
	return b, err
}

func countOther(values []float32, want int) (n int) {
	for _, x := range values {
		if x != float32(want) {
			n++
		}
	}
	return n
}

func (w *kvWorkerCommand) pushPull(ctx context.Context, o order) (bench.Batch, error) {
	key := fmt.Sprint(int(o.size))
	if _, made := w.dense[o.size]; !made {
		w.dense[o.size] = [2][]float32{make([]float32, o.size/4), slices.Repeat([]float32{1}, int(o.size/4))}
		if err := w.store.Init(ctx, key, tutti.Of(w.dense[o.size][0])); err != nil {
			return bench.Batch{}, err
		}
	}
	value, ones := w.dense[o.size][0], w.dense[o.size][1]
	want := int(value[0]) - 2*o.calls
	b, err := warmAndTime(o.calls, func() error { return w.store.PushPull(ctx, key, tutti.Of(value), tutti.Of(ones)) })
	b.Wrong = countOther(value, want)
	return b, err
}

func (w *kvWorkerCommand) rows(ctx context.Context, o order) (bench.Batch, error) {
	rows := slices.Repeat([]float32{1}, kvBatch*kvWidth)
	b, err := warmAndTime(o.calls, func() error {
		if w.turn = (w.turn + 1) % kvBatches; o.operation == "pull_rows" {
			return w.store.PullRows(ctx, "table", w.ids[w.turn], tutti.Of(rows))
		}
		w.pushes[w.turn]++
		return w.store.PushRows(ctx, "table", w.ids[w.turn], tutti.Of(rows))
	})
	if err == nil {
		err = w.store.PeekRows(ctx, "table", w.ids[w.turn], tutti.Of(rows))
	}
	b.Wrong = countOther(rows, -w.pushes[w.turn])
	return b, err
}
