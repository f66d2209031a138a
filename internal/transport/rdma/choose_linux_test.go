package rdma

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

func TestVariables(t *testing.T) {
	t.Setenv("TUTTI_RDMA_DEVICE", " mlx5_0, mlx5_1:2,rxe0:1:0,")
	t.Setenv("TUTTI_RDMA_CLASS", "106")
	t.Setenv("TUTTI_RDMA_SL", "3")
	t.Setenv("TUTTI_RDMA_PKEY", "0x8012")
	want := Settings{[]Choice{{"mlx5_0", 0, anyGID}, {"mlx5_1", 2, anyGID}, {"rxe0", 1, 0}}, 106, 3, 0x8012}
	if got, err := FromEnv(); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v and the error %v, want %v", got, err, want)
	}
	for name, values := range map[string][]string{
		"TUTTI_RDMA_DEVICE": {":1", "a:", "a:0", "a:x", "a:1:", "a:1:256", "a:1:2:3"},
		"TUTTI_RDMA_CLASS":  {"256", "-1", "gold"},
		"TUTTI_RDMA_SL":     {"16"},
		"TUTTI_RDMA_PKEY":   {"0x10000", "default"},
	} {
		for _, value := range values {
			t.Run(value, func(t *testing.T) {
				t.Setenv(name, value)
				if _, err := FromEnv(); err == nil || !strings.Contains(err.Error(), name) {
					t.Errorf("%s=%s gave the error %v", name, value, err)
				}
			})
		}
	}
}

// twoSockets writes what Linux tells of a host with two PCI switches on each socket. Each switch has a fast card and two GPUs.
func twoSockets(t *testing.T) (root string, ports []*port) {
	root = t.TempDir()
	create := func(path string, write func(path string) error) {
		path = filepath.Join(root, path)
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o777), write(path)); err != nil {
			t.Fatal(err)
		}
	}
	file := func(path, text string) {
		create(path, func(path string) error { return os.WriteFile(path, []byte(text+"\n"), 0o666) })
	}
	device := func(link string, bridge int, address string) {
		folder := fmt.Sprintf("sys/devices/pci0000:%d0/0000:0%d:00.0/%s", bridge/2, bridge, address)
		file(folder+"/local_cpus", []string{"00000000,ffffffff", "ffffffff,00000000"}[bridge/2])
		create(link, func(path string) error { return os.Symlink(filepath.Join(root, folder), path) })
	}
	for i, name := range []string{"left0", "left1", "right0", "right1", "a_storage"} {
		device("cards/"+name+"/device", i%4, name)
		file("cards/"+name+"/ports/1/rate", []string{"400 Gb/sec (4X NDR)", "25 Gb/sec (1X EDR)"}[i/4])
		ports = append(ports, &port{card: &card{Device: &verbs.Device{Name: name}}, number: 1})
		ports[i].describe(root + "/cards")
	}
	for i := range 8 {
		address := fmt.Sprintf("0000:a%d:00.0", i)
		device("sys/bus/pci/devices/"+address, i/2, address)
		file("proc/driver/nvidia/gpus/"+address+"/information", fmt.Sprintf("Model: \t GPU\nGPU UUID: \t GPU-%d0f3\nDevice Minor: \t %d", i, 7-i))
		file(fmt.Sprint("dev/nvidia", i), "")
	}
	return root, ports
}

func TestRanksSpreadOverTheNearestFastCards(t *testing.T) {
	_, ports := twoSockets(t)
	for want, cpus := range map[string]func(rank int) []int{
		"right0 right1 left0 left1": func(rank int) []int { return []int{63 - 16*rank} },
		"left0 right0 left1 right1": func(rank int) []int { return []int{rank%2*32 + rank/2} }, // Slurm's cyclic binding
		"left0 left1 right0 right1": func(int) []int { return []int{0, 63} },
	} {
		var names []string
		var rivals []location
		for rank := range 4 {
			prefer(ports, locateCPUs(cpus(rank)), rivals)
			names, rivals = append(names, ports[0].card.Name), append(rivals, locateCPUs(cpus(rank)))
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("the ranks chose %s, want %s", got, want)
		}
	}
}

