package fault

import (
	"fmt"
	"strings"
)

// NameRanks writes ranks as "rank 3" or "ranks 1, 4-7", and cuts a long list short.
func NameRanks(ranks []int) string {
	const maxRuns = 16
	var runs []string
	for i := 0; i < len(ranks); {
		if len(runs) == maxRuns {
			runs[maxRuns-1] += fmt.Sprintf(" and %d more", len(ranks)-i)
			break
		}
		n := 1
		for i+n < len(ranks) && ranks[i+n] == ranks[i]+n {
			n++
		}
		if n < 4 {
			runs, n = append(runs, fmt.Sprint(ranks[i])), 1
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", ranks[i], ranks[i+n-1]))
		}
		i += n
	}
	if len(ranks) == 1 {
		return "rank " + runs[0]
	}
	return "ranks " + strings.Join(runs, ", ")
}
