// Package optimizer turns gradients into steps, by the formulas of torch.optim.
package optimizer

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// The names of the optimizers. Checkpoints hold them.
const (
	SGD        = "sgd"
	Adagrad    = "adagrad"
	RowAdagrad = "row-adagrad"
	Adadelta   = "adadelta"
	RMSprop    = "rmsprop"
	Adam       = "adam"
	AdamW      = "adamw"
	Adamax     = "adamax"
)

// An Optimizer is a rule and its settings. The zero Optimizer replaces a value with the gradient.
type Optimizer struct {
	Name        string  `json:"name"`
	Rate        float64 `json:"rate"`
	Momentum    float64 `json:"momentum"`
	Smoothing   float64 `json:"smoothing"`
	Epsilon     float64 `json:"epsilon"`
	WeightDecay float64 `json:"weight_decay"`
	Clip        float64 `json:"clip"`
}

var defaults = []Optimizer{
	{Name: SGD},
	{Name: Adagrad, Epsilon: 1e-10},
	{Name: RowAdagrad, Epsilon: 1e-10},
	{Name: Adadelta, Smoothing: 0.9, Epsilon: 1e-6},
	{Name: RMSprop, Smoothing: 0.99, Epsilon: 1e-8},
	{Name: Adam, Momentum: 0.9, Smoothing: 0.999, Epsilon: 1e-8},
	{Name: AdamW, Momentum: 0.9, Smoothing: 0.999, Epsilon: 1e-8, WeightDecay: 0.01},
	{Name: Adamax, Momentum: 0.9, Smoothing: 0.999, Epsilon: 1e-8},
}

// New returns the named optimizer with PyTorch's default settings. Check refuses an unknown name.
func New(name string, rate float64) Optimizer {
	o := Optimizer{Name: name}
	if i := find(name); i >= 0 {
		o = defaults[i]
	}
	o.Rate = rate
	return o
}

func find(name string) int {
	return slices.IndexFunc(defaults, func(o Optimizer) bool { return o.Name == name })
}

// Check returns what is wrong with o, or nil.
func (o Optimizer) Check() error {
	if o == (Optimizer{}) {
		return nil
	}
	i := find(o.Name)
	if i < 0 {
		var names []string
		for _, known := range defaults {
			names = append(names, known.Name)
		}
		return fmt.Errorf("there is no optimizer %.40q; choose from %s", o.Name, strings.Join(names, ", "))
	}
	usual := defaults[i]
	for _, s := range []struct {
		name         string
		value, below float64
		used         bool
	}{
		{"Rate", o.Rate, math.MaxFloat32, true},
		{"Momentum", o.Momentum, 1, usual.Momentum > 0 || o.Name == SGD || o.Name == RMSprop},
		{"Smoothing", o.Smoothing, 1, usual.Smoothing > 0},
		{"Epsilon", o.Epsilon, math.MaxFloat32, usual.Epsilon > 0},
		{"WeightDecay", o.WeightDecay, math.MaxFloat32, true},
		{"Clip", o.Clip, math.MaxFloat32, true},
	} {
		switch {
		case !(0 <= s.value && s.value < s.below):
			return fmt.Errorf("the optimizer's %s is %v, and must be at least 0 and below %.2g", s.name, s.value, s.below)
		case s.value != 0 && !s.used:
			return fmt.Errorf("the optimizer %s has no %s; leave it 0", o.Name, s.name)
		}
	}
	if usual.Epsilon > 0 && float32(o.Epsilon) == 0 {
		return fmt.Errorf("the optimizer %s needs an Epsilon above 0, such as %v", o.Name, usual.Epsilon)
	}
	return nil
}

// Slots returns how many numbers of state o keeps for each weight.
func (o Optimizer) Slots() int {
	velocity := 0
	if o.Momentum != 0 {
		velocity = 1
	}
	switch o.Name {
	case SGD:
		return velocity
	case Adagrad:
		return 1
	case RMSprop:
		return 1 + velocity
	case Adadelta, Adam, AdamW, Adamax:
		return 2
	}
	return 0
}

// StateLen returns the length of the state of a run of n weights. It begins as zeros, and holds one slot
// after another.
func (o Optimizer) StateLen(n int) int {
	if o.Name == RowAdagrad {
		return 1
	}
	return n * o.Slots()
}

// Continues reports whether o can go on from the state that old has left.
func (o Optimizer) Continues(old Optimizer) bool {
	return o.Name == old.Name && o.Slots() == old.Slots()
}
