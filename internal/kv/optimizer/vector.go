package optimizer

import "unsafe"

// A loop is one of those in step.go that a vector kernel may do.
type loop int

const (
	decay loop = iota
	descend
	momentum
	lateMomentum
	adagrad
	adaDelta
	normalize
	adam
	adamax
	loops
)

// A kernel does some elements, a positive multiple of lanes, of each of one or more runs. The two slots that it may use
// begin at the elements first and second of their state.
type kernel func(f *[12]float32, runs []Run[float32], first, second, from, to int)

const (
	lanes = 8

	// stretch bounds one call of a kernel, which cannot be preempted.
	stretch = 64 << 10
)

// vector does as much of a loop as a kernel can, on the slots of state from the given one, and returns how many elements
// of each run that is.
func (f *factors[T]) vector(l loop, runs []Run[T], slot int) (done int) {
	own, ok := any(runs).([]Run[float32])
	if !ok || kernels[l] == nil {
		return 0
	}
	width := len(runs[0].Value)
	all, step := width&^(lanes-1), max(stretch/len(runs)&^(lanes-1), lanes)
	for ; done < all; done += step {
		kernels[l]((*[12]float32)(unsafe.Pointer(f)), own, slot*width, (slot+1)*width, done, min(done+step, all))
	}
	return all
}
