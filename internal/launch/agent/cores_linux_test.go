package agent

import (
	"fmt"
	"slices"
	"testing"
	"testing/fstest"

	"pgregory.net/rapid"
)

// twoSockets has two NUMA nodes of two cores each, numbered as many servers do: sockets alternate, and the second
// threads of all cores come last.
func twoSockets() fstest.MapFS {
	sys := fstest.MapFS{}
	for id := range 8 {
		sys[fmt.Sprintf("cpu%d/node%d", id, id%2)] = new(fstest.MapFile)
		sys[fmt.Sprintf("cpu%d/topology/thread_siblings_list", id)] = &fstest.MapFile{Data: fmt.Appendf(nil, "%d,%d\n", id%4, id%4+4)}
	}
	return sys
}

func TestShares(t *testing.T) {
	all := []int{0, 1, 2, 3, 4, 5, 6, 7}
	for _, c := range []struct {
		sys        fstest.MapFS
		processors []int
		ranks      int
		want       string
	}{
		{twoSockets(), all, 1, "[[0 4 2 6 1 5 3 7]]"},
		{twoSockets(), all, 2, "[[0 4 2 6] [1 5 3 7]]"},
		{twoSockets(), all, 3, "[[0 4] [2 6] [1 5 3 7]]"},
		{twoSockets(), all, 8, "[[0] [4] [2] [6] [1] [5] [3] [7]]"},
		{twoSockets(), []int{1, 3, 5}, 2, "[[1 5] [3]]"},
		{nil, []int{0, 1}, 4, "[[0] [0] [1] [1]]"},
		{nil, []int{0, 1}, 3, "[[0 1] [0 1] [0 1]]"},
	} {
		if got := fmt.Sprint(divide(readTopology(c.sys, c.processors), c.ranks)); got != c.want {
			t.Errorf("%d ranks on %v: got %s, want %s", c.ranks, c.processors, got, c.want)
		}
	}
}

func TestEveryRankAndEveryCoreIsUsed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var domains []domain
		total := 0
		for _, cores := range rapid.SliceOfN(rapid.IntRange(1, 12), 1, 4).Draw(t, "cores") {
			var d domain
			for range cores {
				d, total = append(d, core{total}), total+1
			}
			domains = append(domains, d)
		}
		n := rapid.IntRange(1, 2*total).Draw(t, "ranks")
		shares := divide(domains, n)
		handedOut := slices.Concat(shares...)
		distinct := slices.Compact(slices.Sorted(slices.Values(handedOut)))
		if len(shares) != n || slices.ContainsFunc(shares, func(s []int) bool { return len(s) == 0 }) ||
			len(distinct) != total || n <= total && len(handedOut) != total {
			t.Fatalf("shares are %v", shares)
		}
	})
}
