package status

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestStragglers(t *testing.T) {
	waits := func(calls uint64, waited time.Duration, ranks ...int) Rank {
		return Rank{Activity: Activity{"Recv", calls, waited, ranks}}
	}
	computes := func(calls uint64) Rank { return Rank{Activity: Activity{Calls: calls}} }
	for name, c := range map[string]struct {
		ranks []Rank
		want  []int
	}{
		"all compute":             {[]Rank{computes(3), computes(4)}, nil},
		"a short wait":            {[]Rank{waits(4, time.Millisecond, 1), computes(3)}, nil},
		"the end of a chain":      {[]Rank{waits(4, time.Minute, 1), waits(4, time.Minute, 2), computes(4)}, []int{2}},
		"behind another":          {[]Rank{waits(4, time.Minute, 1), computes(3), computes(3), computes(4)}, []int{1, 2}},
		"silent, and not the end": {[]Rank{waits(4, time.Minute, 2), {Silent: true}, {Gone: "exited"}}, []int{1}},
	} {
		job := Job{Ranks: c.ranks}
		for i := range job.Ranks {
			job.Ranks[i].Rank = i
		}
		job.markStragglers()
		var got []int
		for _, r := range job.Ranks {
			if r.Straggler {
				got = append(got, r.Rank)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: marked %v, want %v", name, got, c.want)
		}
	}
}

func FuzzFindServers(f *testing.F) {
	f.Add("0: 2 0 10000 0001 01 77 @tutti-status/0/12/AB\n0: 3 0 0 0001 03 78 @tutti-status/0/12/AB\n0: 2 0 0 0001 01 9 /run/x\n")
	f.Add(" @tutti-status/-1/x/")
	f.Fuzz(func(t *testing.T, sockets string) {
		seen := map[string]bool{}
		for _, s := range findServers(sockets) {
			if seen[s.name] || !strings.HasPrefix(s.name, prefix) || !strings.Contains(sockets, s.name) {
				t.Errorf("found %q in %q", s.name, sockets)
			}
			seen[s.name] = true
		}
	})
}
