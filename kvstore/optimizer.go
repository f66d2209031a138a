package kvstore

import "github.com/tutti/tutti/internal/kv/optimizer"

// An Optimizer steps as the one of its name in torch.optim does. The functions that make one fill in PyTorch's
// defaults, which may then be changed. It takes keys of float32 or float64. For a dense key, SGD and RMSprop adapt
// their Momentum to gradients that come late, in Async mode or through TwoBit or OneBit, so that a single process's
// settings stay stable. Give tables and other optimizers less momentum there.
type Optimizer struct {
	Name        string  // sgd, adagrad, row-adagrad, adadelta, rmsprop, adam, adamw or adamax
	Rate        float64 // Store.SetRate changes it later
	Momentum    float64 // of SGD and RMSprop; Adam's and Adamax's beta1
	Smoothing   float64 // of squared gradients: beta2, RMSprop's alpha, Adadelta's rho
	Epsilon     float64
	WeightDecay float64
	Clip        float64 // first limit each element of the gradient to this magnitude; 0 is no limit
}

// SGD returns stochastic gradient descent, with no Momentum.
func SGD(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.SGD, rate)) }

// Adagrad returns Adagrad, with an Epsilon of 1e-10.
func Adagrad(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adagrad, rate)) }

// RowAdagrad returns Adagrad for tables, with one number of state for a whole row.
func RowAdagrad(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.RowAdagrad, rate)) }

// Adadelta returns Adadelta, with a Smoothing of 0.9 and an Epsilon of 1e-6.
func Adadelta(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adadelta, rate)) }

// RMSprop returns RMSprop, with no Momentum, a Smoothing of 0.99 and an Epsilon of 1e-8.
func RMSprop(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.RMSprop, rate)) }

// Adam returns Adam, with a Momentum of 0.9, a Smoothing of 0.999 and an Epsilon of 1e-8.
func Adam(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adam, rate)) }

// AdamW returns [Adam] with a decoupled WeightDecay of 0.01.
func AdamW(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.AdamW, rate)) }

// Adamax returns Adamax, with the defaults of [Adam].
func Adamax(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adamax, rate)) }
