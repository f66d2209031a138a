package simulate

import (
	"errors"
	"testing"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

func job(op plan.Operation, a plan.Algorithm, hosts, perHost, count int) Job {
	placement := make([]int, hosts*perHost)
	for rank := range placement {
		placement[rank] = rank / perHost
	}
	r := plan.Request{Operation: op, Type: elem.Float32, Count: count}
	if op == plan.AllReduce {
		r.Op = elem.Sum
	}
	return Job{Request: r, Layout: plan.NewLayout(placement, plan.TCP), Policy: plan.Policy{Force: a}}
}

func run(t *testing.T, j Job) Result {
	t.Helper()
	r, err := Run(j)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestMessagesQueueAtTheReceiversPort(t *testing.T) {
	const senders, bytes = 5, 1 << 20
	j := job(plan.Gather, plan.OneShot, senders+1, 1, bytes/4)
	_, link := j.Layout.Links(false)
	want := link.Message + senders*bytes*link.Wire + link.Latency + link.Message
	if r := run(t, j); r.Time != want.Duration() || r.Wire != senders*bytes || r.Sent != bytes || r.Peers != senders {
		t.Errorf("got %+v, want %v", r, want.Duration())
	}
}

func TestDependentHopsAddUp(t *testing.T) {
	j := job(plan.Barrier, plan.Dissemination, 1, 1024, 0)
	link, _ := j.Layout.Links(false)
	want := 10 * (link.Latency + 2*link.Message)
	if r := run(t, j); r.Time != want.Duration() || r.Wire != 0 || r.Steps != 20 {
		t.Errorf("got %+v, want %v", r, want.Duration())
	}
}

func TestOneHostStandsForAllWhereTheyAreAlike(t *testing.T) {
	for _, j := range []Job{
		job(plan.AllReduce, plan.Ring, 12, 1, 12<<14),
		job(plan.AllReduce, plan.Ring.TwoLevel(), 12, 4, 12<<17),
		job(plan.AllReduce, plan.HalvingDoubling, 16, 2, 1<<20),
		job(plan.AllToAll, plan.OneShot, 16, 2, 1000),
		job(plan.AllToAll, plan.Bruck, 11, 3, 10),
	} {
		full := run(t, j)
		j.Budget = full.Steps * j.Layout.Ranks() / 2
		one := run(t, j)
		if !one.Symmetric || full.Symmetric || (one.Time-full.Time).Abs() > full.Time/20 || one.Wire != full.Wire {
			t.Errorf("one host gives %+v, and all give %+v", one, full)
		}
	}
}

func TestNoHostStandsForTheOthersInATree(t *testing.T) {
	j := job(plan.AllReduce, plan.Tree, 64, 1, 1<<20)
	j.Budget = 2000
	if r, err := Run(j); !errors.Is(err, ErrTooLarge) {
		t.Errorf("got %+v, %v; want %v", r, err, ErrTooLarge)
	}
}

func TestSixteenThousandRanks(t *testing.T) {
	if testing.Short() {
		t.Skip("takes seconds")
	}
	const bytes = 1 << 20
	r := run(t, job(plan.AllReduce, "", 2048, 8, bytes/4))
	if least := 2 * bytes * 2047 / 2048; r.Symmetric || r.Wire < least || r.Wire > 2*bytes {
		t.Errorf("got %+v, want all ranks played, and about %d bytes on a link", r, least)
	}
}
