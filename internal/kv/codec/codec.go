// Package codec compresses float32 gradients. What an encoding leaves out stays in a residual, which is
// added to the next gradient, so that it arrives late and not never.
package codec

import (
	"encoding/binary"
	"math"

	"github.com/tutti/tutti/internal/elem"
)

// A Kind is an encoding.
type Kind uint8

// The encodings.
const (
	None Kind = iota
	Float16
	BFloat16
	TwoBit
	OneBit
)

// Names has the name of each Kind.
var Names = []string{None: "none", Float16: "float16", BFloat16: "bfloat16", TwoBit: "2bit", OneBit: "1bit"}

// Group is how many elements of a 1-bit or 2-bit encoding share a magnitude, which goes before their
// bits as a float32. A gradient that is cut at multiples of it decodes as it does whole.
const Group = 1024

const maxFloat16 = 65504

// A Codec is an encoding and its setting.
type Codec struct {
	Kind      Kind
	Threshold float32 // of TwoBit; with 0, each group chooses its own
}

// Delay returns by how many pushes an optimizer with momentum should take the gradients to be late. On Fashion-MNIST
// with a momentum of 0.9, two bits needed 1 to train as well as without compression, and one bit 3; each has one to spare.
func (c Codec) Delay() int {
	switch c.Kind {
	case TwoBit:
		return 2
	case OneBit:
		return 4
	}
	return 0
}

// Size returns the bytes that encode n elements.
func (c Codec) Size(n int) int {
	groups := (n + Group - 1) / Group
	switch c.Kind {
	case TwoBit:
		return 4*groups + (n+3)/4
	case OneBit:
		return 4*groups + (n+7)/8
	}
	return 2 * n
}

// Encode writes grad plus residual to dst, and leaves in residual what that has not expressed. An element that is
// infinite or NaN arrives as one or the other, and leaves no residual. With one or two bits the rest of its group then
// waits in the residual for the next gradient.
func (c Codec) Encode(dst []byte, grad, residual []float32) {
	for len(grad) > 0 {
		n := min(len(grad), Group)
		x, out := residual[:n], dst[:c.Size(n)]
		var total float64
		for i, g := range grad[:n] {
			x[i] += g
			total += float64(abs(x[i]))
		}
		switch mean := float32(total / float64(n)); {
		case c.Kind < TwoBit:
			c.encodeHalves(out, x)
		case !finite(mean):
			c.encodeMarks(out, x)
		case c.Kind == TwoBit:
			c.encodeTwo(out, x, mean)
		default:
			encodeOne(out, x, mean)
		}
		if !(total <= math.MaxFloat64) {
			for i, v := range x {
				if !finite(v) {
					x[i] = 0
				}
			}
		}
		dst, grad, residual = dst[len(out):], grad[n:], residual[n:]
	}
}

// encodeMarks sends a magnitude of NaN, and marks the elements that are to have it. The others count as 0.
func (c Codec) encodeMarks(out []byte, x []float32) {
	clear(out)
	binary.LittleEndian.PutUint32(out, math.Float32bits(float32(math.NaN())))
	for i, v := range x {
		if finite(v) {
			continue
		} else if c.Kind == TwoBit {
			out[4+i/4] |= 2 << (i & 3 * 2)
		} else {
			out[4+i/8] |= 1 << (i & 7)
		}
	}
}

func abs(x float32) float32 { return math.Float32frombits(math.Float32bits(x) &^ (1 << 31)) }

func finite(x float32) bool { return abs(x) <= math.MaxFloat32 }

func (c Codec) encodeHalves(out []byte, x []float32) {
	for i, v := range x {
		var bits uint16
		if c.Kind == BFloat16 {
			bits = elem.BFloat16Bits(v)
			x[i] -= elem.BFloat16Value(bits)
		} else {
			if abs(v) > maxFloat16 && finite(v) {
				v = float32(math.Copysign(maxFloat16, float64(v)))
			}
			bits = elem.Float16Bits(v)
			x[i] -= elem.Float16Value(bits)
		}
		binary.LittleEndian.PutUint16(out[2*i:], bits)
	}
}

// encodeOne sends each element's sign.
func encodeOne(out []byte, x []float32, mean float32) {
	clear(out)
	binary.LittleEndian.PutUint32(out, math.Float32bits(mean))
	levels := [2]float32{mean, -mean}
	for i, v := range x {
		sign := math.Float32bits(v) >> 31
		out[4+i/8] |= byte(sign << (i & 7))
		x[i] -= levels[sign]
	}
}

// encodeTwo sends each element's sign, and whether it reaches the threshold. A group that chooses its own
// takes three of Lloyd's steps toward the level with the least squared error.
func (c Codec) encodeTwo(out []byte, x []float32, mean float32) {
	threshold, level := c.Threshold, c.Threshold
	if threshold == 0 {
		threshold = mean
		for range 3 {
			level = meanFrom(x, threshold)
			threshold = level / 2
		}
	}
	clear(out)
	binary.LittleEndian.PutUint32(out, math.Float32bits(level))
	levels := [4]float32{2: level, 3: -level}
	for i, v := range x {
		code := reaches(v, threshold)<<1 | math.Float32bits(v)>>31
		out[4+i/4] |= byte(code << (i & 3 * 2))
		x[i] -= levels[code&3]
	}
}

// meanFrom returns the mean of the magnitudes that reach threshold.
func meanFrom(x []float32, threshold float32) float32 {
	var total float64
	var count uint32
	for _, v := range x {
		large := reaches(v, threshold)
		total += float64(math.Float32frombits(math.Float32bits(abs(v)) & -large))
		count += large
	}
	return float32(total / float64(max(count, 1)))
}

// reaches returns 1 if v's magnitude is at least threshold, and otherwise 0. A branch would be mispredicted
// half of the time.
func reaches(v, threshold float32) uint32 {
	return ^(math.Float32bits(abs(v)) - math.Float32bits(threshold)) >> 31
}

// Add adds what src encodes to sum.
func (c Codec) Add(sum []float32, src []byte) {
	for len(sum) > 0 {
		x := sum[:min(len(sum), Group)]
		switch c.Kind {
		case Float16:
			for i := range x {
				x[i] += elem.Float16Value(binary.LittleEndian.Uint16(src[2*i:]))
			}
		case BFloat16:
			for i := range x {
				x[i] += elem.BFloat16Value(binary.LittleEndian.Uint16(src[2*i:]))
			}
		case TwoBit:
			level := math.Float32frombits(binary.LittleEndian.Uint32(src))
			levels := [4]float32{2: level, 3: -level}
			for i := range x {
				x[i] += levels[src[4+i/4]>>(i&3*2)&3]
			}
		case OneBit:
			level := math.Float32frombits(binary.LittleEndian.Uint32(src))
			levels := [2]float32{level, -level}
			if !finite(level) {
				levels[0] = 0
			}
			for i := range x {
				x[i] += levels[src[4+i/8]>>(i&7)&1]
			}
		}
		sum, src = sum[len(x):], src[c.Size(len(x)):]
	}
}
