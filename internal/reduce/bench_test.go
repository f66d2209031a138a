package reduce

import (
	"bytes"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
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

// BenchmarkRing has two cores pass pieces to each other through rings, as shared memory does.
func BenchmarkRing(b *testing.B) {
	if runtime.GOMAXPROCS(0) < 2 {
		b.Skip("needs two cores")
	}
	for _, size := range []int{4 << 10, 32 << 10, 256 << 10} {
		b.Run(fmt.Sprintf("bytes=%d/Copy", size), func(b *testing.B) {
			benchmarkRing(b, size, func(dst, src []byte) { Copy(dst, src, false) })
		})
		b.Run(fmt.Sprintf("bytes=%d/builtin", size), func(b *testing.B) {
			benchmarkRing(b, size, func(dst, src []byte) { copy(dst, src) })
		})
	}
}

func benchmarkRing(b *testing.B, size int, move func(dst, src []byte)) {
	const slots = 4
	var sides [2]struct {
		ring []byte
		sent atomic.Int64
		_    [2 * cacheLine]byte
	}
	for i := range sides {
		sides[i].ring = aligned(slots * size)
	}
	b.SetBytes(int64(size))
	var wg sync.WaitGroup
	for i := range sides {
		wg.Go(func() {
			own, other := &sides[i], &sides[1-i]
			src, dst := bytes.Repeat([]byte{1}, size), aligned(size)
			for round := range b.N {
				at := round % slots * size
				move(own.ring[at:], src)
				for sent := own.sent.Add(1); other.sent.Load() < sent; {
					Pause()
				}
				move(dst, other.ring[at:at+size])
			}
		})
	}
	wg.Wait()
}
