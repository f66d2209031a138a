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

func (p *port) String() string { return fmt.Sprintf("%s:%d", p.card.Name, p.number) }

// An endpoint is one address of a port, with the port's limits. Ranks tell each other theirs.
type endpoint struct {
	Name       string // DEVICE:PORT:GID
	Rail       string // DEVICE:PORT; hosts of one build have like-named ports on one network
	Rate       float64
	Preference int    // of its port; 0 is the rank's first choice
	Type       uint32 // of the GID
	Address    netip.Addr
	Bits       int // the length of the subnet's prefix
	LID        uint16
	Partitions []uint16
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
				Name: fmt.Sprint(p, ":", gid.Index), Rail: p.String(), Rate: p.rate, Preference: preference, Partitions: p.Partitions,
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
