package shared

import (
	"cmp"
	"math/rand/v2"
	"testing"
)

func TestTheIndexAgreesWithAList(t *testing.T) {
	const places = 5000
	random := rand.New(rand.NewPCG(1, 1))
	var x *index
	var list [places]*Segment
	for _, share := range []int{90, 30, 100, 1, 50, 0} { // of the places that are taken, in percent
		before, listBefore := x, list
		for _, i := range random.Perm(places) {
			switch wanted := random.IntN(100) < share; {
			case wanted && list[i] == nil:
				list[i] = &Segment{start: uintptr(2 * i)}
				x = x.with(list[i])
			case !wanted && list[i] != nil:
				x, list[i] = x.without(list[i]), nil
			}
		}
		var last, lastBefore *Segment
		for addr := range uintptr(2 * places) {
			last, lastBefore = cmp.Or(list[addr/2], last), cmp.Or(listBefore[addr/2], lastBefore)
			if x.find(addr) != last || before.find(addr) != lastBefore {
				t.Fatalf("with %d%% taken, the index or the one before it is wrong at %d", share, addr)
			}
		}
	}
	if x != nil {
		t.Error("an index of nothing has nodes left")
	}
}
