package optimizer

import "math"

// Float lists the types that can be optimized.
type Float interface{ float32 | float64 }

// A Step is one step of an optimizer, ready to be applied to any number of runs of weights.
//
// Each product is converted before it is added. That forbids fused multiply-add, so that all kinds of
// processor get the same bits.
type Step[T Float] struct {
	factors[T]
	rule  func(s *Step[T], runs []Run[T])
	slots int // of state, for each weight
	clip  T
	decay T // of the weights, which is added to the gradient
}

// factors are read by the vector kernels, in this order.
type factors[T Float] struct {
	rate              T
	momentum, fresh   T // the weights of the old and the new in the mean of gradients
	smoothing, recent T // likewise in the mean of squares
	epsilon           T
	shrink            T // AdamW's factor on the weight
	unbias            T // Adam's factor on the root of the mean square
	lasting           T // of the velocity
	joining, missed   T // the weights of a gradient in the velocity, and in the step beside that
	least             T
}

// least is the smallest float32 that mix lets stand.
const least = 1e-30

// NewStep prepares o's step number t, from 1, at a learning rate that takes the place of o's own.
func NewStep[T Float](o Optimizer, t uint64, rate float64) *Step[T] {
	s := &Step[T]{slots: o.Slots(), clip: T(o.Clip), decay: T(o.WeightDecay), factors: factors[T]{
		rate: T(rate), momentum: T(o.Momentum), fresh: T(1 - o.Momentum), smoothing: T(o.Smoothing), recent: T(1 - o.Smoothing),
		epsilon: T(o.Epsilon), shrink: 1, lasting: T(o.Momentum), joining: 1, least: least,
	}}
	switch o.Name {
	case SGD:
		s.rule = func(s *Step[T], runs []Run[T]) { s.sgd(runs, 0) }
	case Adagrad:
		s.rule = (*Step[T]).adagrad
	case RowAdagrad:
		s.rule = (*Step[T]).rowAdagrad
	case Adadelta:
		s.rule = (*Step[T]).adaDelta
	case RMSprop:
		s.rule = (*Step[T]).rmsProp
	case Adam, AdamW, Adamax:
		s.rule = (*Step[T]).adam
		s.rate = T(rate / (1 - math.Pow(o.Momentum, float64(t))))
		s.unbias = T(1 / math.Sqrt(1-math.Pow(o.Smoothing, float64(t))))
		if o.Name == AdamW {
			s.decay, s.shrink = 0, T(1-float64(rate*o.WeightDecay))
		} else if o.Name == Adamax {
			s.rule = (*Step[T]).adamax
		}
	default:
		s.rule = (*Step[T]).replace
	}
	return s
}

// A Delay says how late a gradient is. The zero Delay is on time.
type Delay struct {
	Workers int // that take turns, with a step each
	Pushes  int // of the others, since the value that the gradient is for
	Rounds  int // of all workers, for which compression has held part of it back
}

// Late adapts a step with a velocity to a gradient that comes late. Momentum is itself a delay, and the two
// together make training swing at rates that are otherwise safe. So:
//
//   - The velocity decays by the momentum once in a round of all workers, and not with each push.
//   - The gradient at once makes the moves that it has missed, and those until the next late one can answer it.
//     It joins the velocity with what is left. In all, it moves the weights as far as one that is on time.
//   - One that has missed more than a round counts for that much less.
func (s *Step[T]) Late(d Delay) *Step[T] {
	momentum, workers := float64(s.momentum), max(d.Workers, 1)
	if momentum == 0 || workers == 1 && d.Pushes == 0 && d.Rounds == 0 {
		return s
	}
	decay := math.Pow(momentum, 1/float64(workers))
	left := math.Pow(decay, float64(2*d.Pushes+workers*d.Rounds))
	whole := min(1, float64(workers)/float64(d.Pushes+1)) / (1 - momentum)
	s.lasting, s.joining, s.missed = T(decay), T(whole*left*(1-decay)), T(whole*(1-left))
	return s
}

// A Run is some weights, such as a block or a row, with their state and their gradient.
type Run[T Float] struct{ Value, State, Gradient []T }

// Apply moves the weights of runs, which are equally long, and their state. It may overwrite the gradients.
func (s *Step[T]) Apply(runs ...Run[T]) {
	if len(runs) == 0 {
		return
	}
	width := len(runs[0].Value)
	for n := range runs {
		r := &runs[n]
		if len(r.Value) != width || len(r.Gradient) != width || len(r.State) < s.slots*width {
			panic("a run has the wrong length") // which a kernel would not notice
		}
		if s.clip != 0 {
			for i, x := range r.Gradient {
				r.Gradient[i] = max(-s.clip, min(x, s.clip))
			}
		}
	}
	if s.decay != 0 {
		f := factors[T]{rate: s.decay}
		rest(runs, f.vector(decay, runs, 0), func(w, _, g []T, i int) {
			for ; i < len(g); i++ {
				g[i] += T(s.decay * w[i])
			}
		})
	}
	s.rule(s, runs)
}

