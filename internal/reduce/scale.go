package reduce

import "github.com/tutti/tutti/internal/elem"

// Scale sets dst to the elements of src, which have type t, each multiplied by a factor. The
// product is computed as [Fold] would: narrow floats in float32, and integers with wrap-around.
// dst may be exactly src.
func Scale(t elem.Type, dst, src []byte, by float64) {
	var space [4096]byte
	factors := Source{Data: space[:], Wide: true}
	size := t.Size()
	step := len(space) / t.Partial(elem.Prod).Size()
	fill(factors.Data, t.Partial(elem.Prod), min(step, len(src)/size), by)
	for at, n := 0, len(src)/size; at < n; at += step {
		dsts, srcs := [][]byte{dst[at*size:]}, []Source{{Data: src[at*size:]}, factors}
		Fold(Spec{Type: t, Op: elem.Prod}, dsts, srcs, min(step, n-at))
	}
}

// fill sets the first n elements of b, whose type t is no narrow float, to x.
func fill(b []byte, t elem.Type, n int, x float64) {
	whole := uint64(x)
	if x < 0 {
		whole = uint64(int64(x))
	}
	switch {
	case t == elem.Float32:
		repeat(b, n, float32(x))
	case t == elem.Float64:
		repeat(b, n, x)
	case t.Size() == 1:
		repeat(b, n, uint8(whole))
	case t.Size() == 2:
		repeat(b, n, uint16(whole))
	case t.Size() == 4:
		repeat(b, n, uint32(whole))
	default:
		repeat(b, n, whole)
	}
}

func repeat[T any](b []byte, n int, x T) {
	s := view[T](b, 0, n)
	for i := range s {
		s[i] = x
	}
}
