package rdma

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A port is an active port of one of this host's cards.
type port struct {
	verbs.Port
	card   *card
	number int
	rate   float64 // Gb/s
	location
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

// describe reads a port's speed and location. What Linux does not tell stays zero.
func (p *port) describe(root string) {
	rate, _ := os.ReadFile(filepath.Join(root, p.card.Name, "ports", fmt.Sprint(p.number), "rate"))
	_, _ = fmt.Sscan(string(rate), &p.rate)
	p.location = locateDevice(filepath.Join(root, p.card.Name, "device"))
}

// prefer orders ports for a rank: the fastest first, of those the nearest, and among equals the one that the fewest of
// its rivals have chosen in the same way.
func prefer(ports []*port, own location, rivals []location) {
	chosen := map[*port]int{}
	for _, from := range append(slices.Clip(rivals), own) {
		slices.SortFunc(ports, func(a, b *port) int {
			return cmp.Or(cmp.Compare(b.rate, a.rate), from.nearness(b.location)-from.nearness(a.location), chosen[a]-chosen[b],
				cmp.Compare(a.card.Name, b.card.Name), a.number-b.number)
		})
		if len(ports) > 0 {
			chosen[ports[0]]++
		}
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

// endpoints returns the addresses of ports that the settings allow. prefixes gives those of a network interface.
func endpoints(ports []*port, s Settings, prefixes func(index int) []netip.Prefix) (all []endpoint) {
	for preference, p := range ports {
		partitions := p.partitions(s.Partition)
		for _, gid := range p.GIDs {
			if !p.allows(s.Devices, int(gid.Index)) || s.Partition != 0 && partitions == nil {
				continue
			}
			e := endpoint{
				Name: fmt.Sprint(p, ":", gid.Index), Rail: p.String(), Rate: p.rate, Preference: preference, Partitions: partitions,
				Type: gid.Type, Address: netip.AddrFrom16(gid.Address).Unmap(), Bits: 64, LID: p.LID, Global: p.Global,
				MTU: p.MTU, MaxMessage: p.MaxMessage, Reads: min(p.card.MaxReads, readDepth), port: p, gid: int(gid.Index),
			}
			if p.Ethernet {
				// A card that pods share lists the addresses of them all, and of the host. Only the user may choose those.
				own := prefixes(int(gid.Interface))
				if i := slices.IndexFunc(own, func(prefix netip.Prefix) bool { return prefix.Addr() == e.Address }); i >= 0 {
					e.Bits = own[i].Bits()
				} else if e.Bits = e.Address.BitLen(); !slices.Contains(s.Devices, Choice{p.card.Name, p.number, e.gid}) {
					continue
				}
			}
			all = append(all, e)
		}
	}
	return all
}

// partitions returns the port's table with only the entries of one partition, or nil if it has none. 0 keeps them all.
func (p *port) partitions(key uint16) (table []uint16) {
	if key == 0 {
		return p.Partitions
	}
	for i, entry := range p.Partitions {
		if entry|verbs.FullMember == key|verbs.FullMember {
			table = append(append(table, make([]uint16, i-len(table))...), entry)
		}
	}
	return table
}

func (p *port) allows(choices []Choice, gid int) bool {
	// An InfiniBand port's further GIDs lead to the same place, and a path can name only the first 256.
	usual := gid == 0 || p.Ethernet && gid < 256
	return usual && choices == nil || slices.ContainsFunc(choices, func(c Choice) bool {
		return c.Device == p.card.Name && (c.Port == 0 || c.Port == p.number) && (c.GID == gid || c.GID == anyGID && usual)
	})
}

// ownPrefixes returns the addresses of an interface of this network namespace. They include the link-local one that
// follows from its hardware address, for which a card has a GID even where IPv6 is off.
func ownPrefixes(index int) (prefixes []netip.Prefix) {
	iface, err := net.InterfaceByIndex(index)
	if err != nil {
		return nil
	}
	addrs, _ := iface.Addrs()
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	if m := iface.HardwareAddr; len(m) == 6 {
		derived := [16]byte{0: 0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}
		prefixes = append(prefixes, netip.PrefixFrom(netip.AddrFrom16(derived), 64))
	}
	return prefixes
}
