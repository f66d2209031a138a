package tutti_test

import (
	"math"
	"slices"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/elem"
)

// This file is the plain, sequential meaning of the calls. An element is its bits in a uint64.

var modelTypes = []elem.Type{
	elem.Float32, elem.BFloat16, elem.Float16, elem.Float64, elem.Int8, elem.Uint8, elem.Int32, elem.Uint32, elem.Int64, elem.Uint64,
}

// scramble is a hash, so that any rank can work out any other's input.
func scramble(parts ...int) uint64 {
	var h uint64
	for _, part := range parts {
		h = (h + uint64(part) + 1) * 0x9E3779B97F4A7C15
		h ^= h >> 29
	}
	return h
}

func floatBits(t elem.Type, f float64) uint64 {
	switch t {
	case elem.Float16:
		return uint64(elem.Float16Bits(float32(f)))
	case elem.BFloat16:
		return uint64(elem.BFloat16Bits(float32(f)))
	case elem.Float32:
		return uint64(math.Float32bits(float32(f)))
	}
	return math.Float64bits(f)
}

func floatValue(t elem.Type, bits uint64) float64 {
	switch t {
	case elem.Float16:
		return float64(elem.Float16Value(uint16(bits)))
	case elem.BFloat16:
		return float64(elem.BFloat16Value(uint16(bits)))
	case elem.Float32:
		return float64(math.Float32frombits(uint32(bits)))
	}
	return math.Float64frombits(bits)
}

func allOnes(t elem.Type) uint64 { return math.MaxUint64 >> (64 - 8*t.Size()) }

// modelInput returns an element for the hash h. Rough floats round differently in each order. The
// others are exact in float32 in any order, but not in 16 bits, so they show an early rounding.
func modelInput(t elem.Type, op tutti.Op, rough bool, h uint64) uint64 {
	pick := h >> 8
	switch {
	case !t.Float():
		return h & allOnes(t)
	case h%256 == 0:
		return allOnes(t) // a NaN that is not the canonical one
	case h%256 < 6:
		return floatBits(t, []float64{math.Inf(1), math.Inf(-1), 0, math.Copysign(0, -1)}[pick%4])
	case rough:
		return floatBits(t, math.Ldexp(float64(int32(pick))/(1<<31), int(pick>>32%16)-12))
	case op == tutti.Prod:
		return floatBits(t, []float64{1, -1, 0.5, 1.5, -1.5, 3, 0.75}[pick%7])
	}
	return floatBits(t, float64(int(pick%4096)-1024))
}

// modelReduce is the loop over the ranks' values, from the first on.
func modelReduce(t elem.Type, op tutti.Op, values []uint64) uint64 {
	shift := 64 - 8*t.Size()
	switch t {
	case elem.Uint8, elem.Uint32, elem.Uint64:
		return loop(op, values, func(v uint64) uint64 { return v }, func(v uint64) uint64 { return v << shift >> shift })
	case elem.Int8, elem.Int32, elem.Int64:
		wrap := func(v int64) int64 { return v << shift >> shift }
		return uint64(loop(op, values, func(v uint64) int64 { return wrap(int64(v)) }, wrap)) & allOnes(t)
	}
	round := func(f float64) float64 { return float64(float32(f)) }
	if t == elem.Float64 {
		round = func(f float64) float64 { return f }
	}
	result := loop(op, values, func(v uint64) float64 { return floatValue(t, v) }, round)
	if math.IsNaN(result) {
		return map[elem.Type]uint64{elem.Float16: 0x7E00, elem.BFloat16: 0x7FC0, elem.Float32: 0x7FC0 << 16, elem.Float64: 0x7FF8 << 48}[t]
	}
	return floatBits(t, result)
}

func loop[T int64 | uint64 | float64](op tutti.Op, values []uint64, decode func(uint64) T, round func(T) T) T {
	result := decode(values[0])
	for _, bits := range values[1:] {
		switch v := decode(bits); op {
		case tutti.Sum, tutti.Avg:
			result = round(result + v)
		case tutti.Prod:
			result = round(result * v)
		case tutti.Min:
			result = min(result, v)
		case tutti.Max:
			result = max(result, v)
		}
	}
	if op == tutti.Avg {
		result = round(result / T(len(values)))
	}
	return result
}

// A modelCall is one call of a script, on a communicator of any size.
type modelCall struct {
	Name   string // of the method, without a V
	Uneven bool
	Type   elem.Type
	Op     tutti.Op
	Count  int // of the buffer, or about that of all blocks together
	Seed   int // for the data, the root, uneven counts, and each rank's kind of buffers
}

