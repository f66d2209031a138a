package plan_test

import (
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/simulate"
	"github.com/tutti/tutti/internal/plan/verify"
)

func simulated(t *testing.T, r plan.Request, l *plan.Layout, p plan.Policy) simulate.Result {
	t.Helper()
	result, err := simulate.Run(simulate.Job{Request: r, Layout: l, Policy: p})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// The closed formulas that choose must agree with the real plans, played at the same prices.
func TestChoiceIsNearTheBestSimulated(t *testing.T) {
	skipIfShort(t)
	for _, shape := range []struct{ n, perHost int }{{4, 1}, {8, 2}, {13, 1}, {24, 8}, {32, 1}, {32, 32}} {
		l := layout(shape.n, perHost(shape.perHost))
		for _, op := range operations() {
			for _, bytes := range []int{1 << 8, 1 << 14, 1 << 18, 1 << 23} {
				r := request(op, elem.Float32, shape.n, bytes)
				chosen := simulated(t, r, l, plan.Policy{})
				for _, e := range plan.Estimates(r, l, plan.Policy{}) {
					if other := simulated(t, r, l, plan.Policy{Force: e.Algorithm}); chosen.Time > other.Time*3/2 {
						t.Errorf("%v of %d bytes on %+v: chose %s, %v, but %s takes %v",
							op, bytes, shape, chosen.Algorithm, chosen.Time, e.Algorithm, other.Time)
					}
				}
			}
		}
	}
}

func TestAllReduceNeedsLogarithmicallyManyConnections(t *testing.T) {
	skipIfShort(t)
	const n = 256
	l := layout(n, perHost(1))
	for bytes := 4; bytes <= plan.Slice; bytes *= 8 {
		for _, p := range []plan.Policy{{}, {Oversubscribed: true}, {Reproducible: true}} {
			got := simulated(t, request(plan.AllReduce, elem.BFloat16, n, bytes), l, p)
			if got.Peers > 2*bits.Len(n-1) {
				t.Errorf("%d bytes, %+v: %s has %d peers", bytes, p, got.Algorithm, got.Peers)
			}
		}
	}
}

func TestBarrierNeedsLogarithmicallyManyConnections(t *testing.T) {
	for _, n := range []int{2, 3, 4, 5, 8, 12, 16, 33, 64, 128, 300} {
		for _, placement := range placements {
			l := layout(n, placement.host)
			for _, p := range []plan.Policy{{}, {Oversubscribed: true}, {Force: plan.OneShot}, {Force: plan.Dissemination.TwoLevel()}} {
				for rank, built := range buildAll(slices.Repeat([]plan.Request{{Operation: plan.Barrier}}, n), l, p) {
					peers := map[int]bool{}
					for _, step := range built.Steps {
						peers[step.Peer] = true
					}
					if len(peers) > 2*bits.Len(uint(n-1)) {
						t.Fatalf("%d ranks, %s, %+v: in %s rank %d has %d peers", n, placement.name, p, built.Algorithm, rank, len(peers))
					}
				}
			}
		}
	}
}

func TestLongAllReduceKeepsEachLinkBusyWithTheLeastBytes(t *testing.T) {
	const hosts, bytes = 4, 16 << 20
	const least = 2 * bytes * (hosts - 1) / hosts
	for _, placement := range [][]int{
		{0, 1, 2, 3}, {0, 0, 1, 1, 2, 2, 3, 3}, {0, 1, 2, 3, 0, 1, 2, 3}, {3, 0, 0, 2, 1, 3, 2, 1}, {0, 1, 1, 2, 2, 2, 3, 1},
	} {
		for _, oversubscribed := range []bool{false, true} {
			l := plan.NewLayout(placement, plan.TCP)
			got := simulated(t, request(plan.AllReduce, elem.Float32, 0, bytes), l, plan.Policy{Oversubscribed: oversubscribed})
			_, link := l.Links(oversubscribed)
			busy := float64((least * link.Wire).Duration()) / float64(got.Time)
			if !strings.HasSuffix(string(got.Algorithm), string(plan.Ring)) || got.Wire != least || busy < 0.9 {
				t.Errorf("hosts %v: %s puts %d bytes on a link, which is %.0f%% busy; want a ring with %d",
					placement, got.Algorithm, got.Wire, 100*busy, least)
			}
		}
	}
}

func TestChoiceKeepsThePromises(t *testing.T) {
	skipIfShort(t)
	random := rand.New(rand.NewPCG(5, 6))
	for range 400 {
		n, op := 2+random.IntN(40), []plan.Operation{plan.AllReduce, plan.Reduce, plan.ReduceScatter}[random.IntN(3)]
		l := layout(n, placements[random.IntN(len(placements))].host)
		requests := randomCall(random, op, n, 1<<random.IntN(21))
		r := requests[0]
		if !r.Type.Float() {
			continue
		}
		force := plan.Algorithms()[random.IntN(len(plan.Algorithms()))]
		if err := verify.Plans(requests, buildAll(requests, l, plan.Policy{Reproducible: true, Force: force}), true); err != nil {
			t.Fatalf("reproducible, with %s forced, on %d ranks, %+v: %v", force, n, r, err)
		}
	}
}

func TestTheOrderOfASumDependsOnNeitherNetworkNorCores(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	check := func(hosts []int, requests []plan.Request) {
		usual := buildAll(requests, plan.NewLayout(hosts, plan.TCP), plan.Policy{})
		for _, c := range []struct {
			network        plan.Network
			oversubscribed bool
		}{{plan.RDMA, false}, {plan.RDMA, true}, {plan.TCP, true}} {
			other := buildAll(requests, plan.NewLayout(hosts, c.network), plan.Policy{Oversubscribed: c.oversubscribed})
			if reflect.DeepEqual(usual, other) {
				continue
			}
			if err := verify.SameOrder(requests, usual, other); err != nil {
				t.Fatalf("%+v on hosts %v, over %v, oversubscribed %t: %v", requests[0], hosts, c.network, c.oversubscribed, err)
			}
		}
	}
	check([]int{0, 1, 2, 3, 4, 5, 6, 7}, slices.Repeat([]plan.Request{request(plan.AllReduce, elem.Float32, 8, 1<<20)}, 8))
	sizes := []int{2, 3, 5, 8, 13, 16, 24, 40}
	if testing.Short() {
		sizes = sizes[:4]
	}
	for _, n := range sizes {
		for _, placement := range placements {
			hosts := make([]int, n)
			for rank := range hosts {
				hosts[rank] = placement.host(rank, n)
			}
			for _, op := range []plan.Operation{plan.AllReduce, plan.Reduce, plan.ReduceScatter} {
				for bytes := 16; bytes <= 4<<20; bytes *= 4 {
					if requests := randomCall(random, op, n, bytes+random.IntN(bytes)); requests[0].Type.Float() {
						check(hosts, requests)
					}
				}
			}
		}
	}
}

func TestOneHostReducesDirectly(t *testing.T) {
	for n := 2; n <= 16; n++ {
		l := layout(n, perHost(n))
		short := plan.Build(request(plan.AllReduce, elem.Float32, n, 8), l, 0, plan.Policy{}).Algorithm
		long := plan.Build(request(plan.AllReduce, elem.Float32, n, 1<<20), l, 0, plan.Policy{}).Algorithm
		if short != plan.OneShot || long != plan.TwoShot {
			t.Errorf("%d ranks: got %s and %s, want one-shot and two-shot", n, short, long)
		}
	}
}

// These are the choices that measured fastest; docs/performance.md has the figures.
func TestMeasuredChoices(t *testing.T) {
	for _, c := range []struct {
		op                plan.Operation
		n, perHost, bytes int
		oversubscribed    bool
		want              plan.Algorithm
	}{
		{plan.AllReduce, 2, 2, 4 << 10, false, plan.OneShot},
		{plan.AllReduce, 2, 2, 64 << 10, false, plan.TwoShot},
		{plan.AllReduce, 2, 1, 64 << 10, false, plan.OneShot},
		{plan.AllReduce, 2, 1, 1 << 20, false, plan.TwoShot},
		{plan.AllReduce, 8, 8, 256, true, plan.OneShot},
		{plan.AllReduce, 8, 8, 16 << 10, true, plan.TwoShot},
		{plan.Reduce, 2, 2, 16 << 10, false, plan.OneShot},
		{plan.Reduce, 2, 2, 16 << 20, false, plan.OneShot},
		{plan.AllGather, 2, 2, 16 << 20, false, plan.OneShot},
		{plan.AllGather, 4, 4, 16 << 20, true, plan.OneShot},
		{plan.Broadcast, 4, 4, 1 << 20, true, plan.OneShot},
		{plan.Reduce, 4, 4, 64 << 10, true, plan.OneShot},
		{plan.Reduce, 4, 4, 16 << 20, true, plan.TwoShot},
	} {
		got := plan.Build(request(c.op, elem.Float32, c.n, c.bytes), layout(c.n, perHost(c.perHost)), 0, plan.Policy{Oversubscribed: c.oversubscribed})
		if got.Algorithm != c.want {
			t.Errorf("%+v: got %s", c, got.Algorithm)
		}
	}
}

func TestHugeCallsKeepScratchAndOpenStepsBounded(t *testing.T) {
	skipIfShort(t)
	for _, shape := range []struct{ n, perHost int }{{2, 2}, {8, 8}, {9, 4}, {1000, 8}} {
		l := layout(shape.n, perHost(shape.perHost))
		for _, op := range operations() {
			r := request(op, elem.BFloat16, shape.n, 1<<30)
			if op < plan.ReduceScatter {
				r = request(op, elem.BFloat16, shape.n, plan.Slice)
			}
			r.InPlace = true
			for _, e := range plan.Estimates(r, l, plan.Policy{}) {
				for _, rank := range []int{0, shape.n / 2, shape.n - 1} {
					p, open := plan.Build(r, l, rank, plan.Policy{Force: e.Algorithm}), 0
					for i, step := range p.Steps {
						open = max(open, i+1-step.After)
					}
					if p.Scratch > mostScratch || open > 64 {
						t.Errorf("%v by %s, rank %d of %+v: %d bytes of scratch, %d open steps", op, e.Algorithm, rank, shape, p.Scratch, open)
					}
				}
			}
		}
	}
}

// Nobody sees both counts of a pair, so only the length of a message can reveal that they differ.
func TestUnevenCountsThatDifferByWholePiecesDifferInAMessage(t *testing.T) {
	l := layout(2, perHost(2))
	lengths := func(count int) (counts []int) {
		r := plan.Request{Operation: plan.AllToAll, Type: elem.Int8, Uneven: true, Counts: []int{0, count}, RecvCounts: []int{0, 0}}
		for _, step := range plan.Build(r, l, 0, plan.Policy{}).Steps {
			if step.Kind == plan.Send {
				counts = append(counts, step.Count)
			}
		}
		return counts
	}
	if short, long := lengths(4<<20), lengths(8<<20); slices.Equal(short, long[:len(short)]) {
		t.Errorf("the messages %v are the beginning of %v", short, long)
	}
}

func TestParseAlgorithm(t *testing.T) {
	for text, want := range map[string]plan.Algorithm{"": "", "ring": plan.Ring, " Two_Level_Tree\n": plan.Tree.TwoLevel()} {
		if got, err := plan.ParseAlgorithm(text); got != want || err != nil {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
	if _, err := plan.ParseAlgorithm("rink"); err == nil || !strings.Contains(err.Error(), `"rink"; use one of bruck, chain,`) {
		t.Errorf("got %v, want an error that lists the good names", err)
	}
}

// BenchmarkBuild plans one rank's part for 16,384 ranks. The aim is under 10 ms.
func BenchmarkBuild(b *testing.B) {
	const n = 16384
	for _, ranks := range []int{1, 8} {
		l := layout(n, perHost(ranks))
		for _, op := range operations() {
			for _, bytes := range []int{128 << 10, plan.Slice, 1 << 30} {
				if op < plan.ReduceScatter && bytes > plan.Slice || op == plan.Barrier && bytes == plan.Slice {
					continue
				}
				for _, reproducible := range []bool{false, true} {
					if reproducible && !reduces(op) {
						continue
					}
					r, p := request(op, elem.Float32, n, bytes), plan.Policy{Reproducible: reproducible}
					name := fmt.Sprintf("%v/%dK/%d_a_host/%s", op, bytes>>10, ranks, plan.Build(r, l, 0, p).Algorithm)
					b.Run(name, func(b *testing.B) {
						for b.Loop() {
							plan.Build(r, l, 0, p)
						}
					})
				}
			}
		}
	}
}

// unevenCall returns a rank's part in a short call with a count for each of n ranks.
func unevenCall(op plan.Operation, n int) plan.Request {
	r := request(op, elem.Float32, n, 0)
	r.Uneven = true
	for rank := range n {
		r.Counts = append(r.Counts, 100+rank)
	}
	if op == plan.AllToAll {
		r.RecvCounts = r.Counts
	}
	return r
}

func TestAShortPlanAllocatesOnlyWhatItKeeps(t *testing.T) {
	l := layout(8, perHost(8))
	for op := plan.ReduceScatter; op <= plan.Scatter; op++ {
		r, fewest := unevenCall(op, 8), math.Inf(1)
		for range 20 { // the race detector empties pools at random
			fewest = min(fewest, testing.AllocsPerRun(1, func() { plan.Build(r, l, 0, plan.Policy{}) }))
		}
		if fewest > 3 { // the plan, its steps and their operands
			t.Errorf("%v takes %v allocations", op, fewest)
		}
	}
}

// BenchmarkBuildUneven plans calls whose counts change too often for a cache.
func BenchmarkBuildUneven(b *testing.B) {
	for _, n := range []int{2, 8} {
		l := layout(n, perHost(n))
		for op := plan.ReduceScatter; op <= plan.Scatter; op++ {
			r := unevenCall(op, n)
			b.Run(fmt.Sprintf("%v/%d", op, n), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					plan.Build(r, l, 0, plan.Policy{})
				}
			})
		}
	}
}
