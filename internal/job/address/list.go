package address

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const (
	// MaxHosts is how many hosts a list may name.
	MaxHosts = 2 * Max
	maxName  = 255 // of a host
)

// SplitList reads HOST:PORT, or several of them that differ in the host, with commas between them.
func SplitList(list string) (hosts []string, port int, ok bool) {
	for item := range strings.SplitSeq(list, ",") {
		host, text, err := net.SplitHostPort(strings.TrimSpace(item))
		own, badPort := strconv.ParseUint(text, 10, 16)
		if err != nil || badPort != nil || own == 0 || host == "" || len(host) > maxName || strings.ContainsAny(host, "@/ ") ||
			len(hosts) == MaxHosts || hosts != nil && int(own) != port {
			return nil, 0, false
		}
		hosts, port = append(hosts, host), int(own)
	}
	return hosts, port, true
}

// JoinList is the reverse of [SplitList]. It leaves out hosts that come again, and those that do not fit.
func JoinList(hosts []string, port int) string {
	var list []string
	for _, host := range hosts {
		if item := net.JoinHostPort(host, strconv.Itoa(port)); len(list) < MaxHosts && !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return strings.Join(list, ",")
}

// LoopbackOf returns the loopback address that host spells out, or zero. Any other name may lead to
// loopback here and yet to this host elsewhere.
func LoopbackOf(host string) netip.Addr {
	if strings.EqualFold(host, "localhost") {
		return Loopback()
	}
	if ip, err := netip.ParseAddr(host); err == nil && ip.IsLoopback() {
		return ip
	}
	return netip.Addr{}
}
