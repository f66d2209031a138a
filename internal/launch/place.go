package launch

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/launch/hostfile"
)

// maxNodes bounds --nodes, so that a job's size cannot overflow.
const maxNodes = 1 << 20

// place is a host and its ranks.
type place struct {
	host   hostfile.Host
	remote bool
	index  int   // among the job's hosts
	ranks  []int // in rising order
}

func (p place) holds(rank int) bool { return slices.Contains(p.ranks, rank) }

// arrange puts ranks on hosts, and returns the size of the whole job.
func arrange(job Job) (places []place, size int, err error) {
	self, _ := os.Hostname()
	hosts := job.Hosts
	if len(hosts) == 0 {
		hosts = []hostfile.Host{{Name: self}}
	}
	counts, err := countRanks(job.Ranks, hosts, job.Allocated)
	if err != nil {
		return nil, 0, err
	}
	indices := map[string]int{}
	for i, host := range hosts {
		for range counts[i] {
			index, known := indices[host.Address()]
			if !known {
				index, indices[host.Address()] = len(places), len(places)
				places = append(places, place{host: host, remote: !isSelf(host, self), index: index})
			}
			places[index].ranks = append(places[index].ranks, size)
			size++
		}
	}
	switch share := job.Share; {
	case share == nil:
	case len(job.Hosts) > 0:
		return nil, 0, errors.New("--nodes starts this host's share of a job, so it takes no list of hosts")
	case share.Nodes < 1 || share.Nodes > maxNodes:
		return nil, 0, fmt.Errorf("--nodes is %d, and must be 1 to %d", share.Nodes, maxNodes)
	case share.Node < 0 || share.Node >= share.Nodes:
		return nil, 0, fmt.Errorf("--node-rank is %d, but the nodes are 0 to %d", share.Node, share.Nodes-1)
	default:
		places[0].index = share.Node
		for i := range places[0].ranks {
			places[0].ranks[i] += share.Node * size
		}
		size *= share.Nodes
	}
	return places, size, nil
}

// countRanks fills the hosts' slots in order. Where no host says how many it has, it spreads the ranks evenly. So it
// does over an allocation with too few, where people often ask for one task on each node.
func countRanks(ranks int, hosts []hostfile.Host, allocated bool) ([]int, error) {
	slots := 0
	for _, host := range hosts {
		slots += host.Slots
	}
	if ranks == 0 {
		ranks = slots
	}
	counted := slices.ContainsFunc(hosts, func(h hostfile.Host) bool { return h.Counted }) && (!allocated || ranks <= slots)
	switch most := len(hosts) * hostfile.MaxSlots; {
	case ranks < 1 || ranks > most:
		return nil, fmt.Errorf("-n is %d, and must be 1 to %d (%d on a host)", ranks, most, hostfile.MaxSlots)
	case counted && ranks > slots:
		return nil, fmt.Errorf("-n is %d, but the hosts have %d slots; add hosts or slots", ranks, slots)
	}
	counts := make([]int, len(hosts))
	for i, host := range hosts {
		if counted {
			counts[i] = min(host.Slots, ranks)
		} else {
			left := len(hosts) - i
			counts[i] = (ranks + left - 1) / left
		}
		ranks -= counts[i]
	}
	return counts, nil
}

// isSelf reports whether a host is this one, which needs no ssh.
func isSelf(host hostfile.Host, self string) bool {
	names := []string{"localhost", "127.0.0.1", "::1", strings.ToLower(self)}
	short, _, _ := strings.Cut(strings.ToLower(self), ".")
	return host.User == "" && host.Port == 0 && slices.Contains(append(names, short), strings.ToLower(host.Name))
}
