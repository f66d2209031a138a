//go:build linux

package main

import (
	"fmt"

	"github.com/tutti/tutti/internal/bench"
)

// costs lists what has tables of its own.
var costs = []struct {
	name    string
	measure func(*run) error
}{{"callers", (*run).callers}, {"torch", (*run).torch}, {"recovery", (*run).recovery}, {"kv", (*run).kv}, {"scaling", (*run).scaling}, {"idle", (*run).idle}, {"memory", (*run).memory}}

// once starts a peer for one order.
func (r *run) once(p *peer, ranks int, o order) (bench.Batch, error) {
	t, err := r.start(p, ranks, r.cpusFor(ranks, 0))
	if err != nil {
		return bench.Batch{}, err
	}
	defer t.stop()
	return t.batch(o)
}

func (r *run) idle() error {
	const limit = 2 // percent
	rows := [][]string{{"transport", "share of a core", "limit"}}
	for _, c := range []column{{"shared memory", []*peer{tuttiGo}}, {"TCP", []*peer{tuttiTCP}}} {
		b, err := r.once(c.peers[0], 2, order{operation: orderIdle})
		if err != nil {
			return err
		}
		percent := 100 * b.Timed.Seconds() / b.Wall.Seconds()
		rows = append(rows, []string{c.name, r.judge(fmt.Sprintf("%.2f%%", percent), percent < limit), fmt.Sprintf("%d%%", limit)})
	}
	r.printTable(fmt.Sprintf("A rank that waits %v for a late peer", lateness), rows)
	return nil
}

func (r *run) memory() error {
	const limit = 64 * bench.MiB
	rows := [][]string{{"all-reduce in place", "peak beyond the buffer", "limit"}}
	for _, size := range r.sizesOr(64*bench.MiB, 640*bench.MiB) {
		b, err := r.once(tuttiGo, 8, order{operation: orderMemory, size: size, calls: 1})
		if err != nil {
			return err
		}
		held := bench.Size(b.Timed)
		rows = append(rows, []string{size.String(), r.judge(fmt.Sprintf("%.1f MiB", float64(held)/float64(bench.MiB)), held < limit), limit.String()})
	}
	r.printTable("Resident memory of the largest of 8 ranks", rows)
	return nil
}
