package network

import (
	"math"
	"testing"

	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/examples/internal/dataset/datasettest"
)

func TestGradientIsTheSlopeOfTheLoss(t *testing.T) {
	set, _, err := dataset.Load(datasettest.Small(t, 3))
	if err != nil {
		t.Fatal(err)
	}
	weights, items := Random(1), set.Order(0)
	gradient, unused := make([]float32, Size), make([]float32, Size)
	Gradient(gradient, weights, set, items)
	const step = 1.0 / 1024
	checked := 0
	for i := Size - 1; i >= 0; i -= 7 {
		if gradient[i] == 0 && i < dataset.Pixels*hidden {
			continue // mostly a black pixel
		}
		was := weights[i]
		weights[i] = was + step
		above := Gradient(unused, weights, set, items)
		weights[i] = was - step
		below := Gradient(unused, weights, set, items)
		weights[i] = was
		if slope := (above - below) / (2 * step); math.Abs(float64(slope-gradient[i])) > 0.002 {
			t.Errorf("weight %d: the gradient is %g, the slope %g", i, gradient[i], slope)
		}
		checked++
	}
	if checked < 300 {
		t.Errorf("only %d weights have a gradient", checked)
	}
}
