package rdma

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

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
	switch _, shared := a.partition(b); {
	case !shared || a.Type != b.Type || a.Address.Is4() != b.Address.Is4():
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

func (p pair) reach() int    { return reach(p[0], p[1]) }
func (p pair) rate() float64 { return min(p[0].Rate, p[1].Rate) }

// compare puts the better pair first. Speed counts for more than a common subnet, since a cluster's fast network is
// often routed, and its slow one flat.
func (p pair) compare(q pair) int {
	return cmp.Or(max(p.reach(), routed)-max(q.reach(), routed), cmp.Compare(q.rate(), p.rate()), p.reach()-q.reach(),
		p[0].Preference+p[1].Preference-q[0].Preference-q[1].Preference, falseFirst(p[0].Address.Is6(), q[0].Address.Is6()))
}

// maxAttempts bounds how long it takes to find that a peer cannot be reached.
const maxAttempts = 3

// pairs returns the pairs that are worth trying, the best first. Both ranks get the same.
func pairs(dialers, others []endpoint) []pair {
	var all []pair
	for _, a := range dialers {
		for _, b := range others {
			if reach(a, b) != apart {
				all = append(all, pair{a, b})
			}
		}
	}
	slices.SortStableFunc(all, pair.compare)

	// Pairs of one kind tend to fail together, as those across rails do where each rail is a fabric of its own and
	// all have InfiniBand's default prefix. So each kind gets an attempt before any gets a second.
	type kind struct {
		reach  int
		rate   float64
		onRail bool
	}
	var best []pair
	kinds, ways := map[kind]bool{}, map[[3]int]bool{}
	for _, repeat := range []bool{false, true} {
		for _, p := range all {
			k, way := kind{p.reach(), p.rate(), p[0].Rail == p[1].Rail}, [3]int{p[0].Preference, p[1].Preference, p.reach()}
			if len(best) < maxAttempts && !ways[way] && (repeat || !kinds[k] && k.reach <= routed) {
				kinds[k], ways[way], best = true, true, append(best, p)
			}
		}
	}
	slices.SortStableFunc(best, pair.compare)
	return best
}

// partition returns the index of e's P_Key for talking to peer, which picks its own for the same partition. That is
// the one nearest the top of both tables of which at least one is a full member; two limited members cannot talk.
func (e endpoint) partition(peer endpoint) (index int, shared bool) {
	if len(e.Partitions) == 0 || len(peer.Partitions) == 0 { // nothing is known
		return 0, true
	}
	var best []int
	for _, key := range e.Partitions {
		i, j := e.find(key), peer.find(key)
		if key&^verbs.FullMember == 0 || j < 0 || (e.Partitions[i]|peer.Partitions[j])&verbs.FullMember == 0 {
			continue
		}
		if order := []int{i + j, int(key | verbs.FullMember)}; best == nil || slices.Compare(order, best) < 0 {
			index, best = i, order
		}
	}
	return index, best != nil
}

// find returns the index of e's strongest P_Key for the partition of key, or -1.
func (e endpoint) find(key uint16) int {
	if i := slices.Index(e.Partitions, key|verbs.FullMember); i >= 0 {
		return i
	}
	return slices.Index(e.Partitions, key&^verbs.FullMember)
}

// path returns the way from e to peer, within the limits of both.
func (e endpoint) path(peer endpoint, t *Transport) verbs.Path {
	partition, _ := e.partition(peer)
	return verbs.Path{
		Port: e.port.number, GIDIndex: e.gid, Partition: partition, GID: peer.Address.As16(), LID: peer.LID,
		Global: e.Global || peer.Global, MTU: min(e.MTU, peer.MTU), Reads: min(e.Reads, peer.Reads),
		TrafficClass: t.TrafficClass, ServiceLevel: t.ServiceLevel, Outage: t.Timeout * 4 / 5,
	}
}
