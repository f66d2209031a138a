package address

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestFilter(t *testing.T) {
	all := []candidate{{name: "lo", ip: netip.MustParseAddr("127.0.0.1")}, {name: "eth0", ip: netip.MustParseAddr("10.1.2.3")},
		{name: "ib0", ip: netip.MustParseAddr("fd00::1")}}
	for list, want := range map[string]string{
		"": "[eth0 ib0]", "lo": "[lo]", "ib*, eth0": "[eth0 ib0]", "eth": "[]", "10.1.0.0/16": "[eth0]", "10.1.2.9/24": "[eth0]", "fd00::1": "[ib0]",
	} {
		f, err := ParseFilter(list)
		var names []string
		for _, c := range all {
			if f.picks(c.name, c.ip) {
				names = append(names, c.name)
			}
		}
		if err != nil || fmt.Sprint(names) != want {
			t.Errorf("%q picks %v (%v), want %s", list, names, err, want)
		}
	}
}

func TestTheFastestComesFirstAndTheProvenStays(t *testing.T) {
	var all []candidate
	for i := range 40 {
		all = append(all, candidate{ip: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)})})
	}
	all[20].speed, all[30].speed = 1000, 100_000
	want := []netip.Addr{all[30].ip, all[20].ip, all[39].ip, all[0].ip}
	if got := rank(all, all[39].ip); len(got) != Max || !slices.Equal(got[:4], want) {
		t.Errorf("got %v, want %d that start with %v", got, Max, want)
	}
}

func TestOnlyHardwareHasASpeed(t *testing.T) {
	sys := t.TempDir()
	for _, dir := range []string{"eth0/device", "bond0/bonding", "docker0/bridge"} {
		os.MkdirAll(filepath.Join(sys, dir), 0o700)
		os.WriteFile(filepath.Join(sys, dir, "..", "speed"), []byte("10000\n"), 0o600)
	}
	if got := []int{speed(sys, "eth0"), speed(sys, "bond0"), speed(sys, "docker0")}; !slices.Equal(got, []int{10000, 10000, 0}) {
		t.Errorf("got %v", got)
	}
}

func FuzzPorts(f *testing.F) {
	for _, seed := range []string{"40000-40100", "1", "65535:65535", "1-65535", "5-7", "2-1", "-"} {
		f.Add(seed, "srun 1 0")
	}
	f.Fuzz(func(t *testing.T, text, name string) {
		p, err := ParsePorts(text)
		if err != nil {
			return
		}
		ports := p.Derive(name, 4)
		slices.Sort(ports)
		if len(slices.Compact(ports)) != min(4, p.count()) || ports[0] < max(p.First, 1) || ports[len(ports)-1] > min(p.Last, 65535) {
			t.Errorf("%q gives the ports %v", text, ports)
		}
	})
}
