package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/elastic"
	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/network"
	"github.com/tutti/tutti/examples/internal/progress"
	"github.com/tutti/tutti/examples/internal/replica"
)

const (
	batchSize = 120 // of all ranks together, so that their number does not change what is learnt
	firstRate = 0.1 // the learning rate, which falls in a straight line to 0
	momentum  = 0.9
	saveEvery = 50 // steps
)

// A state is all that training needs in order to go on. Every rank holds the same.
type state struct {
	Step              int64 // how many are done
	Weights, Velocity [network.Size]float32
}

type trainer struct {
	state
	train, test dataset.Set
	epochs      int
	checkpoint  string
	start       string // where the state has come from, if that needs saying
	out         io.Writer
}

// Save and Load carry the state to a rank that joins late.
func (s *state) Save(w io.Writer) error { return binary.Write(w, binary.LittleEndian, s) }
func (s *state) Load(r io.Reader) error { return binary.Read(r, binary.LittleEndian, s) }

// work trains to the end, and reports the result.
func (t *trainer) work(ctx context.Context, job *elastic.Run) error {
	if t.start != "" && job.Rank() == 0 {
		fmt.Fprintln(t.out, t.start)
	}
	if err := t.learn(ctx, job); err != nil {
		return err
	}
	var report bytes.Buffer
	if err := job.Do(ctx, func(comm *tutti.Comm) error {
		report.Reset()
		correct := network.Correct(t.Weights[:], t.test, dataset.Share(t.test.Order(0), comm.Rank(), comm.Size()))
		return replica.Report(ctx, comm, &report, t.Weights[:], correct, t.test.Len())
	}); err != nil {
		return err
	}
	_, err := report.WriteTo(t.out)
	return err
}

func (t *trainer) learn(ctx context.Context, job *elastic.Run) error {
	perEpoch := (t.train.Len() + batchSize - 1) / batchSize
	steps := t.epochs * perEpoch
	display := progress.New(t.out, steps, batchSize)
	sums := make([]float32, network.Size+1) // the loss rides behind the gradient
	gradient, loss := sums[:network.Size], &sums[network.Size]
	var order []int

	for step := int(t.Step); step < steps; step++ {
		at := step % perEpoch * batchSize
		if at == 0 || order == nil {
			order = t.train.Order(step / perEpoch)
		}
		batch := order[at:min(at+batchSize, len(order))]

		// If a rank is lost meanwhile, the others share the batch again.
		if err := job.Do(ctx, func(comm *tutti.Comm) error {
			*loss = network.Gradient(gradient, t.Weights[:], t.train, dataset.Share(batch, comm.Rank(), comm.Size()))
			return comm.AllReduce(ctx, tutti.Of(sums), tutti.Of(sums), tutti.Sum)
		}); err != nil {
			return err
		}
		t.update(gradient, firstRate*(1-float32(step)/float32(steps))/batchSize)

		if job.Rank() == 0 {
			if t.checkpoint != "" && (t.Step%saveEvery == 0 || step == steps-1) {
				if err := t.save(t.checkpoint); err != nil {
					return fmt.Errorf("cannot save the checkpoint: %w", err)
				}
			}
			display.Step(step+1, *loss/float32(len(batch)))
		}
		if err := job.Next(ctx); err != nil {
			return err
		}
	}
	return nil
}

// update takes one step of gradient descent with momentum.
func (t *trainer) update(gradient []float32, rate float32) {
	for i, g := range gradient {
		// The conversions forbid fused multiply-add, so that all kinds of processor round alike.
		v := float32(momentum*t.Velocity[i]) + g
		if -1e-20 < v && v < 1e-20 {
			v = 0 // where the gradient stays zero, v would decay to subnormals, which are slow
		}
		t.Velocity[i] = v
		t.Weights[i] -= float32(rate * v)
	}
	t.Step++
}
