package address

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Ports is a range of ports. The zero value leaves the choice to the system.
type Ports struct{ First, Last int }

// DefaultPorts, for a rendezvous, lie below those that Linux and Kubernetes hand out, so no outgoing connection takes one.
var DefaultPorts = Ports{20000, 29399}

// ParsePorts reads "40000-40100", or one port.
func ParsePorts(text string) (Ports, error) {
	first, last, isRange := strings.Cut(strings.Replace(text, ":", "-", 1), "-")
	if !isRange {
		last = first
	}
	a, errA := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	b, errB := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	if errA != nil || errB != nil || a == 0 || a > b {
		return Ports{}, errors.New("write a range within 1-65535, such as 40000-40100")
	}
	return Ports{int(a), int(b)}, nil
}

// PortsFromEnv returns the range of TUTTI_PORTS, which is zero if that is not set.
func PortsFromEnv() (Ports, error) {
	text := strings.TrimSpace(os.Getenv("TUTTI_PORTS"))
	if text == "" {
		return Ports{}, nil
	}
	ports, err := ParsePorts(text)
	if err != nil {
		return Ports{}, fmt.Errorf("TUTTI_PORTS=%.80q: %w", text, err)
	}
	return ports, nil
}

func (p Ports) String() string { return fmt.Sprintf("%d-%d", p.First, p.Last) }

func (p Ports) count() int { return p.Last - p.First + 1 }

// Derive returns up to n ports of the range that depend on name alone. With no range they are of DefaultPorts.
func (p Ports) Derive(name string, n int) []int {
	if p == (Ports{}) {
		p = DefaultPorts
	}
	hash := fnv.New32a()
	hash.Write([]byte(name))
	ports := make([]int, min(n, p.count()))
	for i := range ports {
		ports[i] = p.First + (int(hash.Sum32()>>1)+i*(p.count()/len(ports)))%p.count()
	}
	return ports
}

// Listen listens on a free port of the range, at ip or, if that is zero, at all addresses.
func (p Ports) Listen(ip netip.Addr) (net.Listener, error) {
	start := rand.IntN(p.count())
	for i := range p.count() {
		listener, err := Listen(ip, p.First+(start+i)%p.count())
		if !errors.Is(err, syscall.EADDRINUSE) || p == (Ports{}) {
			return listener, err
		}
	}
	return nil, fmt.Errorf("all of TUTTI_PORTS=%v are taken; it needs a port for each rank of a host, and one more", p)
}

// Listen listens on a port at ip or, if that is zero, at all addresses.
func Listen(ip netip.Addr, port int) (net.Listener, error) { return listen(ip, port, nil) }

// ListenShared is Listen on a port that several processes of one user share. Each connection goes to one of them.
func ListenShared(ip netip.Addr, port int) (net.Listener, error) {
	return listen(ip, port, func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }) // it is open
		return err
	})
}

func listen(ip netip.Addr, port int, control func(_, _ string, socket syscall.RawConn) error) (net.Listener, error) {
	host := ""
	if ip.IsValid() {
		host = ip.String()
	}
	config := net.ListenConfig{KeepAlive: -1, Control: control}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
}

// Loopback returns 127.0.0.1 or, on a host without it, ::1.
func Loopback() netip.Addr {
	v4 := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	probe, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(v4, 0)))
	if err != nil {
		return netip.IPv6Loopback()
	}
	probe.Close()
	return v4
}
