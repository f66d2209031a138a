package reduce

import (
	"math/rand/v2"
	"testing"

	"github.com/tutti/tutti/internal/elem"
)

const page = 4 << 10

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
