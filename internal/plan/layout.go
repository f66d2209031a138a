package plan

// Network is the transport between hosts. It never changes the bits of a result.
type Network uint8

// The networks.
const (
	TCP Network = iota
	RDMA
)

func (n Network) String() string { return [...]string{TCP: "TCP", RDMA: "RDMA"}[n] }

// A Layout says which ranks share a host. It never changes, so goroutines may share it.
type Layout struct {
	network Network
	teams   [groupings]teams
}

// A grouping is a way to sort the ranks into the teams that an algorithm runs between.
type grouping uint8

const (
	inRankOrder grouping = iota // each rank alone
	inHostOrder                 // each rank alone, and those of a host side by side
	byHost                      // the ranks of a host together
	byRun                       // consecutive ranks of a host together, so teams are in rank order
	groupings
)

func (g grouping) joinsRanks() bool { return g == byHost || g == byRun }

// teams is a partition of the ranks. A team's ranks share a host.
type teams struct {
	ranks  []int // team by team, ascending in each
	starts []int // team i is ranks[starts[i]:starts[i+1]]
	of     []int // each rank's team

	smallest, largest int // ranks in a team
	perHost           int // the most teams on a host
	visits            int // to hosts, by a walk from team to team
}

func (t *teams) count() int          { return len(t.starts) - 1 }
func (t *teams) members(i int) []int { return t.ranks[t.starts[i]:t.starts[i+1]] }

// NewLayout returns the layout in which ranks with equal hosts[rank] share memory, and the others
// use net. There is at least one rank.
func NewLayout(hosts []int, net Network) *Layout {
	n := len(hosts)
	identity := make([]int, n+1)
	for i := range identity {
		identity[i] = i
	}
	host, sorted, starts := sortByHost(hosts)
	var runs []int
	for rank := range n {
		if rank == 0 || host[rank] != host[rank-1] {
			runs = append(runs, rank)
		}
	}
	return &Layout{network: net, teams: [groupings]teams{
		inRankOrder: newTeams(identity[:n], identity, host),
		inHostOrder: newTeams(sorted, identity, host),
		byHost:      newTeams(sorted, starts, host),
		byRun:       newTeams(identity[:n], append(runs, n), host),
	}}
}

// sortByHost numbers the hosts by their lowest ranks. It returns each rank's host, the ranks host
// by host, and where each host starts among them.
func sortByHost(ids []int) (host, sorted, starts []int) {
	var members [][]int
	numbers := map[int]int{}
	host = make([]int, len(ids))
	for rank, id := range ids {
		h, seen := numbers[id]
		if !seen {
			h = len(members)
			numbers[id] = h
			members = append(members, nil)
		}
		host[rank] = h
		members[h] = append(members[h], rank)
	}
	starts = []int{0}
	for _, ranks := range members {
		sorted = append(sorted, ranks...)
		starts = append(starts, len(sorted))
	}
	return host, sorted, starts
}

func newTeams(ranks, starts, host []int) teams {
	t := teams{ranks: ranks, starts: starts, of: make([]int, len(ranks)), smallest: len(ranks)}
	onHost := make([]int, len(ranks))
	for i := range t.count() {
		members := t.members(i)
		for _, rank := range members {
			t.of[rank] = i
		}
		h := host[members[0]]
		if i == 0 || host[ranks[starts[i]-1]] != h {
			t.visits++
		}
		onHost[h]++
		t.perHost = max(t.perHost, onHost[h])
		t.smallest, t.largest = min(t.smallest, len(members)), max(t.largest, len(members))
	}
	return t
}

// Ranks returns the number of ranks.
func (l *Layout) Ranks() int { return l.teams[inRankOrder].count() }

// Hosts returns the number of hosts.
func (l *Layout) Hosts() int { return l.teams[byHost].count() }

// Host returns the host of rank. Hosts count from 0, in the order of their lowest ranks.
func (l *Layout) Host(rank int) int { return l.teams[byHost].of[rank] }
