package reduce

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti/internal/elem"
)

func TestThirdsAreOutOfStepAndLeaveLittle(t *testing.T) {
	defer func(was bool) { inThirds = was }(inThirds)
	inThirds = true
	for size := minThirds; size <= maxThirds; size += 4 {
		third := thirdOf(size)
		if rest := size - 3*third; rest < 0 || rest > 2*page+cacheLine || third%cacheLine != 0 || third%page < page/4 || third%page > page*3/4 {
			t.Fatalf("a third of %d bytes is %d", size, third)
		}
	}
}

func TestKernelsForTwoResultsMatchReference(t *testing.T) {
	defer func(thirds, wide bool) { inThirds, goesWide = thirds, wide }(inThirds, goesWide)
	eachSet(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 0))
		for i := range 300 {
			inThirds, goesWide = i < 150, i >= 150
			size := []int{minWide, minThirds, max(3*thirdOf(64<<10), minWide+4), maxThirds, minThirds + 4*random.IntN(28<<10)}[i%5]
			stride := (size/page + 2) * page
			place := func(operand, shift int) span {
				return span{from: page + operand*stride + shift, to: page + operand*stride + shift + size}
			}
			tr := &trial{spec: Spec{Type: elem.Float32, Op: elem.Sum}, n: size / 4}
			tr.srcs = []span{place(0, 0), place(1, 4*random.IntN(64))}
			tr.dsts = []span{place(2*random.IntN(2), 0), place(3, -4*random.IntN(64))}
			for len(tr.arena) < page+4*stride {
				tr.arena = append(tr.arena, pool(elem.Float32)[i%3/2][4*random.IntN(1<<11):]...)
			}
			tr.check(t)

			got := aligned(len(tr.arena))
			want, from, to := slices.Clone(got), tr.srcs[1], tr.dsts[1]
			copy(want[to.from:], tr.arena[from.from:from.to])
			if Copy(got[to.from:], tr.arena[from.from:from.to], false); !bytes.Equal(got, want) {
				t.Fatalf("a copy of %v to %v: %s", from, to, difference(got, want))
			}
		}
	})
}

// They look at several lines at once, and must miss none.
func TestKernelsForTwoResultsFindALoneNaN(t *testing.T) {
	defer func(thirds, wide bool) { inThirds, goesWide = thirds, wide }(inThirds, goesWide)
	const size, stride = minThirds, minThirds + page
	place := func(operand int) span { return span{from: operand * stride, to: operand*stride + size} }
	eachSet(t, func(t *testing.T) {
		for _, inThirds = range []bool{false, true} {
			goesWide = !inThirds
			for at := 0; at < size; at += 9 * 4 {
				tr := &trial{spec: Spec{Type: elem.Float32, Op: elem.Sum}, n: size / 4, arena: make([]byte, 4*stride)}
				tr.srcs, tr.dsts = []span{place(0), place(1)}, []span{place(2), place(1)}
				copy(tr.arena[at:], pack(elem.Float32, 0xFFC1_2345))
				tr.check(t)
			}
		}
	})
}

func TestStreamedPairsMatchReference(t *testing.T) {
	const stride = 3 * page
	eachSet(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(4, 0))
		for i := range 600 {
			typ := []elem.Type{elem.Float32, elem.Float16, elem.BFloat16}[i%3]
			size, shift := typ.Size()*(1+random.IntN(page/2)), typ.Size()*random.IntN(32)
			place := func(operand int) span { return span{from: operand*stride + shift, to: operand*stride + shift + size} }
			tr := &trial{spec: Spec{Type: typ, Op: elem.Sum, Stream: true}, n: size / typ.Size(), arena: make([]byte, 4*stride)}
			tr.srcs, tr.dsts = []span{place(0), place(1)}, []span{place(2), place(1 + 2*random.IntN(2))}
			for at := range tr.arena { // any bits, NaNs too
				tr.arena[at] = byte(random.Uint32())
			}
			tr.check(t)
		}
	})
}
