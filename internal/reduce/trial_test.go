package reduce

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/tutti/tutti/internal/elem"
)

// awkward returns the bits of an element, often one at which an operation changes its behaviour.
func awkward(random *rand.Rand, t elem.Type, nans bool) uint64 {
	width := 8 * t.Size()
	sign := uint64(1) << (width - 1)
	if !t.Float() {
		return []uint64{0, 1, sign - 1, sign, math.MaxUint64, random.Uint64(), random.Uint64(), random.Uint64()}[random.IntN(8)]
	}
	fraction := map[elem.Type]int{
		elem.Float8E5M2: 2, elem.Float8E4M3: 3, elem.BFloat16: 7, elem.Float16: 10, elem.Float32: 23, elem.Float64: 52,
	}[t]
	normal := uint64(1) << fraction
	inf := sign - normal
	magnitude := inf>>1&inf + random.Uint64N(4*normal) // near 1, so that sums round
	if random.IntN(3) == 0 {
		edges := []uint64{0, 0, 1, random.Uint64N(normal), normal, random.Uint64N(inf), inf - 1, inf, inf + 1, sign - 1}
		if !nans {
			edges = edges[:7]
		}
		magnitude = edges[random.IntN(len(edges))]
	}
	return random.Uint64()&sign | magnitude
}

// A trial is one call of Fold, whose operands lie in one arena with guard bytes between them.
type trial struct {
	spec       Spec
	n          int
	arena      []byte
	dsts, srcs []span
}

type span struct {
	from, to int
	wide     bool
}

// pools holds awkward elements to cut operands from, by type, without and with NaNs.
var pools = map[elem.Type]*[2][]byte{}

func pool(t elem.Type) *[2][]byte {
	if pools[t] == nil {
		random := rand.New(rand.NewPCG(uint64(t), 0))
		pools[t] = new([2][]byte)
		for i := range 2 << 12 {
			pools[t][i%2] = append(pools[t][i%2], pack(t, awkward(random, t, i%2 == 1))...)
		}
	}
	return pools[t]
}

func newTrial(random *rand.Rand, t elem.Type, op elem.Op, n int) *trial {
	tr := &trial{n: n, spec: Spec{Type: t, Op: op, Wide: random.IntN(3) == 0, Stream: random.IntN(2) == 0, Reread: random.IntN(2) == 0}}
	if op == elem.Avg {
		tr.spec.Divide = []int{0, 1, 2, 3, 7, 8, 127, 255, 300, 70_000}[random.IntN(10)]
	}
	alignment, nans := []int{1, 4, 16, cacheLine}[random.IntN(4)], random.IntN(2)
	operand := func(wide bool) span {
		stored := tr.spec.stored(wide)
		from := (len(tr.arena) + 1 + random.IntN(cacheLine) + alignment - 1) &^ (alignment - 1)
		tr.arena = append(tr.arena, bytes.Repeat([]byte{0xA5}, from-len(tr.arena))...)
		to := from + n*stored.Size()
		for len(tr.arena) < to {
			values := pool(stored)[nans][random.IntN(1<<11)*stored.Size():]
			tr.arena = append(tr.arena, values[:min(len(values), to-len(tr.arena))]...)
		}
		return span{from, to, wide}
	}
	for range []int{1, 2, 2, 3, 5 + 7000/(n+100)}[random.IntN(5)] {
		tr.srcs = append(tr.srcs, operand(random.IntN(3) == 0))
	}
	for range 1 + random.IntN(3) {
		if src := tr.srcs[random.IntN(len(tr.srcs))]; src.wide == tr.spec.Wide && random.IntN(3) == 0 {
			tr.dsts = append(tr.dsts, src)
		} else {
			tr.dsts = append(tr.dsts, operand(tr.spec.Wide))
		}
	}
	tr.arena = append(tr.arena, bytes.Repeat([]byte{0xA5}, 512)...)
	return tr
}

// run calls fold on a copy of the arena, and returns that copy.
func (tr *trial) run(fold func(Spec, [][]byte, []Source, int)) []byte {
	arena := aligned(len(tr.arena))
	copy(arena, tr.arena)
	var dsts [][]byte
	var srcs []Source
	for _, s := range tr.dsts {
		dsts = append(dsts, arena[s.from:s.to])
	}
	for _, s := range tr.srcs {
		srcs = append(srcs, Source{arena[s.from:s.to], s.wide})
	}
	fold(tr.spec, dsts, srcs, tr.n)
	return arena
}

func (tr *trial) check(t *testing.T) {
	t.Helper()
	if got, want := tr.run(Fold), tr.run(foldGo); !bytes.Equal(got, want) {
		t.Fatalf("%+v, %d elements, from %v into %v: %s", tr.spec, tr.n, tr.srcs, tr.dsts, difference(got, want))
	}
}

func aligned(size int) []byte {
	b := make([]byte, size+cacheLine)
	return b[toLine(b):][:size]
}
