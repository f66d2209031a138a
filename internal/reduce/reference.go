package reduce

import (
	"math"
	"unsafe"

	"github.com/tutti/tutti/internal/elem"
)

// block is the number of elements that the plain Go code accumulates at once, on the stack.
const block = 64

type (
	signed   interface{ int8 | int16 | int32 | int64 }
	unsigned interface{ uint8 | uint32 | uint64 }
	integer  interface{ signed | unsigned }
	float    interface{ float32 | float64 }
)

// foldGo is Fold in plain Go.
func foldGo(spec Spec, dsts [][]byte, srcs []Source, count int) {
	for at := 0; at < count; at += block {
		n := min(block, count-at)
		switch spec.Type {
		case elem.Bool:
			foldIntegers[uint8](boolOp(spec.Op), 0, dsts, srcs, at, n)
		case elem.Int8:
			foldIntegers[int8](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Uint8:
			foldIntegers[uint8](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Int16:
			foldIntegers[int16](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Int32:
			foldIntegers[int32](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Uint32:
			foldIntegers[uint32](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Int64:
			foldIntegers[int64](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Uint64:
			foldIntegers[uint64](spec.Op, spec.divisor(), dsts, srcs, at, n)
		case elem.Float32:
			foldFloats[float32](spec, dsts, srcs, at, n)
		case elem.Float64:
			foldFloats[float64](spec, dsts, srcs, at, n)
		default:
			foldNarrow(spec, dsts, srcs, at, n)
		}
	}
}

// divisor returns what the result is divided by, or 0 if it stays as it is.
func (s Spec) divisor() int {
	if s.Op != elem.Avg || s.Divide == 1 {
		return 0
	}
	return s.Divide
}

// stored returns the type in memory of an operand that is wide or not.
func (s Spec) stored(wide bool) elem.Type {
	if wide {
		return s.Type.Partial(s.Op)
	}
	return s.Type
}

// boolOp returns the reduction of bytes that does op on truth values.
func boolOp(op elem.Op) elem.Op {
	switch op {
	case elem.Sum:
		return elem.Max
	case elem.Prod:
		return elem.Min
	}
	return op
}

func foldIntegers[T integer](op elem.Op, divisor int, dsts [][]byte, srcs []Source, at, n int) {
	var space [block]T
	acc := space[:n]
	copy(acc, view[T](srcs[0].Data, at, n))
	for _, src := range srcs[1:] {
		if op >= elem.And {
			combineBits(op, acc, view[T](src.Data, at, n))
		} else {
			combine(op, acc, view[T](src.Data, at, n))
		}
	}
	switch {
	case divisor == 0:
	case ^T(0) < 0: // signed; in 64 bits, because the divisor may not fit T
		for i, x := range acc {
			acc[i] = T(int64(x) / int64(divisor))
		}
	default:
		for i, x := range acc {
			acc[i] = T(uint64(x) / uint64(divisor))
		}
	}
	for _, dst := range dsts {
		copy(view[T](dst, at, n), acc)
	}
}

func foldFloats[T float](spec Spec, dsts [][]byte, srcs []Source, at, n int) {
	var space [block]T
	acc := space[:n]
	copy(acc, view[T](srcs[0].Data, at, n))
	for _, src := range srcs[1:] {
		combine(spec.Op, acc, view[T](src.Data, at, n))
	}
	finish(acc, spec.divisor())
	for _, dst := range dsts {
		copy(view[T](dst, at, n), acc)
	}
}

func foldNarrow(spec Spec, dsts [][]byte, srcs []Source, at, n int) {
	var space [2][block]float32
	acc, next := space[0][:n], space[1][:n]
	decode(acc, spec.stored(srcs[0].Wide), srcs[0].Data, at)
	for _, src := range srcs[1:] {
		decode(next, spec.stored(src.Wide), src.Data, at)
		combine(spec.Op, acc, next)
	}
	finish(acc, spec.divisor())
	for _, dst := range dsts {
		encode(dst, at, spec.stored(spec.Wide), acc)
	}
}

// combine sets each element of acc to op of it and the same element of next.
func combine[T integer | float](op elem.Op, acc, next []T) {
	acc = acc[:len(next)]
	switch op {
	case elem.Sum, elem.Avg:
		for i, x := range next {
			acc[i] += x
		}
	case elem.Prod:
		for i, x := range next {
			acc[i] *= x
		}
	case elem.Min:
		for i, x := range next {
			acc[i] = min(acc[i], x)
		}
	case elem.Max:
		for i, x := range next {
			acc[i] = max(acc[i], x)
		}
	}
}

func combineBits[T integer](op elem.Op, acc, next []T) {
	for i, x := range next {
		switch op {
		case elem.And:
			acc[i] &= x
		case elem.Or:
			acc[i] |= x
		case elem.Xor:
			acc[i] ^= x
		}
	}
}

// finish divides acc, unless the divisor is 0, and makes its NaNs canonical.
func finish[T float](acc []T, divisor int) {
	for i, x := range acc {
		if divisor != 0 {
			x /= T(divisor)
		}
		if x != x {
			x = T(math.Float64frombits(elem.NaN64)) // as a float32, this is elem.NaN32
		}
		acc[i] = x
	}
}

// decode fills dst from the elements of src that start at index at, which are floats of type t.
func decode(dst []float32, t elem.Type, src []byte, at int) {
	switch t {
	case elem.Float32:
		copy(dst, view[float32](src, at, len(dst)))
	case elem.Float16:
		convert(dst, view[uint16](src, at, len(dst)), elem.Float16Value)
	case elem.BFloat16:
		convert(dst, view[uint16](src, at, len(dst)), elem.BFloat16Value)
	case elem.Float8E4M3:
		convert(dst, view[uint8](src, at, len(dst)), elem.Float8E4M3Value)
	case elem.Float8E5M2:
		convert(dst, view[uint8](src, at, len(dst)), elem.Float8E5M2Value)
	}
}

// encode is the inverse of decode. It rounds.
func encode(dst []byte, at int, t elem.Type, src []float32) {
	switch t {
	case elem.Float32:
		copy(view[float32](dst, at, len(src)), src)
	case elem.Float16:
		convert(view[uint16](dst, at, len(src)), src, elem.Float16Bits)
	case elem.BFloat16:
		convert(view[uint16](dst, at, len(src)), src, elem.BFloat16Bits)
	case elem.Float8E4M3:
		convert(view[uint8](dst, at, len(src)), src, elem.Float8E4M3Bits)
	case elem.Float8E5M2:
		convert(view[uint8](dst, at, len(src)), src, elem.Float8E5M2Bits)
	}
}

func convert[D, S any](dst []D, src []S, f func(S) D) {
	for i, x := range src {
		dst[i] = f(x)
	}
}

// view returns n elements of b from index at. They need not be aligned on the supported processors.
func view[T any](b []byte, at, n int) []T {
	size := int(unsafe.Sizeof(*new(T)))
	b = b[:len(b):len(b)][at*size : (at+n)*size]
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), n)
}
