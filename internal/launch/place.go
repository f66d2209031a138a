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

// place is a host and its ranks, which are consecutive.
type place struct {
	host         hostfile.Host
	remote       bool
	index        int // among the job's hosts
	first, count int
}

func (p place) end() int { return p.first + p.count }

func (p place) holds(rank int) bool { return p.first <= rank && rank < p.end() }

// arrange puts ranks on hosts, and returns the size of the whole job.
func arrange(job Job) (places []place, size int, err error) {
	self, _ := os.Hostname()
	hosts := job.Hosts
	if len(hosts) == 0 {
		hosts = []hostfile.Host{{Name: self}}
	}
	counts, err := countRanks(job.Ranks, hosts)
	if err != nil {
		return nil, 0, err
	}
	for i, count := range counts {
		if count > 0 {
			places = append(places, place{hosts[i], !isSelf(hosts[i], self), len(places), size, count})
			size += count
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
		places[0].index, places[0].first = share.Node, share.Node*size
		size *= share.Nodes
	}
	return places, size, nil
}

// countRanks fills the hosts' slots in order. Where no host says how many it has, it spreads the ranks evenly.
func countRanks(ranks int, hosts []hostfile.Host) ([]int, error) {
	slots := 0
	for _, host := range hosts {
		slots += host.Slots
	}
	if ranks == 0 {
		ranks = slots
	}
	counted := slices.ContainsFunc(hosts, func(h hostfile.Host) bool { return h.Counted })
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
	return host.User == "" && host.Port == 0 && slices.Contains(names, strings.ToLower(host.Name))
}
