//go:build linux

package main

import (
	"slices"

	"github.com/tutti/tutti/internal/bench"
)

// A result holds what each peer took for one order: the microseconds of a call, run by run.
type result struct {
	order order
	times map[*peer][]float64
}

func (r *run) suite(s suite) error {
	orders := r.orders(s)
	if !selected(r.Ranks, s.ranks) || len(orders) == 0 {
		return nil
	}
	cpus := r.cpusFor(s.ranks, s.cores)
	results, err := r.measure(r.peers(s), s.ranks, cpus, orders)
	if err == nil {
		r.printSuite(s, len(cpus), results)
	}
	return err
}

// measure starts those of the peers that the flags let through, and times them at each order.
func (r *run) measure(peers []*peer, ranks int, cpus []int, orders []order) (results []result, err error) {
	var teams []*team
	defer func() {
		for _, t := range teams {
			t.stop()
		}
	}()
	for _, p := range peers {
		if r.wants(p) && slices.ContainsFunc(orders, p.takes) {
			t, err := r.start(p, ranks, cpus)
			if err != nil {
				return nil, err
			}
			teams = append(teams, t)
		}
	}
	for _, o := range orders {
		times, err := r.interleave(slices.DeleteFunc(slices.Clone(teams), func(t *team) bool { return !t.takes(o) }), o)
		if err != nil {
			return nil, err
		}
		results = append(results, result{o, times})
	}
	return results, nil
}

func (p *peer) takes(o order) bool { return p.only == nil || p.only(o) }

func (r *run) cpusFor(ranks, cores int) []int {
	if cores == 0 {
		cores = ranks
	}
	return r.CPUs[:min(cores, len(r.CPUs))]
}

// orders lists what the flags leave of a suite.
func (r *run) orders(s suite) (orders []order) {
	for _, operation := range s.operations {
		if !selected(r.Ops, operation) {
			continue
		}
		sizes, kinds := r.sizesOr(s.sizes...), slices.DeleteFunc([]data{unchanged, fresh}, func(d data) bool { return !selected(r.Data, dataNames[d]) })
		if operation == "barrier" {
			sizes, kinds = []bench.Size{0}, []data{unchanged}
		}
		if s.training {
			kinds = []data{training}
		}
		for _, size := range sizes {
			for _, kind := range kinds {
				orders = append(orders, order{operation: operation, size: size, data: kind})
			}
		}
	}
	return orders
}

// interleave lets the teams take turns, so that a machine whose speed drifts treats them alike.
func (r *run) interleave(teams []*team, o order) (map[*peer][]float64, error) {
	calls := map[*team]int{}
	for _, t := range teams {
		n, err := bench.Calibrate(r.Batch, func(n int) (bench.Batch, error) {
			o.calls = n
			return t.batch(o)
		})
		if err != nil {
			return nil, err
		}
		calls[t] = n
	}
	times := map[*peer][]float64{}
	for round := range r.Runs {
		for i := range teams {
			t := teams[(round+i)%len(teams)] // nobody is always first
			o.calls = calls[t]
			b, err := t.batch(o)
			if err != nil {
				return nil, err
			}
			times[t.peer] = append(times[t.peer], b.Microseconds(o.calls))
			if b.Wall < r.Batch*3/4 { // the machine was slower during calibration, and the warm-up would be too short
				calls[t] = int(float64(o.calls) * float64(r.Batch) / float64(max(b.Wall, 1)))
			}
		}
	}
	return times, nil
}
