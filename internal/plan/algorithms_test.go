package plan_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/verify"
)

var exhaustive = flag.Bool("exhaustive", false, "verify every number of ranks on every layout")

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("takes a second or more")
	}
}

// placements give the host of each rank.
var placements = []struct {
	name string
	host func(rank, n int) int
}{
	{"one host", func(rank, n int) int { return 7 }},
	{"a host each", func(rank, n int) int { return -rank }},
	{"four a host", func(rank, n int) int { return rank / 4 }},
	{"dealt to three hosts", func(rank, n int) int { return rank % 3 }},
	{"uneven hosts", func(rank, n int) int { return rank * rank / (n + 3) % 5 }},
}

func layout(n int, host func(rank, n int) int) *plan.Layout {
	hosts := make([]int, n)
	for rank := range hosts {
		hosts[rank] = host(rank, n)
	}
	return plan.NewLayout(hosts, plan.TCP)
}

func perHost(ranks int) func(rank, n int) int { return func(rank, _ int) int { return rank / ranks } }

func operations() []plan.Operation {
	var all []plan.Operation
	for op := plan.Barrier; op <= plan.Scatter; op++ {
		all = append(all, op)
	}
	return all
}

func reduces(op plan.Operation) bool {
	return op == plan.AllReduce || op == plan.Reduce || op == plan.ReduceScatter
}

// request returns an even call whose longer buffer has about so many bytes.
func request(op plan.Operation, t elem.Type, n, bytes int) plan.Request {
	r := plan.Request{Operation: op, Type: t, Count: bytes / t.Size()}
	if op == plan.Barrier {
		return plan.Request{Operation: op}
	}
	if op >= plan.ReduceScatter {
		r.Count = (r.Count + n - 1) / n
	}
	if reduces(op) {
		r.Op = elem.Sum
	}
	return r
}

// randomCall returns each rank's request in a call of about so many bytes.
func randomCall(random *rand.Rand, op plan.Operation, n, bytes int) []plan.Request {
	types := []elem.Type{elem.BFloat16, elem.BFloat16, elem.Float32, elem.Float8E4M3, elem.Int64}
	r := request(op, types[random.IntN(len(types))], n, bytes)
	if op == plan.Broadcast || op == plan.Reduce || op == plan.Gather || op == plan.Scatter {
		r.Root = random.IntN(n)
	}
	requests := slices.Repeat([]plan.Request{r}, n)
	if op >= plan.ReduceScatter && random.IntN(3) == 0 {
		makeUneven(random, requests)
	}
	for rank := range requests {
		r := &requests[rank]
		r.InPlace = random.IntN(2) == 0 && (op != plan.AllToAll || slices.Equal(r.Counts, r.RecvCounts))
	}
	return requests
}

func makeUneven(random *rand.Rand, requests []plan.Request) {
	n, mean, symmetric := len(requests), requests[0].Count, random.IntN(2) == 0
	counts := make([][]int, n)
	for from := range counts {
		for to := range n {
			count := random.IntN(2*mean+1) * min(random.IntN(4), 1)
			if symmetric && to < from {
				count = counts[to][from]
			}
			counts[from] = append(counts[from], count)
		}
	}
	for rank := range requests {
		r := &requests[rank]
		r.Uneven, r.Count, r.Counts = true, 0, counts[0]
		switch {
		case r.Operation == plan.AllToAll:
			r.Counts = counts[rank]
			for _, row := range counts {
				r.RecvCounts = append(r.RecvCounts, row[rank])
			}
		case r.Operation >= plan.Gather && rank != r.Root:
			r.Count, r.Counts = counts[0][rank], nil
		}
	}
}

func buildAll(requests []plan.Request, l *plan.Layout, p plan.Policy) []*plan.Plan {
	plans := make([]*plan.Plan, len(requests))
	for rank, r := range requests {
		plans[rank] = plan.Build(r, l, rank, p)
	}
	return plans
}

// mostScratch is what any plan may take, at any size.
const mostScratch = 6 << 20

// verifyEach verifies each algorithm that applies to a call, and counts those that it has seen.
func verifyEach(t *testing.T, requests []plan.Request, l *plan.Layout, seen map[string]int) {
	t.Helper()
	r := requests[0]
	reproducible := plan.Estimates(r, l, plan.Policy{Reproducible: true})
	for _, e := range plan.Estimates(r, l, plan.Policy{}) {
		plans := buildAll(requests, l, plan.Policy{Force: e.Algorithm})
		ordered := r.Type.Float() && slices.Contains(reproducible, e)
		if err := verify.Plans(requests, plans, ordered); err != nil {
			t.Fatalf("%s on %d ranks and %d hosts, %+v: %v", e.Algorithm, l.Ranks(), l.Hosts(), r, err)
		}
		for rank, p := range plans {
			if p.Algorithm != e.Algorithm || p.Scratch > mostScratch {
				t.Fatalf("%s, %+v: rank %d of %d runs %s with %d bytes of scratch", e.Algorithm, r, rank, l.Ranks(), p.Algorithm, p.Scratch)
			}
		}
		seen[fmt.Sprint(r.Operation, " ", e.Algorithm)]++
	}
}

func TestEveryAlgorithmVerifiesOn1To64Ranks(t *testing.T) {
	random, seen := rand.New(rand.NewPCG(1, 2)), map[string]int{}
	for n := 1; n <= 64; n++ {
		if testing.Short() && n > 8 {
			break
		}
		hosts := placements
		if n > 16 && !*exhaustive { // the work grows with n², so these take turns at the harder layouts
			hosts = hosts[2+n%3:][:1]
		}
		for _, placement := range hosts {
			l := layout(n, placement.host)
			for _, op := range operations() {
				bytes := []int{0, 8, 24 * n, 1000 * n}[random.IntN(4)]
				verifyEach(t, randomCall(random, op, n, bytes), l, seen)
			}
		}
	}
	if want := 52; len(seen) != want {
		t.Errorf("verified %d pairs of an operation and an algorithm, want %d: %v", len(seen), want, seen)
	}
}

// Long messages have many pieces under way, which share scratch memory and take turns at leading.
func TestPipelinesVerify(t *testing.T) {
	skipIfShort(t)
	random := rand.New(rand.NewPCG(3, 4))
	for _, n := range []int{2, 3, 4, 5, 7, 8, 12, 19} {
		for _, placement := range placements {
			l := layout(n, placement.host)
			for _, op := range operations() {
				for _, bytes := range []int{random.IntN(1 << 20), 1<<20 + random.IntN(8<<20)} {
					verifyEach(t, randomCall(random, op, n, bytes), l, map[string]int{})
				}
			}
		}
	}
}