func TestARankTakesTheCardBesideItsGPU(t *testing.T) {
	root, ports := twoSockets(t)
	choice := func(localRank int) string {
		own, rivals := Rank{Before: make([][]int, localRank)}.locate(root)
		prefer(ports, own, rivals)
		return ports[0].card.Name
	}
	for _, c := range []struct {
		visible   string
		localRank int
		want      string
	}{{"0,1,2,3,4,5,6,7", 1, "left0"}, {"0,1,2,3,4,5,6,7", 6, "right1"}, {"5,2", 0, "right0"}, {"5,2", 1, "left1"}, {"GPU-70", 3, "right1"}} {
		if t.Setenv("CUDA_VISIBLE_DEVICES", c.visible); choice(c.localRank) != c.want {
			t.Errorf("%+v: got %s", c, choice(c.localRank))
		}
	}
	for minor := 3; minor < 8; minor++ { // a container that has only the last three
		os.Remove(fmt.Sprint(root, "/dev/nvidia", minor))
	}
	if os.Unsetenv("CUDA_VISIBLE_DEVICES"); choice(0) != "right0" || choice(1) != "right1" {
		t.Errorf("in a container, two ranks chose %s and %s", choice(0), choice(1))
	}
}

func TestAPodOffersOnlyItsOwnAddresses(t *testing.T) {
	p := &port{card: &card{Device: &verbs.Device{Name: "shared"}}, number: 1, Port: verbs.Port{Ethernet: true, Partitions: []uint16{0xffff, 0x8012}}}
	for i, address := range []string{"192.0.2.1", "10.0.0.7", "10.0.0.8"} { // the host's, another pod's, and its own
		p.GIDs = append(p.GIDs, verbs.GID{Address: netip.MustParseAddr(address).As16(), Index: uint32(i), Interface: uint32(min(i, 1))})
	}
	prefixes := func(index int) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix("10.0.0.8/24")}[:index] }
	for want, s := range map[string]Settings{
		"10.0.0.8/24 [ffff 8012]":  {},
		"192.0.2.1/32 [ffff 8012]": {Devices: []Choice{{"shared", 1, 0}}},
		"10.0.0.8/24 [0 8012]":     {Partition: 0x12},
		"":                         {Partition: 0x8034},
	} {
		got := ""
		for _, e := range endpoints([]*port{p}, s, prefixes) {
			got += fmt.Sprintf("%v/%d %x", e.Address, e.Bits, e.Partitions)
		}
		if got != want {
			t.Errorf("with %+v it offers %q, want %q", s, got, want)
		}
	}
}

func TestARingGrowsWithItsLink(t *testing.T) {
	const unlimited = 1<<64 - 1
	got := []int{ringCells(25, 8, unlimited), ringCells(400, 8, unlimited), ringCells(400, 128, unlimited), ringCells(400, 8, 8<<20)}
	if want := []int{256, 1953, 1024, 256}; !slices.Equal(got, want) {
		t.Errorf("the rings have %v KiB, want %v", got, want)
	}
}

// host reads endpoints like "0 v2 10.0.0.1/24": preference, type and address.
func host(lines ...string) (list []endpoint) {
	types := map[string]uint32{"ib": verbs.GIDInfiniBand, "v1": verbs.GIDRoCEv1, "v2": verbs.GIDRoCEv2}
	for _, line := range lines {
		words := strings.Fields(line)
		prefix := netip.MustParsePrefix(words[2])
		list = append(list, endpoint{Name: line, Preference: int(words[0][0] - '0'), Type: types[words[1]], Address: prefix.Addr(), Bits: prefix.Bits()})
	}
	return list
}

func TestPairs(t *testing.T) {
	for name, c := range map[string]struct {
		a, b []endpoint
		want string
	}{
		"a card's usual table": {
			host("0 v1 fe80::1/64", "0 v2 fe80::1/64", "0 v1 10.0.0.1/24", "0 v2 10.0.0.1/24"),
			host("0 v1 fe80::2/64", "0 v2 fe80::2/64", "0 v1 10.0.0.2/24", "0 v2 10.0.0.2/24"),
			"[0 v2 10.0.0.1/24, 0 v2 10.0.0.2/24][0 v2 fe80::1/64, 0 v2 fe80::2/64][0 v1 10.0.0.1/24, 0 v1 10.0.0.2/24]",
		},
		"rails": {
			host("0 v2 10.0.0.1/24", "1 v2 10.0.1.1/24"), host("0 v2 10.0.1.2/24", "1 v2 10.0.0.2/24"),
			"[0 v2 10.0.0.1/24, 1 v2 10.0.0.2/24][1 v2 10.0.1.1/24, 0 v2 10.0.1.2/24][0 v2 10.0.0.1/24, 0 v2 10.0.1.2/24]",
		},
		"routed": {
			host("0 v2 fe80::1/64", "0 v2 10.0.0.1/31"), host("0 v2 fe80::2/64", "0 v2 10.0.9.1/31"),
			"[0 v2 10.0.0.1/31, 0 v2 10.0.9.1/31][0 v2 fe80::1/64, 0 v2 fe80::2/64]",
		},
		"InfiniBand": {
			host("0 ib fe80::1/64"), host("0 v2 fe80::2/64", "1 ib fec0::2/64", "2 ib fe80::3/64"),
			"[0 ib fe80::1/64, 2 ib fe80::3/64]",
		},
		"apart": {host("0 ib fe80::1/64", "1 v2 10.0.0.1/24"), host("0 v2 fd00::2/64"), ""},
	} {
		var got string
		for _, p := range pairs(c.a, c.b) {
			got += fmt.Sprintf("[%s, %s]", p[0].Name, p[1].Name)
		}
		if got != c.want {
			t.Errorf("%s:\ngot  %s\nwant %s", name, got, c.want)
		}
	}
}

