package rdma

import (
	"cmp"
	"fmt"
	"math/big"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A port is an active port of one of this host's cards.
type port struct {
	verbs.Port
	card   *card
	number int
	rate   float64 // Gb/s
	far    bool    // from the processors that this rank runs on
}

// An endpoint is one address of a port, with the port's limits. Ranks tell each other theirs.
type endpoint struct {
	Name       string // DEVICE:PORT:GID
	Preference int    // of its port; 0 is the rank's first choice
	Type       uint32 // of the GID
	Address    netip.Addr
	Bits       int // the length of the subnet's prefix
	LID        uint16
	Global     bool
	MTU        int
	MaxMessage int
	Reads      int
	Cells      int

	port *port
	gid  int
}

func (e endpoint) String() string {
	if e.Type == verbs.GIDInfiniBand {
		return fmt.Sprintf("%s (LID %d)", e.Name, e.LID)
	}
	return fmt.Sprintf("%s (%v)", e.Name, e.Address)
}

// sysfs is where Linux describes the cards.
const sysfs = "/sys/class/infiniband"

// locate reads a port's speed, and whether it is far from cpus. What Linux does not tell stays zero.
func (p *port) locate(root string, cpus []int) {
	rate, _ := os.ReadFile(filepath.Join(root, p.card.Name, "ports", fmt.Sprint(p.number), "rate"))
	_, _ = fmt.Sscan(string(rate), &p.rate)
	mask, _ := os.ReadFile(filepath.Join(root, p.card.Name, "device", "local_cpus"))
	if local, ok := new(big.Int).SetString(strings.ReplaceAll(strings.TrimSpace(string(mask)), ",", ""), 16); ok {
		p.far = !slices.ContainsFunc(cpus, func(cpu int) bool { return local.Bit(cpu) == 1 })
	}
}

// prefer orders ports for a rank: the fastest first, of those the near ones, and among equals each
// rank of the host begins with another.
func prefer(ports []*port, localRank int) {
	better := func(a, b *port) int { return cmp.Or(cmp.Compare(b.rate, a.rate), falseFirst(a.far, b.far)) }
	slices.SortFunc(ports, func(a, b *port) int {
		return cmp.Or(better(a, b), cmp.Compare(a.card.Name, b.card.Name), a.number-b.number)
	})
	for rest := ports; len(rest) > 0; {
		n := 1
		for n < len(rest) && better(rest[0], rest[n]) == 0 {
			n++
		}
		copy(rest, slices.Concat(rest[localRank%n:n], rest[:localRank%n]))
		rest = rest[n:]
	}
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// endpoints returns the addresses of ports that choices allow.
func endpoints(ports []*port, choices []Choice) (all []endpoint) {
	for preference, p := range ports {
		for _, gid := range p.GIDs {
			if !p.allows(choices, int(gid.Index)) {
				continue
			}
			e := endpoint{
				Name: fmt.Sprintf("%s:%d:%d", p.card.Name, p.number, gid.Index), Preference: preference,
				Type: gid.Type, Address: netip.AddrFrom16(gid.Address).Unmap(), Bits: 64, LID: p.LID, Global: p.Global,
				MTU: p.MTU, MaxMessage: p.MaxMessage, Reads: min(p.card.MaxReads, readDepth), Cells: p.card.cells(),
				port: p, gid: int(gid.Index),
			}
			if p.Ethernet {
				e.Bits = subnetBits(int(gid.Interface), e.Address)
			}
			all = append(all, e)
		}
	}
	return all
}

func (p *port) allows(choices []Choice, gid int) bool {
	// An InfiniBand port's further GIDs lead to the same place, and a path can name only the first 256.
	usual := gid == 0 || p.Ethernet && gid < 256
	return usual && choices == nil || slices.ContainsFunc(choices, func(c Choice) bool {
		return c.Device == p.card.Name && (c.Port == 0 || c.Port == p.number) && (c.GID == gid || c.GID == anyGID && usual)
	})
}

// subnetBits returns the prefix length that an address has on an interface, or else its whole length.
func subnetBits(index int, addr netip.Addr) int {
	var addrs []net.Addr
	if iface, err := net.InterfaceByIndex(index); err == nil {
		addrs, _ = iface.Addrs()
	}
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr() == addr {
			return prefix.Bits()
		}
	}
	return addr.BitLen()
}

// How likely two endpoints are to reach each other, and well: the best first.
const (
	sameSubnet = iota
	routed
	linkLocal // every port has such an address, whatever it is plugged into
	roceV1
	apart
)

func reach(a, b endpoint) int {
	inside := netip.PrefixFrom(a.Address, a.Bits).Contains(b.Address)
	local := a.Address.IsLinkLocalUnicast()
	switch {
	case a.Type != b.Type || a.Address.Is4() != b.Address.Is4():
		return apart
	case a.Type == verbs.GIDInfiniBand && inside:
		return sameSubnet
	case a.Type == verbs.GIDInfiniBand || local != b.Address.IsLinkLocalUnicast():
		return apart
	case a.Type == verbs.GIDRoCEv1:
		return roceV1
	case local:
		return linkLocal
	case inside:
		return sameSubnet
	}
	return routed
}

// A pair is an endpoint of the dialer, and one of the other rank.
type pair [2]endpoint

// maxAttempts bounds how long it takes to find that a peer cannot be reached.
const maxAttempts = 3

// pairs returns the pairs that are worth trying, the best first. Both ranks get the same.
func pairs(dialers, others []endpoint) (best []pair) {
	var all []pair
	for _, a := range dialers {
		for _, b := range others {
			if reach(a, b) != apart {
				all = append(all, pair{a, b})
			}
		}
	}
	slices.SortStableFunc(all, func(p, q pair) int {
		return cmp.Or(reach(p[0], p[1])-reach(q[0], q[1]), p[0].Preference+p[1].Preference-q[0].Preference-q[1].Preference,
			falseFirst(p[0].Address.Is6(), q[0].Address.Is6()))
	})
	tried := map[[3]int]bool{}
	for _, p := range all {
		if way := [3]int{p[0].Preference, p[1].Preference, reach(p[0], p[1])}; !tried[way] && len(best) < maxAttempts {
			tried[way], best = true, append(best, p)
		}
	}
	return best
}

// path returns the way from e to peer, within the limits of both.
func (e endpoint) path(peer endpoint, class uint8) verbs.Path {
	return verbs.Path{
		Port: e.port.number, GIDIndex: e.gid, GID: peer.Address.As16(), LID: peer.LID, Global: e.Global || peer.Global,
		TrafficClass: class, MTU: min(e.MTU, peer.MTU), Reads: min(e.Reads, peer.Reads),
	}
}
