package agent

import (
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
)

// A core lists its hardware threads, and a domain the cores of one NUMA node.
type (
	core   []int
	domain []core
)

// readTopology groups processors by what sys, the kernel's folder of them, says. Without it, each is a core.
func readTopology(sys fs.FS, processors []int) []domain {
	type position struct{ node, core int }
	domains := map[int]domain{}
	seen := map[string]position{} // by the list of a core's threads
	for _, id := range processors {
		siblings, err := fs.ReadFile(sys, fmt.Sprintf("cpu%d/topology/thread_siblings_list", id))
		at, known := seen[string(siblings)]
		if err != nil || !known {
			at.node = numaNode(sys, id)
			at.core = len(domains[at.node])
			domains[at.node] = append(domains[at.node], nil)
			seen[string(siblings)] = at
		}
		domains[at.node][at.core] = append(domains[at.node][at.core], id)
	}
	var sorted []domain
	for _, node := range slices.Sorted(maps.Keys(domains)) {
		sorted = append(sorted, domains[node])
	}
	return sorted
}

func numaNode(sys fs.FS, processor int) (node int) {
	if links, _ := fs.Glob(sys, fmt.Sprintf("cpu%d/node[0-9]*", processor)); len(links) > 0 {
		_, name, _ := strings.Cut(links[0], "/")
		_, _ = fmt.Sscanf(name, "node%d", &node)
	}
	return node
}

// divide returns the processors of each of n ranks. Neighbouring ranks get neighbouring shares. A rank stays within
// one NUMA node, unless that would leave some node without a rank, or give some rank less than half of its due.
func divide(domains []domain, n int) [][]int {
	all := slices.Concat(domains...)
	var shares [][]int
	cores := 0
	for _, d := range domains {
		cores += len(d)
		ranks := (2*n*cores+len(all))/(2*len(all)) - len(shares) // in proportion, rounded
		if ranks == 0 || 2*len(d)*n < ranks*len(all) {
			return divideCores(all, n)
		}
		shares = append(shares, divideCores(d, ranks)...)
	}
	return shares
}

// divideCores hands out whole cores while there are enough, then threads, and then puts equally many ranks on each
// thread. Where they cannot be equally many, all ranks share all threads, and the kernel evens them out.
func divideCores(cores []core, n int) [][]int {
	threads := slices.Concat(cores...)
	shares := make([][]int, n)
	for i := range shares {
		switch {
		case n <= len(cores):
			shares[i] = slices.Concat(cores[i*len(cores)/n : (i+1)*len(cores)/n]...)
		case n <= len(threads):
			shares[i] = threads[i*len(threads)/n : (i+1)*len(threads)/n]
		case n%len(threads) == 0:
			shares[i] = []int{threads[i*len(threads)/n]}
		default:
			shares[i] = threads
		}
	}
	return shares
}
