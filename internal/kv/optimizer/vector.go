package optimizer

import "unsafe"

// A loop is one of those in step.go that a vector kernel may do.
type loop int

const (
	descend loop = iota
	momentum
	lateMomentum
	adagrad
	adaDelta
	normalize
	adam
	adamax
	loops
)

// A kernel does n elements, a positive multiple of lanes, of the weights, two slots of state and the gradient.
type kernel func(f *[12]float32, w, first, second, g *float32, n int)

const (
	lanes = 8

	// stretch bounds one call of a kernel, which cannot be preempted.
	stretch = 64 << 10
)

// vector does as much of a loop as a kernel can, and returns how many elements that is.
func (f *factors[T]) vector(l loop, w, first, second, g []T) (done int) {
	k := kernels[l]
	if unsafe.Sizeof(f.rate) != 4 || k == nil {
		return 0
	}
	at := func(run []T) *float32 {
		if len(run) == 0 {
			return nil
		}
		return (*float32)(unsafe.Pointer(&run[:len(g)][done]))
	}
	for len(g)-done >= lanes {
		n := min((len(g)-done)&^(lanes-1), stretch)
		k((*[12]float32)(unsafe.Pointer(f)), at(w), at(first), at(second), at(g), n)
		done += n
	}
	return done
}
