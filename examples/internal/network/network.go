// Package network is a small image classifier in plain Go, with one hidden layer.
//
// Its weights are one flat slice, and so is their gradient, so that one call exchanges either.
package network

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/tutti/tutti/examples/internal/dataset"
)

const hidden = 64

// Size is the number of weights: a row for each input of each layer, and a row of biases.
const Size = (dataset.Pixels+1)*hidden + (hidden+1)*dataset.Classes

// layers returns the two matrices in a slice of weights or of gradients.
func layers(all []float32) (first, second []float32) {
	return all[:(dataset.Pixels+1)*hidden], all[(dataset.Pixels+1)*hidden : Size]
}

// Random returns weights to start from.
func Random(seed uint64) []float32 {
	random, weights := rand.New(rand.NewPCG(seed, 0)), make([]float32, Size)
	for i := range weights {
		weights[i] = float32(0.05 * random.NormFloat64())
	}
	return weights
}

// An input is one that is not zero, with the row of weights that it multiplies. Half of the pixels
// and of the hidden units are zero, and cost nothing.
type input struct {
	row   int
	value float32
}

// A pass holds what one image leaves on its way through the network.
type pass struct {
	pixels, units []input
	scores        [dataset.Classes]float32
}

func (p *pass) forward(weights []float32, pixels []byte) {
	first, second := layers(weights)
	p.pixels = append(p.pixels[:0], input{dataset.Pixels, 1})
	for i, x := range pixels {
		if x > 0 {
			p.pixels = append(p.pixels, input{i, float32(x) * (1.0 / 255)})
		}
	}
	var sums [hidden]float32
	multiply(sums[:], first, p.pixels)
	p.units = append(p.units[:0], input{hidden, 1})
	for i, x := range sums {
		if x > 0 {
			p.units = append(p.units, input{i, x})
		}
	}
	multiply(p.scores[:], second, p.units)
}

// backward adds the gradient of the cross-entropy loss to gradient, and returns that loss.
func (p *pass) backward(gradient, weights []float32, label int) (loss float32) {
	slopes, top, total := p.scores, slices.Max(p.scores[:]), float32(0)
	for i, score := range p.scores {
		slopes[i] = float32(math.Exp(float64(score - top)))
		total += slopes[i]
	}
	for i := range slopes {
		slopes[i] /= total
	}
	slopes[label]--

	_, second := layers(weights)
	var hiddenSlopes [hidden]float32
	for _, unit := range p.units[1:] {
		for i, slope := range slopes {
			hiddenSlopes[unit.row] += slope * second[unit.row*dataset.Classes+i]
		}
	}
	firstGradient, secondGradient := layers(gradient)
	addOuter(firstGradient, p.pixels, hiddenSlopes[:])
	addOuter(secondGradient, p.units, slopes[:])
	return float32(math.Log(float64(total))) + top - p.scores[label]
}

// multiply sets out to the product of the inputs and the matrix.
func multiply(out, matrix []float32, inputs []input) {
	clear(out)
	for _, in := range inputs {
		addScaled(out, matrix[in.row*len(out):][:len(out)], in.value)
	}
}

// addOuter adds the outer product of the inputs and the slopes to the matrix.
func addOuter(matrix []float32, inputs []input, slopes []float32) {
	for _, in := range inputs {
		addScaled(matrix[in.row*len(slopes):][:len(slopes)], slopes, in.value)
	}
}

// addScaled adds src times a factor to dst. Nearly all time goes here, so it is unrolled by hand.
func addScaled(dst, src []float32, by float32) {
	i := 0
	for ; i+8 <= len(dst); i += 8 {
		d, s := (*[8]float32)(dst[i:]), (*[8]float32)(src[i:])
		d[0], d[1], d[2], d[3] = d[0]+by*s[0], d[1]+by*s[1], d[2]+by*s[2], d[3]+by*s[3]
		d[4], d[5], d[6], d[7] = d[4]+by*s[4], d[5]+by*s[5], d[6]+by*s[6], d[7]+by*s[7]
	}
	for ; i < len(dst); i++ {
		dst[i] += by * src[i]
	}
}

// Gradient sets gradient to the sum, over the given items of set, of the loss's gradient with
// respect to the weights. It returns the sum of their losses.
func Gradient(gradient, weights []float32, set dataset.Set, items []int) (loss float32) {
	clear(gradient)
	var p pass
	for _, item := range items {
		pixels, label := set.Item(item)
		p.forward(weights, pixels)
		loss += p.backward(gradient, weights, label)
	}
	return loss
}

// Correct returns how many of the given items of set the network labels correctly.
func Correct(weights []float32, set dataset.Set, items []int) (count int) {
	var p pass
	for _, item := range items {
		pixels, label := set.Item(item)
		p.forward(weights, pixels)
		if slices.Index(p.scores[:], slices.Max(p.scores[:])) == label {
			count++
		}
	}
	return count
}
