package optimizer

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestKernelsGiveTheBitsOfPlainGo(t *testing.T) {
	best, random := kernels, rand.New(rand.NewPCG(1, 2))
	defer func() { kernels = best }()
	special := []float32{0, least, math.Nextafter32(least, 0), 1e-29, 1e-15, 1e-40, 3e38, float32(math.Inf(1)), float32(math.NaN())}
	draw := func(n int) []float32 {
		values := make([]float32, n)
		for i := range values {
			if values[i] = float32(random.NormFloat64()); random.IntN(4) == 0 {
				values[i] = float32(math.Copysign(float64(special[random.IntN(len(special))]), float64(values[i])))
			}
		}
		return values
	}
	all := append(slices.Clone(defaults), Optimizer{Name: SGD, Momentum: 0.9, WeightDecay: 0.1}, Optimizer{Name: RMSprop, Momentum: 0.5, Smoothing: 0.9, Epsilon: 1e-8})
	for _, o := range all {
		for _, c := range []struct {
			delay       Delay
			runs, width int
		}{{Delay{}, 1, stretch + 2003}, {Delay{Workers: 3, Pushes: 2}, 1, 2003}, {Delay{}, 50, 19}} {
			var results [2][]float32
			size, delay := c.width+o.StateLen(c.width), c.delay
			first, g := draw(c.runs*size), draw(c.runs*c.width)
			for i, set := range [][loops]kernel{{}, best} {
				kernels, results[i] = set, slices.Clone(first)
				var runs []Run[float32]
				for data := range slices.Chunk(results[i], size) {
					runs = append(runs, Run[float32]{data[:c.width], data[c.width:], slices.Clone(g[len(runs)*c.width:][:c.width])})
				}
				NewStep[float32](o, 3, 0.1).Late(delay).Apply(runs...)
			}
			for i, want := range results[0] {
				if got := results[1][i]; math.Float32bits(got) != math.Float32bits(want) && (got == got || want == want) {
					t.Fatalf("%+v, %+v: element %d is %v, want %v", o, delay, i, got, want)
				}
			}
		}
	}
}

func TestLeastIsWhereMixCutsOff(t *testing.T) {
	if below := math.Nextafter32(least, 0); mix[float32](1, least, 0, 0) == 0 || mix(1, below, 0, 0) != 0 {
		t.Errorf("it does not cut off between %v and %v", below, float32(least))
	}
}
