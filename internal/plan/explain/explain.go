// Package explain shows people how a collective would run: as a table of the algorithms, as one
// rank's steps, and as a picture.
package explain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/plan/simulate"
	"github.com/tutti/tutti/internal/plan/verify"
)

// The limits of a question.
const (
	maxRanks         = 16384
	maxVerifiedRanks = 256
	maxBytes         = 16 << 30
)

// A Question is a call as a person describes it. Names may differ in case and underscores.
type Question struct {
	Operation string
	Ranks     int
	Hosts     int // each has consecutive ranks, and their numbers differ by at most one
	Bytes     int // of the longer buffer
	Type, Op  string
	Root      int
	Network   string
	Algorithm string // empty for the cost model's choice

	InPlace, Reproducible, Oversubscribed bool
}

// A Call is a Question that makes sense.
type Call struct {
	job     simulate.Job // one plan's worth
	network string
	bytes   int // of the longer buffer, in whole elements
}

// Call checks q.
func (q Question) Call() (*Call, error) {
	switch {
	case q.Ranks < 1 || q.Ranks > maxRanks:
		return nil, fmt.Errorf("-n is %d, but must be from 1 to %d", q.Ranks, maxRanks)
	case q.Hosts < 1 || q.Hosts > q.Ranks:
		return nil, fmt.Errorf("--hosts is %d, but must be from 1 to the number of ranks, %d", q.Hosts, q.Ranks)
	case q.Root < 0 || q.Root >= q.Ranks:
		return nil, fmt.Errorf("--root is %d, but must be from 0 to %d", q.Root, q.Ranks-1)
	}
	operation, err1 := pick("operation", q.Operation, plan.Barrier, plan.Scatter, OperationName)
	t, err2 := pick("type", q.Type, elem.Int8, elem.LastType, elem.Type.String)
	op, err3 := pick("reduction", q.Op, elem.Sum, elem.Avg, elem.Op.String)
	network, err4 := pick("transport", q.Network, plan.TCP, plan.RDMA, plan.Network.String)
	force, err5 := plan.ParseAlgorithm(q.Algorithm)
	if err := cmp.Or(err1, err2, err3, err4, err5); err != nil {
		return nil, err
	}
	hosts := make([]int, q.Ranks)
	for rank := range hosts {
		hosts[rank] = rank * q.Hosts / q.Ranks
	}
	c := &Call{network: network.String(), job: simulate.Job{
		Layout: plan.NewLayout(hosts, network),
		Policy: plan.Policy{Reproducible: q.Reproducible, Force: force, Oversubscribed: q.Oversubscribed},
	}}
	c.job.Request, c.bytes = q.request(operation, t, op)
	if r := c.job.Request; r.Op != 0 && !r.Op.Takes(t) {
		return nil, fmt.Errorf("%v is not defined on %v; choose another type or reduction", op, t)
	}
	if !sliced(operation) && c.bytes > maxBytes+q.Ranks*t.Size() {
		return nil, fmt.Errorf("%v is one plan at any size, and is simulated up to %s; lower --bytes", operation, size(maxBytes))
	}
	return c, c.checkForced()
}

// request returns the first plan's request, and the bytes of the whole call, rounded up to elements.
func (q Question) request(operation plan.Operation, t elem.Type, op elem.Op) (r plan.Request, bytes int) {
	if operation == plan.Barrier {
		return plan.Request{Operation: operation}, 0
	}
	r = plan.Request{Operation: operation, Type: t, Root: q.Root, InPlace: q.InPlace}
	if operation == plan.AllReduce || operation == plan.Reduce || operation == plan.ReduceScatter {
		r.Op = op
	}
	if sliced(operation) {
		count := (q.Bytes + t.Size() - 1) / t.Size()
		r.Count = min(count, plan.Slice/t.Size())
		return r, count * t.Size()
	}
	row := q.Ranks * t.Size()
	r.Count = (q.Bytes + row - 1) / row
	return r, r.Count * row
}

// sliced reports whether the engine runs a long call of o as several plans.
func sliced(o plan.Operation) bool {
	return o == plan.Broadcast || o == plan.AllReduce || o == plan.Reduce
}

func (c *Call) checkForced() error {
	var good []string
	for _, e := range c.estimates() {
		good = append(good, string(e.Algorithm))
	}
	if force := c.job.Policy.Force; force != "" && !slices.Contains(good, string(force)) {
		return fmt.Errorf("%s does not apply to this call; use one of %s", force, strings.Join(good, ", "))
	}
	return nil
}

// estimates returns the algorithms that apply, the fastest first.
func (c *Call) estimates() []plan.Estimate {
	all := plan.Estimates(c.job.Request, c.job.Layout, c.job.Policy)
	slices.SortStableFunc(all, func(a, b plan.Estimate) int { return cmp.Compare(a.Time, b.Time) })
	return all
}

func (c *Call) build(rank int) *plan.Plan {
	return plan.Build(c.job.Request, c.job.Layout, rank, c.job.Policy)
}

// Verify proves the chosen plans correct.
func (c *Call) Verify() error {
	n, r := c.job.Layout.Ranks(), c.job.Request
	if n > maxVerifiedRanks {
		return fmt.Errorf("--verify takes at most %d ranks", maxVerifiedRanks)
	}
	if len(c.build(0).Steps)*n > simulate.DefaultBudget/16 {
		return errors.New("these plans have too many steps to verify; lower --bytes")
	}
	plans := make([]*plan.Plan, n)
	for rank := range plans {
		plans[rank] = c.build(rank)
	}
	ordered := c.job.Policy.Reproducible && r.Type.Float() && r.Op != elem.Min && r.Op != elem.Max
	return verify.Plans(slices.Repeat([]plan.Request{r}, n), plans, ordered)
}

// String describes the call in a line.
func (c *Call) String() string {
	r, l := c.job.Request, c.job.Layout
	what := r.Operation.String()
	switch {
	case r.Op != 0:
		what += fmt.Sprintf(" (%v) of %s of %v", r.Op, size(c.bytes), r.Type)
	case r.Operation != plan.Barrier:
		what += fmt.Sprintf(" of %s of %v", size(c.bytes), r.Type)
	}
	switch {
	case l.Ranks() == 1:
		return what + " on 1 rank"
	case l.Hosts() == 1:
		return fmt.Sprintf("%s on %d ranks of one host", what, l.Ranks())
	}
	return fmt.Sprintf("%s on %d ranks of %d hosts, over %s", what, l.Ranks(), l.Hosts(), c.network)
}

// OperationName returns an operation's name in nccl-tests and in tutti bench.
func OperationName(o plan.Operation) string {
	switch o {
	case plan.AllReduce:
		return "all_reduce"
	case plan.ReduceScatter:
		return "reduce_scatter"
	case plan.AllGather:
		return "all_gather"
	}
	return strings.ToLower(o.String())
}

// pick returns the value from first to last that has the given name.
func pick[T ~uint8](what, given string, first, last T, name func(T) string) (T, error) {
	plain := strings.NewReplacer("_", "", "-", "", " ", "")
	var good []string
	for value := first; value <= last; value++ {
		if strings.EqualFold(plain.Replace(given), plain.Replace(name(value))) {
			return value, nil
		}
		good = append(good, strings.ToLower(name(value)))
	}
	return 0, fmt.Errorf("unknown %s %q; use one of %s", what, given, strings.Join(good, ", "))
}
