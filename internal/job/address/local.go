// Package address finds out where this host can be reached, listens there, and finds by trying which
// of a peer's addresses works.
package address

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Max is how many of a host's addresses are offered to its peers.
const Max = 16

// A Filter picks addresses by interface or subnet. The zero Filter picks all.
type Filter struct {
	text    string
	names   []string // patterns, as for path.Match
	subnets []netip.Prefix
}

// ParseFilter reads a list such as "eth0,ib*,10.1.0.0/16".
func ParseFilter(list string) (Filter, error) {
	f := Filter{text: list}
	for _, item := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' }) {
		if ip, err := netip.ParseAddr(item); err == nil {
			f.subnets = append(f.subnets, netip.PrefixFrom(ip, ip.BitLen()))
		} else if subnet, err := netip.ParsePrefix(item); err == nil {
			f.subnets = append(f.subnets, subnet)
		} else if _, err := path.Match(item, ""); err == nil && !strings.ContainsAny(item, "/^=") {
			f.names = append(f.names, item)
		} else {
			return Filter{}, fmt.Errorf("%q is neither an interface nor a subnet; write a list such as eth0,ib*,10.1.0.0/16", item)
		}
	}
	return f, nil
}

// FilterFromEnv returns the filter of TUTTI_IFACE.
func FilterFromEnv() (Filter, error) {
	text := strings.TrimSpace(os.Getenv("TUTTI_IFACE"))
	f, err := ParseFilter(text)
	if err != nil {
		return f, fmt.Errorf("TUTTI_IFACE=%.80q: %w", text, err)
	}
	return f, nil
}

// All reports whether f picks every address.
func (f Filter) All() bool { return len(f.names)+len(f.subnets) == 0 }

func (f Filter) picks(name string, ip netip.Addr) bool {
	if f.All() {
		return !ip.IsLoopback()
	}
	return slices.ContainsFunc(f.subnets, func(p netip.Prefix) bool { return p.Contains(ip) }) ||
		slices.ContainsFunc(f.names, func(p string) bool { ok, _ := path.Match(p, name); return ok })
}

// A candidate is one address of an interface.
type candidate struct {
	name  string
	ip    netip.Addr
	speed int // of a physical interface, in Mbit/s
}

// Local returns the addresses of this host that f picks, best first: fast physical interfaces, then
// proven, which is known to reach another host and may be zero. Loopback counts only if f names it.
func Local(f Filter, proven netip.Addr) ([]netip.Addr, error) {
	all, err := candidates()
	if err != nil {
		return nil, fmt.Errorf("listing network interfaces: %w", err)
	}
	picked := slices.DeleteFunc(slices.Clone(all), func(c candidate) bool { return !f.picks(c.name, c.ip) })
	if len(picked) == 0 {
		var have []string
		for _, c := range all {
			have = append(have, fmt.Sprintf("%s (%s)", c.name, c.ip))
		}
		if f.All() {
			return nil, errors.New("this host has no network address but loopback")
		}
		return nil, fmt.Errorf("TUTTI_IFACE=%s matches nothing on this host, which has %s", f.text, strings.Join(have, ", "))
	}
	return rank(picked, proven), nil
}

// rank orders candidates, and keeps the proven one however many there are.
func rank(picked []candidate, proven netip.Addr) []netip.Addr {
	if i := slices.IndexFunc(picked, func(c candidate) bool { return c.ip == proven }); i > 0 {
		picked = slices.Concat(picked[i:i+1], picked[:i], picked[i+1:])
	}
	bySpeed := func(a, b candidate) int { return cmp.Compare(b.speed, a.speed) }
	slices.SortStableFunc(picked[1:], bySpeed)
	picked = picked[:min(len(picked), Max)]
	slices.SortStableFunc(picked, bySpeed)
	ips := make([]netip.Addr, len(picked))
	for i, c := range picked {
		ips[i] = c.ip
	}
	return ips
}

func candidates() ([]candidate, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var all []candidate
	for _, iface := range interfaces {
		if iface.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, _ := iface.Addrs() // an interface that has just vanished has none
		for _, addr := range addrs {
			subnet, err := netip.ParsePrefix(addr.String())
			// A link-local IPv6 address means nothing without the dialler's own name for the link.
			if ip := subnet.Addr().Unmap(); err == nil && !(ip.Is6() && ip.IsLinkLocalUnicast()) {
				all = append(all, candidate{iface.Name, ip, speed("/sys/class/net", iface.Name)})
			}
		}
	}
	return all, nil
}

// speed is zero for bridges, tunnels and virtual pairs, whose figures are made up.
func speed(sys, name string) int {
	_, noDevice := os.Stat(path.Join(sys, name, "device"))
	_, noBond := os.Stat(path.Join(sys, name, "bonding"))
	if noDevice != nil && noBond != nil {
		return 0
	}
	text, _ := os.ReadFile(path.Join(sys, name, "speed"))
	n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return max(n, 0)
}

// Of returns the IP address and port of one end of a TCP connection, or zero for any other.
func Of(addr net.Addr) netip.AddrPort {
	tcp, ok := addr.(*net.TCPAddr)
	if !ok {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), uint16(tcp.Port))
}
