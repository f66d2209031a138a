package machine

import (
	"cmp"
	"math"
	"slices"
)

// A Load is what a job asks of one rank's machine. Ranks of one machine may have different loads, as
// their affinity masks and cgroups may differ.
type Load struct {
	Oversubscribed    bool // this rank competes with others for too few processors, or is throttled
	Throttled         bool // by a quota of less than a core for each rank, which yielding spends as fast as working does
	AnyOversubscribed bool // some rank of the job is; the same on all ranks
	Ranks             int  // under this kernel
	CacheShare        int  // bytes of last-level cache for this rank
}

// LoadOf returns the load of rank me, given the profile of each rank of the job.
func LoadOf(profiles []Profile, me int) Load {
	hosts, place := map[uint64]host{}, 0
	for rank, p := range profiles {
		if rank == me {
			place = len(hosts[p.kernel])
		}
		hosts[p.kernel] = append(hosts[p.kernel], p)
	}
	own := hosts[profiles[me].kernel]
	l := Load{Throttled: own.throttled()[place], Ranks: len(own), CacheShare: own.share(profiles[me].cache)}
	l.Oversubscribed = l.Throttled || own.shortOfCPUs()[place]
	for _, h := range hosts {
		l.AnyOversubscribed = l.AnyOversubscribed || slices.Contains(h.throttled(), true) || slices.Contains(h.shortOfCPUs(), true)
	}
	return l
}

// A host is the ranks under one kernel.
type host []Profile

// throttled reports for each rank whether one of its cgroups allows less than a core for each rank in it.
func (h host) throttled() []bool {
	ranks := map[uint64]uint64{} // by cgroup
	for _, p := range h {
		for _, q := range p.quotas {
			ranks[q.cgroup]++
		}
	}
	throttled := make([]bool, len(h))
	for i, p := range h {
		throttled[i] = slices.ContainsFunc(p.quotas, func(q quota) bool { return 1000*ranks[q.cgroup] > q.millicores })
	}
	return throttled
}

// shortOfCPUs reports for each rank whether it is one of a set of ranks that outnumber the processors in
// their masks and contend for them. It gives each rank a processor, moving others aside where it can, as in
// Kuhn's bipartite matching. A search that fails has visited such a set.
func (h host) shortOfCPUs() []bool {
	width := 0
	for _, p := range h {
		width = max(width, 8*len(p.cpus))
	}
	const free = -1
	holder, short := slices.Repeat([]int{free}, width), make([]bool, len(h))
	var visited []int
	var assign func(rank int) bool
	assign = func(rank int) bool {
		short[rank], visited = true, append(visited, rank)
		for cpu := range h[rank].cpus.all() {
			if holder[cpu] == free {
				holder[cpu] = rank
				return true
			}
		}
		for cpu := range h[rank].cpus.all() {
			if !short[holder[cpu]] && assign(holder[cpu]) {
				holder[cpu] = rank
				return true
			}
		}
		return false
	}
	for rank := range h {
		if visited = visited[:0]; assign(rank) {
			for _, other := range visited {
				short[other] = false
			}
		}
	}
	return short
}

// share divides c among the ranks that run on its processors. A rank that may also run elsewhere counts in
// proportion.
func (h host) share(c cache) int {
	ranks := float64(len(h))
	if len(c.cpus) > 0 {
		ranks = 0
		for _, p := range h {
			ranks += float64(p.cpus.common(c.cpus)) / float64(max(p.cpus.count(), 1))
		}
	}
	const rounding = 1e-6
	return cmp.Or(c.bytes, defaultCache) / max(int(math.Ceil(ranks-rounding)), 1)
}
