package verify_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/verify"
)

const ranks = 4

var (
	allReduce = plan.Request{Operation: plan.AllReduce, Type: elem.BFloat16, Op: elem.Avg, Count: 128}
	inPlace   = plan.Request{Operation: plan.AllReduce, Type: elem.Float32, Op: elem.Sum, Count: 128, InPlace: true}
	allGather = plan.Request{Operation: plan.AllGather, Type: elem.Int32, Count: 16}
	barrier   = plan.Request{Operation: plan.Barrier}
)

func build(r plan.Request, a plan.Algorithm) []*plan.Plan {
	layout := plan.NewLayout([]int{0, 0, 1, 1}, plan.TCP)
	plans := make([]*plan.Plan, ranks)
	for rank := range plans {
		plans[rank] = plan.Build(r, layout, rank, plan.Policy{Force: a})
	}
	return plans
}

func check(r plan.Request, plans []*plan.Plan, ordered bool) error {
	return verify.Plans(slices.Repeat([]plan.Request{r}, ranks), plans, ordered)
}

// nth returns the n-th step of a kind, counted from the end if n is negative.
func nth(p *plan.Plan, kind plan.Kind, n int) *plan.Step {
	var found []*plan.Step
	for i := range p.Steps {
		if p.Steps[i].Kind == kind {
			found = append(found, &p.Steps[i])
		}
	}
	return found[(n+len(found))%len(found)]
}

func drop(p *plan.Plan, step int) {
	p.Steps = slices.Delete(p.Steps, step, step+1)
	for i := range p.Steps {
		if p.Steps[i].After > step {
			p.Steps[i].After--
		}
	}
}

func TestBrokenPlansAreRejected(t *testing.T) {
	own := plan.Operand{Peer: plan.Local, Place: plan.Place{Space: plan.Src}}
	for _, c := range []struct {
		name      string
		request   plan.Request
		algorithm plan.Algorithm
		ordered   bool
		spoil     func(p []*plan.Plan)
		want      string
	}{
		{"a dropped send", allReduce, plan.Ring, false, func(p []*plan.Plan) { drop(p[1], 0) }, "rank 1 sends"},
		{"a dropped receive", allGather, plan.OneShot, false, func(p []*plan.Plan) { drop(p[1], 3) }, "never receives"},
		{"a dropped copy", allGather, plan.OneShot, false, func(p []*plan.Plan) { drop(p[2], 6) }, "never written"},
		{"a double count", allReduce, plan.OneShot, false, func(p []*plan.Plan) {
			fold := nth(p[2], plan.Fold, 0)
			fold.Operands = append(fold.Operands, own)
		}, "counts rank 2 twice"},
		{"a missing contribution", allReduce, plan.OneShot, false, func(p []*plan.Plan) {
			fold := nth(p[0], plan.Fold, 0)
			fold.Operands = fold.Operands[1:]
		}, "lacks rank 0"},
		{"a cycle of receives", allGather, plan.Ring, false, func(p []*plan.Plan) {
			for _, p := range p {
				p.Steps[0], p.Steps[1] = p.Steps[1], p.Steps[0]
				p.Steps[1].After = 1
			}
		}, "deadlock"},
		{"a cycle of sends, which only buffering would break", allGather, plan.Ring, false, func(p []*plan.Plan) {
			for _, p := range p {
				p.Steps[1].After = 1
			}
		}, "deadlock"},
		{"a step that does not wait for its input", allReduce, plan.TwoShot, false, func(p []*plan.Plan) {
			nth(p[3], plan.Send, 3).After = 0
		}, "races with step 3"},
		{"a fold over what is being sent", inPlace, plan.OneShot, false, func(p []*plan.Plan) {
			nth(p[0], plan.Fold, 0).Dst = plan.Place{Space: plan.Dst}
		}, "races"},
		{"an early rounding", allReduce, plan.Chain, false, func(p []*plan.Plan) {
			nth(p[1], plan.Fold, 0).Dst.Wide, nth(p[1], plan.Send, 0).Src.Wide = false, false
			nth(p[2], plan.Fold, 0).Operands[0].Wide = false
		}, "rounds a partial result"},
		{"no final fold", inPlace, plan.Ring, false, func(p []*plan.Plan) { nth(p[1], plan.Fold, -1).Final = false }, "no final fold"},
		{"two final folds", allReduce, plan.OneShot, false, func(p []*plan.Plan) {
			again := *nth(p[0], plan.Fold, 0)
			again.After, again.Operands = len(p[0].Steps), []plan.Operand{{Peer: plan.Local, Place: again.Dst}}
			p[0].Steps = append(p[0].Steps, again)
		}, "final already"},
		{"an order of its own on one rank", allReduce, plan.RecursiveDoubling, false, func(p []*plan.Plan) {
			slices.Reverse(nth(p[3], plan.Fold, -1).Operands)
		}, "bits may differ"},
		{"another order than the ranks'", allReduce, plan.TwoShot, true, func(p []*plan.Plan) {
			slices.Reverse(nth(p[1], plan.Fold, 0).Operands)
		}, "not reduced in rank order"},
		{"a shifted operand", allReduce, plan.TwoShot, false, func(p []*plan.Plan) {
			nth(p[0], plan.Fold, 0).Operands[0].Offset += 2
		}, "combines element 1 with element 0"},
		{"swapped blocks", allGather, plan.OneShot, false, func(p []*plan.Plan) {
			a, b := nth(p[0], plan.Recv, 0), nth(p[0], plan.Recv, 1)
			a.Dst, b.Dst = b.Dst, a.Dst
		}, "wrong elements"},
		{"a write to the source", allReduce, plan.OneShot, false, func(p []*plan.Plan) {
			nth(p[0], plan.Fold, 0).Dst.Space = plan.Src
		}, "caller's input"},
		{"too little scratch memory", allReduce, plan.Ring, false, func(p []*plan.Plan) { p[2].Scratch-- }, "outside a buffer"},
		{"a barrier that passes on no news", barrier, plan.Dissemination, false, func(p []*plan.Plan) {
			for i := range p[2].Steps {
				p[2].Steps[i].After = 0
			}
		}, "may leave before"},
		{"no messages", plan.Request{Operation: plan.Broadcast, Type: elem.Int8}, plan.OneShot, false, func(p []*plan.Plan) {
			drop(p[0], 2)
			drop(p[3], 0)
		}, "no messages link rank 3"},
	} {
		t.Run(c.name, func(t *testing.T) {
			plans := build(c.request, c.algorithm)
			if err := check(c.request, plans, c.ordered); err != nil {
				t.Fatalf("before it was spoiled: %v", err)
			}
			c.spoil(plans)
			if err := check(c.request, plans, c.ordered); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}

func TestEveryStepIsMissed(t *testing.T) {
	layout := plan.NewLayout([]int{0, 0, 1, 1}, plan.TCP)
	for _, r := range []plan.Request{allReduce, inPlace, allGather, barrier} {
		for _, e := range plan.Estimates(r, layout, plan.Policy{}) {
			for rank, p := range build(r, e.Algorithm) {
				for step := range p.Steps {
					plans := build(r, e.Algorithm)
					if drop(plans[rank], step); check(r, plans, false) == nil {
						t.Errorf("%v by %s passes without step %d of rank %d", r.Operation, e.Algorithm, step, rank)
					}
				}
			}
		}
	}
}
