package elem

import "math"

// The canonical NaN of each floating-point type: the only one that a reduction yields.
const (
	NaN64     = 0x7FF8_0000_0000_0000
	NaN32     = 0x7FC0_0000
	NaN16     = 0x7E00
	NaNB16    = 0x7FC0
	NaNFloat8 = 0x7F
)

const (
	sign32 = 1 << 31
	inf32  = 0x7F80_0000
)

// BFloat16Bits rounds f to the nearest bfloat16, ties to even. Every NaN becomes [NaNB16].
func BFloat16Bits(f float32) uint16 {
	if f != f {
		return NaNB16
	}
	return uint16(shiftToEven(math.Float32bits(f), 16))
}

// BFloat16Value returns the value of a bfloat16.
func BFloat16Value(b uint16) float32 { return math.Float32frombits(uint32(b) << 16) }

// Float16Bits rounds f to the nearest IEEE 754 binary16, ties to even. Every NaN becomes [NaN16].
func Float16Bits(f float32) uint16 {
	if f != f {
		return NaN16
	}
	return uint16(narrow(f, 5, 10, 0x7C00))
}

// Float16Value returns the value of an IEEE 754 binary16.
func Float16Value(b uint16) float32 {
	if b&0x7C00 == 0x7C00 { // infinity or NaN
		return math.Float32frombits(uint32(b>>15)<<31 | inf32 | uint32(b&0x3FF)<<13)
	}
	return widen(uint32(b), 5, 10)
}

// Float8E5M2Bits rounds f to the nearest float8 with 5 exponent bits, ties to even. It overflows
// to infinity. Every NaN becomes [NaNFloat8].
func Float8E5M2Bits(f float32) uint8 {
	if f != f {
		return NaNFloat8
	}
	return uint8(narrow(f, 5, 2, 0x7C))
}

// Float8E5M2Value returns the value of a float8 with 5 exponent bits.
func Float8E5M2Value(b uint8) float32 { return Float16Value(uint16(b) << 8) }

// Float8E4M3Bits rounds f to the nearest float8 with 4 exponent bits (e4m3fn), ties to even. The
// format has no infinity, so it saturates at ±448, as NCCL does. Every NaN becomes [NaNFloat8].
func Float8E4M3Bits(f float32) uint8 {
	if f != f {
		return NaNFloat8
	}
	return uint8(narrow(f, 4, 3, 0x7E))
}

// Float8E4M3Value returns the value of a float8 with 4 exponent bits (e4m3fn).
func Float8E4M3Value(b uint8) float32 {
	if b&0x7F == NaNFloat8 {
		return math.Float32frombits(NaN32)
	}
	return widen(uint32(b), 4, 3)
}

// narrow rounds f, which is no NaN, to a format with exp exponent bits and frac fraction bits.
// A magnitude whose bits would exceed limit becomes limit.
func narrow(f float32, exp, frac, limit uint32) uint32 {
	bits := math.Float32bits(f)
	mag := bits &^ sign32
	rebias := 128 - uint32(1)<<(exp-1)
	if e := mag >> 23; e > rebias {
		mag = shiftToEven(mag-rebias<<23, 23-frac)
	} else { // subnormal in the narrow format; a shift by 25 leaves nothing
		mag = shiftToEven(mag&(1<<23-1)|1<<23, min(24-frac+rebias-e, 25))
	}
	return bits>>31<<(exp+frac) | min(mag, limit)
}

// widen returns the value of a finite number with exp exponent bits and frac fraction bits.
func widen(b, exp, frac uint32) float32 {
	sign := b >> (exp + frac) << 31
	mag := b & (1<<(exp+frac) - 1)
	rebias := 128 - uint32(1)<<(exp-1)
	if mag>>frac == 0 { // subnormal: a multiple of the smallest step
		step := math.Float32frombits((rebias + 1 - frac) << 23)
		return math.Float32frombits(sign | math.Float32bits(float32(mag)*step))
	}
	return math.Float32frombits(sign | (mag<<(23-frac) + rebias<<23))
}

// shiftToEven returns x / 2ⁿ, rounded to the nearest integer, ties to even.
func shiftToEven(x, n uint32) uint32 {
	return (x + 1<<(n-1) - 1 + x>>n&1) >> n
}
