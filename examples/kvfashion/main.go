// Kvfashion trains a small network on Fashion-MNIST through a store, whose optimizer takes the steps.
//
//	tutti run -n 4 -- kvfashion
//	tutti run -n 4 --servers 2 -- kvfashion -mode async
//	tutti run -n 4 --servers 2 --restarts 3 -- kvfashion -compression 2bit -checkpoints saved
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/network"
	"github.com/tutti/tutti/examples/internal/progress"
	"github.com/tutti/tutti/kvstore"
)

const (
	batchSize = 120 // of all workers together
	firstRate = 0.1
	momentum  = 0.9
)

var (
	modes        = map[string]kvstore.Mode{"sync": kvstore.Sync, "async": kvstore.Async, "geo": kvstore.Geo}
	compressions = map[string]kvstore.Compression{
		"none": 0, "float16": kvstore.Float16, "bfloat16": kvstore.BFloat16, "2bit": kvstore.TwoBit, "1bit": kvstore.OneBit,
	}
)

func main() {
	log.SetFlags(0)
	data := flag.String("data", dataset.DefaultDir, "the `folder` of the four Fashion-MNIST files, gzipped or not")
	steps := flag.Int("steps", 1000, "how many batches to train on; 500 are the whole training set")
	modeName := flag.String("mode", "sync", "sync, async or geo")
	compressionName := flag.String("compression", "none", "none, float16, bfloat16, 2bit or 1bit")
	checkpoints := flag.String("checkpoints", "", "a `folder` to save the training in, and to resume it from")
	flag.Parse()
	mode, knownMode := modes[*modeName]
	compression, knownCompression := compressions[*compressionName]
	if flag.NArg() > 0 || *steps < 1 || !knownMode || !knownCompression {
		flag.Usage()
		os.Exit(2)
	}
	config := kvstore.Config{Mode: mode, Compression: compression}
	if *checkpoints != "" {
		config.Checkpoints, config.CheckpointEvery = *checkpoints, 50
	}

	set, test, err := dataset.Load(*data)
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	if err != nil {
		log.Fatal(err)
	}
	out := io.Discard
	if c.Rank() == 0 {
		out = os.Stdout
	}
	weights, err := train(ctx, c, config, set, *steps, out)
	if err != nil {
		log.Fatal(err)
	}
	if c.Rank() == 0 {
		fmt.Printf("test accuracy %.4f\n", accuracy(weights, test))
	}
	if err := c.Close(); err != nil && mode == kvstore.Sync {
		log.Fatal(err)
	}
}

func accuracy(weights []float32, test dataset.Set) float64 {
	return float64(network.Correct(weights, test, test.Order(0))) / float64(test.Len())
}

// remaining is the factor on the learning rate, which falls in a straight line to 0.
func remaining(step, steps int) float64 { return 1 - float64(step)/float64(steps) }

// batches returns a function that gives the items of a step's batch.
func batches(set dataset.Set) func(step int) []int {
	perEpoch, epoch := (set.Len()+batchSize-1)/batchSize, -1
	var order []int
	return func(step int) []int {
		if epoch != step/perEpoch {
			epoch = step / perEpoch
			order = set.Order(epoch)
		}
		at := step % perEpoch * batchSize
		return order[at:min(at+batchSize, len(order))]
	}
}

// train returns the weights after so many steps.
func train(ctx context.Context, c *tutti.Comm, config kvstore.Config, set dataset.Set, steps int, out io.Writer) (weights []float32, err error) {
	// The workers' pushes add up to the mean gradient of a batch. In geo mode they are averaged instead.
	scale := float32(1.0 / batchSize)
	if config.Mode == kvstore.Geo {
		scale *= float32(c.Size())
	} else if config.Mode == kvstore.Async {
		config.Staleness = 4 * c.Size()
	}
	config.Optimizer = kvstore.SGD(firstRate)
	config.Optimizer.Momentum = momentum
	st, err := kvstore.Open(ctx, c, config)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, st.Close()) }()

	weights, gradient := network.Random(1), make([]float32, network.Size)
	if err := errors.Join(st.Init(ctx, "weights", tutti.Of(weights)), st.Pull(ctx, "weights", tutti.Of(weights))); err != nil {
		return nil, err
	}
	batch, display := batches(set), progress.New(out, steps, batchSize)
	step, err := st.Step("weights")
	for ; step < steps && err == nil; step++ {
		share := dataset.Share(batch(step), c.Rank(), c.Size())
		loss := network.Gradient(gradient, weights, set, share)
		for i := range gradient {
			gradient[i] *= scale
		}
		if err = st.SetRate(firstRate * remaining(step, steps)); err == nil {
			err = st.PushPull(ctx, "weights", tutti.Of(weights), tutti.Of(gradient))
		}
		display.Step(step+1, loss/float32(max(len(share), 1)))
	}
	if err != nil {
		return nil, err
	}
	// This waits for the others' last pushes. If one has died, the weights are taken as they are.
	if err := c.Barrier(ctx); err != nil && config.Mode == kvstore.Sync {
		return nil, err
	}
	return weights, st.Pull(ctx, "weights", tutti.Of(weights))
}
