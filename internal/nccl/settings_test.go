package nccl

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/tutti/tutti/internal/transport/rdma"
)

var cards = fstest.MapFS{
	"mlx5_1/ports/1/link_layer":  {Data: []byte("Ethernet\n")},
	"mlx5_1/ports/2/link_layer":  {Data: []byte("Ethernet\n")},
	"mlx5_10/ports/1/link_layer": {Data: []byte("InfiniBand\n")},
	"rxe0/ports/1/link_layer":    {Data: []byte("Ethernet\n")},
}

func hostWith(variables string) host {
	env := map[string]string{}
	for _, variable := range strings.Fields(variables) {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	return host{func(name string) string { return env[name] }, []string{"lo", "eth1", "eth10", "docker0"}, cards}
}

func TestSettings(t *testing.T) {
	for given, want := range map[string]string{
		"":                                        "",
		"NCCL_SOCKET_IFNAME=eth1":                 "TUTTI_IFACE=eth1,eth10",
		"NCCL_SOCKET_IFNAME==eth1,lo":             "TUTTI_IFACE=lo,eth1",
		"NCCL_SOCKET_IFNAME=^docker,lo":           "TUTTI_IFACE=eth1,eth10",
		"NCCL_SOCKET_IFNAME=ib":                   "TUTTI_IFACE=ib",
		"NCCL_SOCKET_IFNAME=eth TUTTI_IFACE=lo":   "",
		"NCCL_DEBUG=trace":                        "TUTTI_LOG=debug",
		"NCCL_MAX_CTAS=8":                         "TUTTI_GPU_BLOCKS=8",
		"NCCL_MAX_CTAS=0":                         "",
		"NCCL_DEBUG=WARN":                         "",
		"NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=0":    "TUTTI_TRANSPORT=shm,tcp",
		"NCCL_IB_DISABLE=0 NCCL_P2P_DISABLE=1":    "TUTTI_GPU_P2P=0",
		"NCCL_IB_TC=0x6a NCCL_IB_SL=5":            "TUTTI_RDMA_CLASS=106 TUTTI_RDMA_SL=5",
		"NCCL_IB_TC=-1 NCCL_IB_GID_INDEX=-1":      "",
		"NCCL_IB_TC=999 TUTTI_RDMA_CLASS=3":       "",
		"NCCL_IB_HCA=mlx5_1":                      "TUTTI_RDMA_DEVICE=mlx5_1:1,mlx5_1:2,mlx5_10:1",
		"NCCL_IB_HCA==mlx5_1:2,absent":            "TUTTI_RDMA_DEVICE=mlx5_1:2",
		"NCCL_IB_HCA=^=mlx5_1":                    "TUTTI_RDMA_DEVICE=mlx5_10:1,rxe0:1",
		"NCCL_IB_HCA=^mlx5:1":                     "TUTTI_RDMA_DEVICE=mlx5_1:2,rxe0:1",
		"NCCL_IB_HCA==mlx5_1::0:1,rxe0:1:0:0":     "TUTTI_RDMA_DEVICE=mlx5_1:1,mlx5_1:2,rxe0:1",
		"NCCL_IB_HCA=^mlx,rxe":                    "TUTTI_RDMA_DEVICE=" + noCard,
		"NCCL_IB_HCA=rxe NCCL_IB_GID_INDEX=0":     "TUTTI_RDMA_DEVICE=rxe0:1:0",
		"NCCL_IB_GID_INDEX=3":                     "TUTTI_RDMA_DEVICE=mlx5_1:1:3,mlx5_1:2:3,mlx5_10:1,rxe0:1:3",
		"NCCL_IB_HCA=mlx5 TUTTI_RDMA_DEVICE=rxe0": "",
	} {
		t.Run(given, func(t *testing.T) {
			settings, err := hostWith(given).translate()
			var got []string
			for _, name := range slices.Sorted(maps.Keys(settings)) {
				got = append(got, name+"="+settings[name])
				t.Setenv(name, settings[name])
			}
			if strings.Join(got, " ") != want || err != nil {
				t.Errorf("got %q and %v, want %q", got, err, want)
			}
			if _, err := rdma.FromEnv(); err != nil {
				t.Errorf("the transport refuses that: %v", err)
			}
		})
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, given := range []string{"NCCL_IB_TC=256", "NCCL_IB_SL=high", "NCCL_IB_GID_INDEX=-2", "NCCL_IB_HCA=mlx5_0:x", "NCCL_IB_HCA=:1"} {
		name, _, _ := strings.Cut(given, "=")
		if _, err := hostWith(given).translate(); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", given, err)
		}
	}
	for _, addr := range []string{"node1", ":29400", "node1:0", "node1:65536", "fd00::1:29400", strings.Repeat("n", 120) + ":29400"} {
		t.Setenv("NCCL_COMM_ID", addr)
		if _, err := NewID(); err == nil || !strings.Contains(err.Error(), "NCCL_COMM_ID") {
			t.Errorf("%s: got %v", addr, err)
		}
	}
}

// One script may serve hosts with cards and without.
func TestHostWithoutCards(t *testing.T) {
	h := hostWith("NCCL_IB_HCA=mlx5 NCCL_IB_GID_INDEX=3")
	h.cards = fstest.MapFS{}
	if settings, err := h.translate(); len(settings) > 0 || err != nil {
		t.Errorf("got %v and %v", settings, err)
	}
}
