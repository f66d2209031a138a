package gpu

import (
	"fmt"
	"time"
)

// longestCopy is more than any put takes: the largest window crosses PCIe 4 in less.
const longestCopy = 3 * time.Second

// watchCopies logs a copy that does not run. A kernel that waits for it cannot have that done, since its reports lie
// behind the put.
func (ch *Channels) watchCopies() {
	copiers := map[*copier]uint64{ch.copies: 0}
	if ch.relays != nil {
		copiers[ch.relays.arrivals] = 0
	}
	tick := time.NewTicker(longestCopy)
	defer tick.Stop()
	for {
		select {
		case <-ch.done:
			return
		case <-tick.C:
		}
		for c, before := range copiers {
			if copiers[c] = c.syncs.Load(); copiers[c] == before && before%2 == 1 {
				ch.net.Config().Log.Warn(fmt.Sprintf("tutti: the GPU has not run a put of rank %d's channels for %v; "+
					"if many streams wait, raise CUDA_DEVICE_MAX_CONNECTIONS, and let no other library free GPU memory while a kernel waits",
					ch.net.Rank(), longestCopy))
				return
			}
		}
	}
}
