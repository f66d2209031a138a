package bench

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"github.com/tutti/tutti/internal/elem"
)

// period is the number of elements after which a rank's data repeats. Repetition makes filling and
// checking as fast as a copy. It is prime, so that a piece which lands in the wrong place shows.
const period = 1021

// piece is the most bytes that fill copies at once. From 2 KiB, Go's copy and glibc's memcpy may each turn from
// vector stores to string instructions, which treat the cache differently.
const piece = 1024

// A pattern is one period of an endless run of elements.
type pattern []byte

// fill writes the elements from index first on into b.
func (p pattern) fill(b []byte, first int) {
	for part := p.from(first); len(b) > 0; {
		n := copy(b, part[:min(piece, len(part))])
		if b, part = b[n:], part[n:]; len(part) == 0 {
			part = p
		}
	}
}

// differences counts the elements of b that are not those from index first on.
func (p pattern) differences(b []byte, first int) (wrong int) {
	size := len(p) / period
	for part := p.from(first); len(b) > 0; part = p {
		n := min(len(b), len(part))
		if !bytes.Equal(b[:n], part[:n]) {
			for i := 0; i < n; i += size {
				if !bytes.Equal(b[i:i+size], part[i:i+size]) {
					wrong++
				}
			}
		}
		b = b[n:]
	}
	return wrong
}

func (p pattern) from(index int) []byte { return p[index%period*(len(p)/period):] }

// An oracle gives each rank its data, and works out reductions with none of the library's code.
// Its floats are chosen so that no order of summing rounds before the end.
type oracle struct {
	typ elem.Type
	op  elem.Op
}

// input returns a rank's data.
func (o oracle) input(rank int) pattern { return o.reduced(rank, rank+1) }

// reduced returns the reduction of the data of ranks from up to, but not including, to.
func (o oracle) reduced(from, to int) pattern {
	var p pattern
	for i := range period {
		var bits uint64
		switch o.typ {
		case elem.Int8, elem.Int32, elem.Int64:
			bits = uint64(fold(o, from, to, i, func(h uint64) int64 { return int64(h) }, wrap[int64](o.typ)))
		case elem.Uint8, elem.Uint32, elem.Uint64:
			bits = fold(o, from, to, i, func(h uint64) uint64 { return h }, wrap[uint64](o.typ))
		case elem.Float64:
			bits = math.Float64bits(fold(o, from, to, i, o.float, nil))
		default:
			bits = narrow(o.typ, fold(o, from, to, i, func(h uint64) float32 { return float32(o.float(h)) }, nil))
		}
		p = binary.LittleEndian.AppendUint64(p, bits)[:len(p)+o.typ.Size()]
	}
	return p
}

// float turns random bits into a value that every float type holds exactly. Repeating a reduction
// in place drives these to infinity at worst; never to NaN or a subnormal, which may be slower.
func (o oracle) float(h uint64) float64 {
	if o.op == elem.Prod {
		return [...]float64{1, -1, 2, -2}[h%4]
	}
	return float64(1 + h%127)
}

// fold reduces element i of the ranks' data. value makes an element of random bits, and trim, if
// there is one, brings a number into the range of the element type.
func fold[T int64 | uint64 | float32 | float64](o oracle, from, to, i int, value func(uint64) T, trim func(T) T) T {
	if trim == nil {
		trim = func(v T) T { return v }
	}
	result := trim(value(scramble(from, i)))
	for rank := from + 1; rank < to; rank++ {
		switch v := trim(value(scramble(rank, i))); o.op {
		case elem.Prod:
			result = trim(result * v)
		case elem.Min:
			result = min(result, v)
		case elem.Max:
			result = max(result, v)
		default:
			result = trim(result + v)
		}
	}
	if o.op == elem.Avg {
		result /= T(to - from)
	}
	return result
}

func wrap[T int64 | uint64](t elem.Type) func(T) T {
	spare := 64 - 8*t.Size()
	return func(v T) T { return v << spare >> spare }
}

// narrow rounds f to the nearest value of t, ties to even, and returns its bits.
func narrow(t elem.Type, f float32) uint64 {
	bits := uint64(math.Float32bits(f))
	switch t {
	case elem.Float16:
		return uint64(float16.Fromfloat32(f).Bits())
	case elem.BFloat16:
		return (bits + 0x7FFF + bits>>16&1) >> 16
	default:
		return bits
	}
}

// scramble returns random bits that depend only on a rank and an index.
func scramble(rank, i int) uint64 {
	h := uint64(rank*period+i+1) * 0x9E3779B97F4A7C15
	h = (h ^ h>>32) * 0xD6E8FEB86659FD93
	return h ^ h>>32
}