// A modelView is what a call means to one rank.
type modelView struct {
	modelCall
	rank, size int
	rough      bool
}

func (v modelView) root() int { return int(scramble(v.Seed, -1) % uint64(v.size)) }

// symmetric reports whether each pair of an all-to-all sends as much both ways.
func (v modelView) symmetric() bool { return !v.Uneven || v.Seed%2 == 0 }

// block returns the elements that an all-to-all sends from one rank to another. The other calls
// have the blocks that it would send from rank 0.
func (v modelView) block(from, to int) int {
	even := (v.Count + v.size - 1) / v.size
	if v.symmetric() {
		from, to = min(from, to), max(from, to)
	}
	switch h := scramble(v.Seed, from, to, -2); {
	case !v.Uneven:
		return even
	case h%4 == 0:
		return 0
	default:
		return int(h >> 2 % uint64(2*even+1))
	}
}

func (v modelView) blocksFrom(from int) (counts []int) {
	for to := range v.size {
		counts = append(counts, v.block(from, to))
	}
	return counts
}

func (v modelView) blocksTo(to int) (counts []int) {
	for from := range v.size {
		counts = append(counts, v.block(from, to))
	}
	return counts
}

// before returns where block to starts in what from sends.
func (v modelView) before(from, to int) (sum int) {
	for _, count := range v.blocksFrom(from)[:to] {
		sum += count
	}
	return sum
}

// periodic appends the elements first to first+count of a sequence that repeats, which keeps the
// model cheaper than the calls. The period is a prime, so no piece is like another.
func periodic(list []uint64, first, count int, element func(i int) uint64) []uint64 {
	const period = 1021
	list = slices.Grow(list, count)
	for i := range min(count, period) {
		list = append(list, element((first+i)%period))
	}
	for count -= period; count > 0; count -= period {
		list = append(list, list[len(list)-period:][:min(count, period)]...)
	}
	return list
}

func (v modelView) element(rank, i int) uint64 {
	return modelInput(v.Type, v.Op, v.rough, scramble(v.Seed, rank, i))
}

// input appends count elements of a rank's source, from element first on.
func (v modelView) input(list []uint64, rank, first, count int) []uint64 {
	return periodic(list, first, count, func(i int) uint64 { return v.element(rank, i) })
}

func (v modelView) reduced(first, count int) []uint64 {
	values := make([]uint64, v.size)
	return periodic(nil, first, count, func(i int) uint64 {
		for rank := range values {
			values[rank] = v.element(rank, i)
		}
		return modelReduce(v.Type, v.Op, values)
	})
}

// buffers returns what this rank gives and what it must get. In place, the shorter begins at element
// at of the longer; if at is negative, the call cannot be made in place.
func (v modelView) buffers() (src, dst []uint64, at int) {
	all, own, isRoot := v.before(0, v.size), v.block(0, v.rank), v.rank == v.root()
	mine := func(count int) []uint64 { return v.input(nil, v.rank, 0, count) }
	switch at = v.before(0, v.rank); v.Name {
	case "Broadcast":
		return mine(v.Count), v.input(nil, v.root(), 0, v.Count), 0
	case "AllReduce", "AllReduceMany":
		return mine(v.Count), v.reduced(0, v.Count), 0
	case "Reduce":
		if isRoot {
			dst = v.reduced(0, v.Count)
		}
		return mine(v.Count), dst, 0
	case "ReduceScatter":
		return mine(all), v.reduced(at, own), at
	case "AllGather", "Gather":
		if v.Name == "Gather" && !isRoot {
			return mine(own), nil, -1
		}
		for from := range v.size {
			dst = v.input(dst, from, 0, v.block(0, from))
		}
		return mine(own), dst, at
	case "Scatter":
		if !isRoot {
			return nil, v.input(nil, v.root(), at, own), -1
		}
		return mine(all), v.input(nil, v.rank, at, own), at
	case "AllToAll":
		for from := range v.size {
			dst = v.input(dst, from, v.before(from, v.rank), v.block(from, v.rank))
		}
		if at = 0; !v.symmetric() {
			at = -1
		}
		return mine(v.before(v.rank, v.size)), dst, at
	case "Send", "Exchange": // each rank sends to the one that is root() further on
		return mine(v.Count), v.input(nil, (v.rank-v.root()+v.size)%v.size, 0, v.Count), -1
	}
	return nil, nil, -1
}