// rest has plain Go do the elements of each run from i, which a kernel has left.
func rest[T Float](runs []Run[T], i int, loop func(w, state, g []T, i int)) {
	if i < len(runs[0].Value) {
		for _, r := range runs {
			loop(r.Value, r.State, r.Gradient, i)
		}
	}
}

func root[T Float](x T) T { return T(math.Sqrt(float64(x))) }

// mix returns a*x + b*y. Where the gradient stays zero, such a mean would decay to subnormals, which are
// many times slower, so it is cut off above them.
func mix[T Float](a, x, b, y T) T {
	m := T(a*x) + T(b*y)
	if float64(m)*float64(m) < 1e-60 {
		return 0
	}
	return m
}

func (s *Step[T]) replace(runs []Run[T]) {
	for _, r := range runs {
		copy(r.Value, r.Gradient)
	}
}

// sgd keeps the velocity in the given slot, if there is such a one.
func (s *Step[T]) sgd(runs []Run[T], slot int) {
	if slot == s.slots {
		rest(runs, s.vector(descend, runs, 0), func(w, _, g []T, i int) {
			for ; i < len(g); i++ {
				w[i] -= T(s.rate * g[i])
			}
		})
		return
	}
	l := momentum
	if s.missed != 0 {
		l = lateMomentum
	}
	rest(runs, s.vector(l, runs, slot), func(w, state, g []T, i int) {
		for velocity := state[slot*len(w):]; i < len(g); i++ {
			move := mix(s.lasting, velocity[i], s.joining, g[i])
			if velocity[i] = move; l == lateMomentum {
				move += T(s.missed * g[i])
			}
			w[i] -= T(s.rate * move)
		}
	})
}

func (s *Step[T]) adagrad(runs []Run[T]) {
	rest(runs, s.vector(adagrad, runs, 0), func(w, sum, g []T, i int) {
		for ; i < len(g); i++ {
			x := g[i]
			sum[i] += T(x * x)
			w[i] -= s.rate * x / (root(sum[i]) + s.epsilon)
		}
	})
}

func (s *Step[T]) rowAdagrad(runs []Run[T]) {
	for _, r := range runs {
		var squares T
		for _, x := range r.Gradient {
			squares += T(x * x)
		}
		r.State[0] += squares / T(len(r.Gradient))
		rate := s.rate / (root(r.State[0]) + s.epsilon)
		for i, x := range r.Gradient {
			r.Value[i] -= T(rate * x)
		}
	}
}

func (s *Step[T]) adaDelta(runs []Run[T]) {
	rest(runs, s.vector(adaDelta, runs, 0), func(w, state, g []T, i int) {
		for squares, moves := state, state[len(w):]; i < len(g); i++ {
			x := g[i]
			squares[i] = mix(s.smoothing, squares[i], s.recent, x*x)
			move := root(moves[i]+s.epsilon) / root(squares[i]+s.epsilon) * x
			moves[i] = mix(s.smoothing, moves[i], s.recent, move*move)
			w[i] -= T(s.rate * move)
		}
	})
}

func (s *Step[T]) rmsProp(runs []Run[T]) {
	rest(runs, s.vector(normalize, runs, 0), func(_, squares, g []T, i int) {
		for ; i < len(g); i++ {
			x := g[i]
			squares[i] = mix(s.smoothing, squares[i], s.recent, x*x)
			g[i] = x / (root(squares[i]) + s.epsilon)
		}
	})
	s.sgd(runs, 1)
}

func (s *Step[T]) adam(runs []Run[T]) {
	rest(runs, s.vector(adam, runs, 0), func(w, state, g []T, i int) {
		for mean, squares := state, state[len(w):]; i < len(g); i++ {
			x := g[i]
			mean[i] = mix(s.momentum, mean[i], s.fresh, x)
			squares[i] = mix(s.smoothing, squares[i], s.recent, x*x)
			w[i] = T(s.shrink*w[i]) - s.rate*mean[i]/(T(s.unbias*root(squares[i]))+s.epsilon)
		}
	})
}

func (s *Step[T]) adamax(runs []Run[T]) {
	rest(runs, s.vector(adamax, runs, 0), func(w, state, g []T, i int) {
		for mean, peak := state, state[len(w):]; i < len(g); i++ {
			x := g[i]
			mean[i] = mix(s.momentum, mean[i], s.fresh, x)
			peak[i] = max(s.smoothing*peak[i], T(math.Abs(float64(x)))+s.epsilon)
			w[i] -= s.rate * mean[i] / peak[i]
		}
	})
}
