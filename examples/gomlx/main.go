// Gomlx trains a GoMLX model on Fashion-MNIST with data parallelism, on GoMLX's pure-Go backend.
//
//	tutti run -n 2 -- gomlx
//
// It takes three things: shard the data, broadcast the first weights, and average the gradients.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/gomlx/gomlx/pkg/core/tensors"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/progress"
	"github.com/tutti/tutti/examples/internal/replica"
)

const batchSize = 64 // on each rank

func main() {
	data := flag.String("data", dataset.DefaultDir, "the `folder` of the four Fashion-MNIST files, gzipped or not")
	epochs := flag.Uint("epochs", 1, "how many times to go through the training set")
	flag.Parse()
	if flag.NArg() > 0 || *epochs < 1 || *epochs > 1000 {
		fmt.Fprintln(os.Stderr, "gomlx takes only these flags, and 1 to 1000 epochs:")
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(context.Background(), *data, int(*epochs)); err != nil {
		fmt.Fprintln(os.Stderr, "gomlx:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, dir string, epochs int) (err error) {
	train, test, err := dataset.Load(dir)
	if err != nil {
		return err
	}
	m, err := newModel()
	if err != nil {
		return err
	}
	comm, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			comm.Abort(err) // tells the other ranks why
			comm.Close()
		} else {
			err = comm.Close()
		}
	}()

	// Each rank has drawn weights of its own. Those of rank 0 win.
	for _, weights := range m.weights() {
		err := withBuffers([]*tensors.Tensor{weights}, func(b []tutti.Buffer) error { return comm.Broadcast(ctx, b[0], 0) })
		if err != nil {
			return err
		}
	}
	if err := learn(ctx, comm, m, train, epochs); err != nil {
		return err
	}
	correct, err := m.correct(test, dataset.Share(test.Order(0), comm.Rank(), comm.Size()))
	if err != nil {
		return err
	}
	var flat []float32
	for _, weights := range m.weights() {
		flat = append(flat, tensors.MustCopyFlatData[float32](weights)...)
	}
	return replica.Report(ctx, comm, os.Stdout, flat, correct, test.Len())
}

func learn(ctx context.Context, comm *tutti.Comm, m *model, train dataset.Set, epochs int) error {
	// All ranks take equally many steps on equally many images, and leave out what remains.
	perEpoch := train.Len() / (batchSize * comm.Size())
	if perEpoch == 0 {
		return fmt.Errorf("%d images are too few for %d ranks to take %d each", train.Len(), comm.Size(), batchSize)
	}
	display := progress.New(os.Stdout, epochs*perEpoch, batchSize*comm.Size())
	for epoch := range epochs {
		shard := dataset.Share(train.Order(epoch), comm.Rank(), comm.Size())
		for step := range perEpoch {
			results, err := m.lossAndGradients(train, shard[step*batchSize:][:batchSize])
			if err != nil {
				return err
			}
			err = withBuffers(results, func(b []tutti.Buffer) error { return comm.AllReduceMany(ctx, b, b, tutti.Avg) })
			if err != nil {
				return err
			}
			if err := m.update(results[1:]); err != nil {
				return err
			}
			if comm.Rank() == 0 {
				display.Step(epoch*perEpoch+step+1, tensors.ToScalar[float32](results[0]))
			}
			for _, t := range results {
				t.MustFinalizeAll() // so that the next step reuses the memory
			}
		}
	}
	return nil
}

// withBuffers calls f with the memory of float32 tensors, not with a copy. GoMLX lends that memory
// for the length of a callback only, so the callbacks nest.
func withBuffers(list []*tensors.Tensor, f func([]tutti.Buffer) error, lent ...tutti.Buffer) (err error) {
	if len(list) == 0 {
		return f(lent)
	}
	accessErr := tensors.MutableFlatData(list[0], func(flat []float32) {
		err = withBuffers(list[1:], f, append(lent, tutti.Of(flat))...)
	})
	return errors.Join(accessErr, err)
}