// cluster describes a host of eight fast ports and a slow one, as its rank with the given first choice sees it.
func cluster(first int, kind uint32, fast func(rail int) string, slow string) (list []endpoint) {
	for i := range 9 {
		e, address := endpoint{Rail: "slow", Rate: 25, Preference: i, Type: verbs.GIDRoCEv2}, slow
		if rail := (first + i) % 8; i < 8 {
			e.Rail, e.Rate, e.Type, address = fmt.Sprint("fast", rail), 400, kind, fast(rail)
		}
		prefix := netip.MustParsePrefix(address)
		e.Address, e.Bits = prefix.Addr(), prefix.Bits()
		list = append(list, e)
	}
	return list
}

func TestEachKindOfPairGetsAnAttempt(t *testing.T) {
	for kind, format := range map[uint32]string{verbs.GIDInfiniBand: "fe80::%d:%d/64", verbs.GIDRoCEv2: "10.%d.%d.1/31"} {
		fast := func(host int) func(int) string {
			return func(rail int) string { return fmt.Sprintf(format, host, rail) }
		}
		var got string
		for _, p := range pairs(cluster(0, kind, fast(1), "192.0.2.1/24"), cluster(3, kind, fast(2), "192.0.2.2/24")) {
			got += fmt.Sprintf("[%s %s]", p[0].Rail, p[1].Rail)
		}
		if want := "[fast0 fast3][fast3 fast3][slow slow]"; got != want {
			t.Errorf("with addresses such as %s:\ngot  %s\nwant %s", fast(1)(0), got, want)
		}
	}
}

func TestBothEndsPickOnePartition(t *testing.T) {
	for _, c := range []struct {
		a, b []uint16
		want string
	}{
		{[]uint16{0xffff}, []uint16{0xffff}, "0 0"},
		{[]uint16{0x7fff, 0x8012}, []uint16{0x7fff, 0, 0x8034, 0x8012}, "1 3"},
		{[]uint16{0x7fff, 0x8012}, []uint16{0xffff, 0x8012}, "0 0"},
		{[]uint16{0x8012, 0x8034}, []uint16{0x8034, 0x8012}, "0 1"},
		{[]uint16{0x0012, 0x8012}, []uint16{0x0012}, "1 0"},
		{nil, []uint16{0xffff}, "0 0"},
		{[]uint16{0x7fff, 0x8000, 0x8012}, []uint16{0x7fff, 0x8000, 0x8034}, "apart"},
	} {
		a := host("0 ib fe80::1/64")[0]
		a.port = new(port)
		b := a
		a.Partitions, b.Partitions = c.a, c.b
		got := fmt.Sprint(a.path(b, new(Transport)).Partition, b.path(a, new(Transport)).Partition)
		if reach(a, b) == apart {
			got = "apart"
		}
		if got != c.want {
			t.Errorf("the tables %x and %x give %s, want %s", c.a, c.b, got, c.want)
		}
	}
}

func TestPathKeepsToBothEnds(t *testing.T) {
	here := endpoint{port: &port{number: 2}, gid: 3, MTU: 4096, Reads: 1}
	there := endpoint{Address: netip.MustParseAddr("10.0.0.2"), LID: 7, Global: true, MTU: 1024, Reads: 2}
	want := verbs.Path{
		Port: 2, GIDIndex: 3, GID: [16]byte{10: 255, 255, 10, 0, 0, 2}, LID: 7, Global: true, TrafficClass: 106, MTU: 1024, Reads: 1,
		ServiceLevel: 3, Outage: 24 * time.Second,
	}
	if got := here.path(there, &Transport{Settings: Settings{TrafficClass: 106, ServiceLevel: 3}, Rank: Rank{Timeout: 30 * time.Second}}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
