//go:build linux && !tutti_static

package cuda_test

import (
	"os"
	"testing"

	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/testenv"
)

// checkOver runs what crosses a network, and checks which one it has crossed.
func checkOver(transport string) func(r *rank) {
	return func(r *rank) {
		space := r.space(1 << 20)
		for _, c := range calls(elem.BFloat16, elem.Avg, 5003, r.Size()) {
			if c.inPlace == c.uneven {
				c.check(r, space)
			}
		}
		checkExchange(r)
		checkPortChannels(r)
		checkClosedPeer(r)
		far := r.Size() - 1
		if r.Rank() == far {
			far = 0
		}
		if got := bridge.Engine(r.Comm).TransportTo(far); got != transport {
			r.Errorf("rank %d reaches rank %d by %q", r.Rank(), far, got)
		}
	}
}

// Two ranks form a team on one host, and a third is on another.
func TestAcrossHosts(t *testing.T) {
	if testing.Short() {
		t.Skip("makes a cluster")
	}
	if testenv.Program(t, "go"); (testenv.Cluster{Hosts: 2}).Enter(t) {
		run(t, []layout{{name: "cluster", processes: []int{0, 1, 2}, hosts: []int{0, 0, 1}}}, oneQueue(false), checkOver("tcp"))
	}
}

// The RDMA transport's TestSoftwareRoCE runs this in its emulated machine.
func TestOverRDMA(t *testing.T) {
	if os.Getenv("TEST_RDMA") == "" {
		t.Skip("needs an RDMA device; set TEST_RDMA=1 where there is one")
	}
	run(t, []layout{{name: "rdma", processes: []int{0, 1}, transport: "rdma"}}, oneQueue(false), checkOver("rdma"))
}
