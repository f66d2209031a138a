package kvstore

import "github.com/tutti/tutti/internal/kv/optimizer"

// An Optimizer steps as the one of its name in torch.optim does. The functions that make one fill in PyTorch's
// defaults, which may then be changed. It takes keys of float32 or float64. For a dense key, SGD and RMSProp adapt
// their Momentum to gradients that come late, in Async mode or through TwoBit or OneBit.
type Optimizer struct {
	Name        string  // sgd, adagrad, row-adagrad, adadelta, rmsprop, adam, adamw or adamax
	Rate        float64 // see also [Store.SetRate]
	Momentum    float64 // of SGD and RMSProp; Adam's and Adamax's beta1
	Smoothing   float64 // of squared gradients: beta2, RMSProp's alpha, AdaDelta's rho
	Epsilon     float64
	WeightDecay float64
	Clip        float64 // first limit each element of the gradient to this magnitude; 0 is no limit
}

// SGD returns stochastic gradient descent.
func SGD(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.SGD, rate)) }

// Adagrad returns Adagrad.
func Adagrad(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adagrad, rate)) }

// RowAdagrad returns Adagrad for tables, with one number of state for a whole row.
func RowAdagrad(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.RowAdagrad, rate)) }

// AdaDelta returns AdaDelta.
func AdaDelta(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.AdaDelta, rate)) }

// RMSProp returns RMSProp.
func RMSProp(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.RMSProp, rate)) }

// Adam returns Adam.
func Adam(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adam, rate)) }

// AdamW returns Adam with decoupled weight decay.
func AdamW(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.AdamW, rate)) }

// Adamax returns Adamax.
func Adamax(rate float64) Optimizer { return Optimizer(optimizer.New(optimizer.Adamax, rate)) }
