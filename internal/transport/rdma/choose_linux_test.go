package rdma

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

func TestVariables(t *testing.T) {
	t.Setenv("TUTTI_RDMA_DEVICE", " mlx5_0, mlx5_1:2,rxe0:1:0,")
	t.Setenv("TUTTI_RDMA_CLASS", "106")
	want := Settings{[]Choice{{"mlx5_0", 0, anyGID}, {"mlx5_1", 2, anyGID}, {"rxe0", 1, 0}}, 106}
	if got, err := FromEnv(); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v and the error %v, want %v", got, err, want)
	}
	for name, values := range map[string][]string{
		"TUTTI_RDMA_DEVICE": {":1", "a:", "a:0", "a:x", "a:1:", "a:1:256", "a:1:2:3"},
		"TUTTI_RDMA_CLASS":  {"256", "-1", "gold"},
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

func TestRanksSpreadOverTheNearestFastCards(t *testing.T) {
	root := t.TempDir()
	var ports []*port
	for _, c := range []struct{ name, rate, cpus string }{
		{"a_storage", "25 Gb/sec (1X EDR)", "00000000,ffffffff"},
		{"left0", "400 Gb/sec (4X NDR)", "00000000,ffffffff"}, {"left1", "400 Gb/sec (4X NDR)", "00000000,ffffffff"},
		{"right0", "400 Gb/sec (4X NDR)", "ffffffff,00000000"}, {"right1", "400 Gb/sec (4X NDR)", "ffffffff,00000000"},
	} {
		for path, text := range map[string]string{"ports/1/rate": c.rate, "device/local_cpus": c.cpus} {
			path = filepath.Join(root, c.name, path)
			if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, []byte(text+"\n"), 0o666); err != nil {
				t.Fatal(err)
			}
		}
		ports = append(ports, &port{card: &card{Device: &verbs.Device{Name: c.name}}, number: 1})
	}
	firstChoices := func(cpus func(rank int) []int) (names []string) {
		for rank := range 4 {
			for _, p := range ports {
				p.locate(root, cpus(rank))
			}
			prefer(ports, rank)
			names = append(names, ports[0].card.Name)
		}
		return names
	}
	if got, want := firstChoices(func(rank int) []int { return []int{63 - 16*rank} }), []string{"right0", "right1", "left0", "left1"}; !slices.Equal(got, want) {
		t.Errorf("pinned ranks chose %v, want %v", got, want)
	}
	if got, want := firstChoices(func(int) []int { return []int{0, 63} }), []string{"left0", "left1", "right0", "right1"}; !slices.Equal(got, want) {
		t.Errorf("ranks that run anywhere chose %v, want %v", got, want)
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
		got := fmt.Sprint(a.path(b, 0).Partition, b.path(a, 0).Partition)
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
	}
	if got := here.path(there, 106); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
