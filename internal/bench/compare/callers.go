//go:build linux

package main

import (
	"fmt"

	"github.com/tutti/tutti/internal/bench"
)

// callerTables lists the ways to make one call. The others are set against the first.
var callerTables = []struct {
	title, operation string
	aim              float64 // the most microseconds that a caller may add; 0 for no aim
	callers          []column
}{
	{"All-reduce", "all_reduce", 2, []column{
		{"alone", []*peer{tuttiGo}},
		{"beside a waiting `Recv`", []*peer{tuttiPeer("tutti-recv", []string{"--beside-recv"})}},
		{"`Go(...).Wait()`", []*peer{tuttiPeer("tutti-go", []string{"--use-go"})}},
		{"with `TUTTI_METRICS`", []*peer{tuttiPeer("tutti-metrics", []string{"--metrics"})}},
		{"C, blocking", []*peer{tuttiC}},
		{"C, started and awaited", []*peer{tuttiCStarted}},
	}},
	{"Round trip", "pingpong", 0, []column{
		{"`Send` and `Recv`", []*peer{tuttiGo}},
		{"`Exchange`", []*peer{tuttiPeer("tutti-exchange", []string{"--use-exchange"})}},
		{"C, blocking", []*peer{tuttiC}},
		{"C, started and awaited", []*peer{tuttiCStarted}},
	}},
}

// callers times one small call for each kind of caller, with a core for each of two ranks.
func (r *run) callers() error {
	for _, t := range callerTables {
		var peers []*peer
		for _, c := range t.callers {
			peers = append(append(peers, c.peers...), r.baseline(c).peers...)
		}
		var orders []order
		for _, size := range r.sizesOr(8) {
			if selected(r.Ops, t.operation) {
				orders = append(orders, order{operation: t.operation, size: size})
			}
		}
		results, err := r.measure(peers, 2, r.cpusFor(2, 0), orders)
		if err != nil {
			return err
		}
		for _, res := range results {
			rows := [][]string{{"caller", "baseline", "tutti", "more", "aim"}}
			first := res.fastest(t.callers[0].peers)
			for i, c := range t.callers {
				times := res.fastest(c.peers)
				if times == nil {
					continue
				}
				more, aim := "", ""
				if i > 0 {
					added := bench.Median(times) - bench.Median(first)
					if more = fmt.Sprintf("%.2f", added); t.aim > 0 {
						more, aim = r.judge(more, added <= t.aim), fmt.Sprint(t.aim)
					}
				}
				rows = append(rows, []string{c.name, median(res.fastest(r.baseline(c).peers)), median(times), more, aim})
			}
			r.printTable(fmt.Sprintf("%s of %v, by caller (2 ranks on 2 cores)", t.title, res.order.size), rows)
		}
	}
	return nil
}
