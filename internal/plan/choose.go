package plan

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A Policy is what steers the choice besides the call and the layout. All ranks have the same.
type Policy struct {
	Reproducible   bool      // reduce in rank order
	Force          Algorithm // use this one wherever it applies
	Oversubscribed bool      // ranks outnumber cores; this never changes the bits of a result
}

// Algorithms returns the names of all algorithms, sorted.
func Algorithms() []Algorithm {
	var names []Algorithm
	for _, list := range methods {
		for _, m := range list {
			names = append(names, m.name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// ParseAlgorithm returns the algorithm of that name. The empty name forces none.
func ParseAlgorithm(s string) (Algorithm, error) {
	name := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(s)), "_", "-")
	var good []string
	for _, a := range Algorithms() {
		good = append(good, string(a))
	}
	if name != "" && !slices.Contains(good, name) {
		return "", fmt.Errorf("unknown algorithm %q; use one of %s", s, strings.Join(good, ", "))
	}
	return Algorithm(name), nil
}

// Build returns rank's part of r. All ranks choose the same algorithm.
func Build(r Request, l *Layout, rank int, p Policy) *Plan {
	b := builders.Get().(*builder)
	defer b.recycle()
	c := &b.ownCall
	c.set(r, l)
	m := c.choose(p)
	b.begin(c.shape(m), rank)
	m.build(b)
	return b.finish(m.name)
}

// An Estimate is the time that the cost model predicts for an algorithm.
type Estimate struct {
	Algorithm Algorithm
	Time      time.Duration
}

// Estimates returns the algorithms that p could force for r.
func Estimates(r Request, l *Layout, p Policy) []Estimate {
	c := new(call)
	c.set(r, l)
	if c.n == 1 {
		return []Estimate{{Algorithm: single.name}}
	}
	var estimates []Estimate
	for i := range methods[r.Operation] {
		if m := &methods[r.Operation][i]; c.allows(m, p) {
			estimates = append(estimates, Estimate{m.name, c.predict(m, conditions{l.network, p.Oversubscribed}).Duration()})
		}
	}
	return estimates
}

var single = &method{name: OneShot, build: alone}

// fusedRanks is the most ranks of one host whose reductions are always direct. The cost model
// cannot know whether the engine will fuse a call, and only those can be fused.
const fusedRanks = 16

func (c *call) choose(p Policy) *method {
	if c.n == 1 {
		return single
	}
	if forced := c.cheapest(p, reference, func(m *method) bool { return m.name == p.Force }); forced != nil {
		return forced
	}
	actual := conditions{c.layout.network, p.Oversubscribed}
	if c.Op != 0 && c.layout.Hosts() == 1 && c.n <= fusedRanks {
		return c.cheapest(p, actual, func(m *method) bool { return m.name == OneShot || m.name == TwoShot })
	}
	anyMethod := func(*method) bool { return true }
	if actual == reference || !c.orderMatters() {
		return c.cheapest(p, actual, anyMethod)
	}
	// The bits must not depend on the number of cores, nor on which network works.
	usual := c.cheapest(p, reference, anyMethod)
	return c.cheapest(p, actual, func(m *method) bool { return m == usual || m.ordered && usual.ordered })
}

// cheapest returns the fastest of the wanted methods that p allows, or nil.
func (c *call) cheapest(p Policy, under conditions, wanted func(*method) bool) *method {
	var room [16]*method
	candidates := room[:0]
	for i := range methods[c.Operation] {
		if m := &methods[c.Operation][i]; wanted(m) && c.allows(m, p) {
			candidates = append(candidates, m)
		}
	}
	if len(candidates) == 1 {
		return candidates[0]
	}
	var best *method
	var least Picoseconds
	for _, m := range candidates {
		if cost := c.predict(m, under); best == nil || cost < least {
			best, least = m, cost
		}
	}
	return best
}

func (c *call) allows(m *method, p Policy) bool {
	s := c.shape(m)
	switch {
	case p.Reproducible && c.orderMatters() && !m.ordered:
		return false
	case m.teams.joinsRanks() && (s.count() == 1 || s.largest == 1):
		return false
	default:
		return m.fits == nil || m.fits(s)
	}
}

func (c *call) shape(m *method) shape { return shape{c, &c.layout.teams[m.teams]} }

func (c *call) predict(m *method, under conditions) Picoseconds {
	s := c.shape(m)
	return s.predict(m.load(s), under)
}
