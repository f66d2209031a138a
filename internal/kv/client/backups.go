package client

import (
	"slices"

	"github.com/tutti/tutti/internal/kv/protocol"
)

// placeBackups returns the server that has each shard's backup: under another kernel or at least in another network,
// where there is one, and among those the one with the fewest so far.
func placeBackups(hosts []protocol.Host) []int {
	backups, load := make([]int, len(hosts)), make([]int, len(hosts))
	for shard, home := range hosts {
		var best []int
		for step := 1; step < len(hosts); step++ {
			server := (shard + step) % len(hosts)
			cost := []int{0, load[server]}
			if hosts[server] == home {
				cost[0] = 2
			} else if hosts[server].Kernel == home.Kernel {
				cost[0] = 1
			}
			if best == nil || slices.Compare(cost, best) < 0 {
				backups[shard], best = server, cost
			}
		}
		load[backups[shard]]++
	}
	return backups
}
