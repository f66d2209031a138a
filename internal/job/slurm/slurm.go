// Package slurm reads Slurm's lists of nodes, and finds the addresses of nodes.
package slurm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
)

// maxNodes is Slurm's own limit on a cluster.
const maxNodes = 1 << 16

// Nodes expands a list such as "rack[1-2]-n[007-012,20],login".
func Nodes(list string) (nodes []string, err error) {
	// Compiled here, so that a program that is not under Slurm does not pay for them.
	const item = `(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+`
	if !regexp.MustCompile(`^` + item + `(?:,` + item + `)*$`).MatchString(list) {
		return nil, errors.New("this is not a list of nodes such as gpu[01-04,7],login")
	}
	for _, pattern := range regexp.MustCompile(item).FindAllString(list, -1) {
		nodes = expand(nodes, pattern)
	}
	if len(nodes) > maxNodes {
		return nil, fmt.Errorf("this list has over %d nodes", maxNodes)
	}
	return nodes, nil
}

// expand appends the nodes that one item of such a list stands for, until there are too many.
func expand(nodes []string, pattern string) []string {
	before, rest, ranged := strings.Cut(pattern, "[")
	if !ranged {
		return append(nodes, pattern)
	}
	ranges, after, _ := strings.Cut(rest, "]")
	for span := range strings.SplitSeq(ranges, ",") {
		low, high, _ := strings.Cut(span, "-")
		first, _ := strconv.ParseUint(low, 10, 63)
		last, _ := strconv.ParseUint(high, 10, 63)
		for i := first; i <= max(first, last) && len(nodes) <= maxNodes; i++ {
			nodes = expand(nodes, fmt.Sprintf("%s%0*d%s", before, len(low), i, after))
		}
	}
	return nodes
}

// Counts expands a list such as "4(x2),3", which has a number for each of so many nodes.
func Counts(list string, nodes int) (counts []int, err error) {
	for item := range strings.SplitSeq(list, ",") {
		number, times, repeated := strings.Cut(strings.TrimSuffix(item, ")"), "(x")
		if !repeated {
			times = "1"
		}
		count, badCount := strconv.ParseUint(number, 10, 31)
		n, badTimes := strconv.ParseUint(times, 10, 17)
		if badCount != nil || badTimes != nil {
			return nil, errors.New("this is not a list of counts such as 4(x2),3")
		}
		for ; n > 0 && len(counts) <= nodes; n-- {
			counts = append(counts, int(count))
		}
	}
	if len(counts) != nodes {
		return nil, fmt.Errorf("this does not have a count for each of %d nodes", nodes)
	}
	return counts, nil
}

// Addresses returns what to dial for each node. That is its name where the first and the last resolve. A cluster whose
// names are Slurm's alone, as in a cloud, has addresses that only the controller knows.
func Addresses(ctx context.Context, nodes []string) ([]string, error) {
	unknown := ""
	for _, node := range []string{nodes[len(nodes)-1], nodes[0]} {
		if _, err := net.DefaultResolver.LookupHost(ctx, node); err != nil {
			unknown = node
		}
	}
	if unknown == "" {
		return nodes, nil
	}
	table, err := exec.CommandContext(ctx, "sinfo", "--all", "--noheader", "--Node", "--format=%N %o").Output()
	if err != nil {
		return nil, fmt.Errorf("the name of Slurm's node %s does not resolve, and sinfo cannot give its address (%w)", unknown, err)
	}
	known := map[string]string{}
	for line := range strings.Lines(string(table)) {
		node, address, _ := strings.Cut(strings.TrimSpace(line), " ")
		known[node] = address
	}
	addresses := make([]string, len(nodes))
	for i, node := range nodes {
		if addresses[i] = known[node]; addresses[i] == "" {
			return nil, fmt.Errorf("the name of Slurm's node %s does not resolve, and sinfo does not list %s", unknown, node)
		}
	}
	return addresses, nil
}
