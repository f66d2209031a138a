package reduce

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/tutti/tutti/internal/elem"
)

func benchmarkFold(b *testing.B, spec Spec, size, destinations int) {
	operand := func() []byte {
		data := aligned(size)
		copy(data, bytes.Repeat([]byte{0x3C}, size))
		return data
	}
	srcs, dsts := []Source{{Data: operand()}, {Data: operand()}}, [][]byte{operand(), operand()}[:destinations]
	n := size / spec.Type.Size()
	b.SetBytes(int64(size))
	for b.Loop() {
		Fold(spec, dsts, srcs, n)
	}
}

// BenchmarkSum adds two sources, at sizes that fit each level of the memory.
func BenchmarkSum(b *testing.B) {
	for _, t := range []elem.Type{elem.Float32, elem.BFloat16, elem.Float16} {
		for _, size := range []int{8, 1 << 10, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20} {
			for destinations := 1; destinations <= 2; destinations++ {
				for _, stream := range []bool{false, true} {
					if stream && size < 16<<20 {
						continue
					}
					b.Run(fmt.Sprintf("%v/bytes=%d/dsts=%d/stream=%v", t, size, destinations, stream), func(b *testing.B) {
						benchmarkFold(b, Spec{Type: t, Op: elem.Sum, Stream: stream}, size, destinations)
					})
				}
			}
		}
	}
}

// BenchmarkOps runs each public reduction on two sources of 64 KiB.
func BenchmarkOps(b *testing.B) {
	for t := elem.Int8; t <= elem.Float64; t++ {
		for op := elem.Sum; op <= elem.Avg; op++ {
			b.Run(fmt.Sprintf("%v/%v", t, op), func(b *testing.B) {
				benchmarkFold(b, Spec{Type: t, Op: op, Divide: 3}, 64<<10, 1)
			})
		}
	}
}
