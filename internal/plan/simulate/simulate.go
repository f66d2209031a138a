// Package simulate plays the plans of all ranks on a model of cores and network ports, to see what
// an algorithm takes at sizes that cannot be run.
//
// Each rank has one core, which pays for each message and byte at the cost model's prices. Each host
// has one port, which carries one message at a time in each direction. The network between the ports
// has no limit, and nor have the buffers of senders.
package simulate

import (
	"errors"
	"time"

	"github.com/tutti/tutti/internal/plan"
)

// A Job is a call that all ranks make alike, so it is not uneven.
type Job struct {
	Request plan.Request
	Layout  *plan.Layout
	Policy  plan.Policy

	// Budget is the most steps of all ranks together to hold in memory; zero is DefaultBudget.
	Budget int

	// Traced is the number of ranks, from rank 0 on, whose events the result lists.
	Traced int
}

// DefaultBudget takes about half a GiB, and some ten seconds.
const DefaultBudget = 24 << 20

// ErrTooLarge says that the plans have more steps than the budget allows.
var ErrTooLarge = errors.New("too many steps to simulate")

// A Result is what a job took. Each figure but Time is that of the rank or host with the most.
type Result struct {
	Algorithm plan.Algorithm
	Time      time.Duration

	Steps   int
	Peers   int
	Scratch int // bytes
	Sent    int // bytes, by a rank
	Wire    int // bytes, through a host's port in one direction

	// Symmetric says that the plans were over the budget, and that only those of the first host were
	// played, against copies of themselves.
	Symmetric bool

	Events []Event
}

// An Event is a step of a traced rank, or a message to or from one.
type Event struct {
	Kind       plan.Kind // Send stands for the whole way of a message
	Rank, Peer int
	Bytes      int
	Start, End plan.Picoseconds
}

// Run simulates j.
func Run(j Job) (Result, error) {
	if j.Budget == 0 {
		j.Budget = DefaultBudget
	}
	ranks := j.Layout.Ranks()
	each := j.sampleSteps()
	if each*ranks <= j.Budget {
		return j.play(ranks, nil)
	}
	var best Result
	if perHost, ok := j.hostsAlike(); ok && each*perHost <= j.Budget {
		// Under a symmetry that the plans lack, messages do not pair up, or come at the wrong time.
		for _, image := range symmetries(j.Layout.Hosts()) {
			if result, err := j.play(perHost, image); err == nil && (!best.Symmetric || result.Time < best.Time) {
				best = result
			}
		}
	}
	if !best.Symmetric {
		return best, ErrTooLarge
	}
	return best, nil
}

func (j Job) build(rank int) *plan.Plan { return plan.Build(j.Request, j.Layout, rank, j.Policy) }

// sampleSteps estimates the steps of the average rank.
func (j Job) sampleSteps() int {
	const samples, stride = 16, 7919 // a prime, so the samples fall on all places in a host
	total := 0
	for i := range samples {
		total += len(j.build((i + 1) * stride % j.Layout.Ranks()).Steps)
	}
	return total / samples
}

// hostsAlike reports whether the hosts hold equally many consecutive ranks, and a sample of them has
// about as many steps as the first.
func (j Job) hostsAlike() (perHost int, ok bool) {
	ranks, hosts := j.Layout.Ranks(), j.Layout.Hosts()
	perHost = ranks / hosts
	for rank := range ranks {
		if j.Layout.Host(rank) != rank/perHost {
			return 0, false
		}
	}
	steps := len(j.build(0).Steps)
	for _, host := range []int{hosts / 3, hosts / 2, hosts - 1} {
		if other := len(j.build(host * perHost).Steps); max(other-steps, steps-other) > steps/10 {
			return 0, false
		}
	}
	return perHost, true
}

// symmetries returns the ways in which hosts may be interchangeable. Each says where host 0 lands
// when another host is moved to its place: round a ring, or by swapping the two.
func symmetries(hosts int) []func(host int) int {
	return []func(int) int{
		func(host int) int { return (hosts - host) % hosts },
		func(host int) int { return host },
	}
}

// play simulates the first ranks. If there are more, image says who stands for them.
func (j Job) play(ranks int, image func(host int) int) (Result, error) {
	w := newWorld(j, ranks, image)
	for rank := range ranks {
		w.load(rank, j.build(rank))
	}
	if err := w.run(); err != nil {
		return Result{}, err
	}
	return w.result, nil
}
