package main

import (
	"context"
	"io"
	"math"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/dataset/datasettest"
	"github.com/tutti/tutti/examples/internal/network"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/kv/kvtest"
	"github.com/tutti/tutti/kvstore"
)

// alone trains in one process, with nothing of tutti.
func alone(set dataset.Set, steps int) []float32 {
	weights, gradient, velocity, batch := network.Random(1), make([]float32, network.Size), make([]float64, network.Size), batches(set)
	for step := range steps {
		network.Gradient(gradient, weights, set, batch(step))
		for i, g := range gradient {
			velocity[i] = momentum*velocity[i] + float64(g)/batchSize
			weights[i] -= float32(firstRate * remaining(step, steps) * velocity[i])
		}
	}
	return weights
}

func together(t *testing.T, servers int, config kvstore.Config, set dataset.Set, steps int) (weights []float32) {
	started := kvtest.Start(t, servers)
	config.Servers, config.Token = started.Addrs, started.Token
	err := tutti.Local(t.Context(), 4, func(ctx context.Context, c *tutti.Comm) error {
		own, err := train(ctx, c, config, set, steps, io.Discard)
		if c.Rank() == 0 {
			weights = own
			t.Log("the workers are linked by", bridge.Engine(c).Transport())
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return weights
}

func load(t *testing.T, folder string) (train, test dataset.Set) {
	train, test, err := dataset.Load(folder)
	if err != nil {
		t.Fatal(err)
	}
	return train, test
}

func TestSynchronousStepsMatchOneProcess(t *testing.T) {
	folder, steps := datasettest.Small(t, batchSize), 3
	if !testing.Short() {
		folder, steps = datasettest.Real(t), 20 // later, a unit whose input is within rounding of 0 sets two runs apart
	}
	set, _ := load(t, folder)
	want := alone(set, steps)
	for _, servers := range []int{0, 1, 3} {
		var worst float64
		for i, w := range together(t, servers, kvstore.Config{}, set, steps) {
			worst = max(worst, math.Abs(float64(w-want[i])))
		}
		if t.Logf("with %d servers, weights differ by up to %.2g", servers, worst); !(worst < 1e-5) {
			t.Fail()
		}
	}
}

func TestLateGradientsTrainAsWellWithTheSameSettings(t *testing.T) {
	if testing.Short() {
		t.Skip("it trains on all of Fashion-MNIST")
	}
	set, test := load(t, datasettest.Real(t))
	const steps = 500
	want := accuracy(alone(set, steps), test)
	for name, config := range map[string]kvstore.Config{
		"async": {Mode: kvstore.Async}, "geo": {Mode: kvstore.Geo}, "2bit": {Compression: kvstore.TwoBit}, "1bit": {Compression: kvstore.OneBit},
	} {
		t.Run(name, func(t *testing.T) {
			got := accuracy(together(t, 1, config, set, steps), test)
			if t.Logf("the accuracy is %.4f for %s, and %.4f in one process", got, name, want); got < want-0.02 || want < 0.8 {
				t.Fail()
			}
		})
	}
}
