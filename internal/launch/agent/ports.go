package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/address"
)

// probeLimit is the longest that a host tries to reach the first one.
const probeLimit = 10 * time.Second

// reservation is the port at which rank 0 will serve the rendezvous.
//
// Rank 0 may take many seconds to get there. Until the job ends, a socket that is bound to the port without
// listening keeps other launchers off it; rank 0 can listen all the same, as both allow reuse of the address.
type reservation struct {
	endpoint Endpoint
	hold     *os.File
	listener net.Listener // answers probes
}

func reserve(setup Setup) (*reservation, error) {
	r := &reservation{endpoint: Endpoint{Addresses: []string{address.Loopback().String()}}}
	if setup.Meeting == ManyHosts || setup.Elastic {
		if err := r.addAddresses(); err != nil {
			return nil, err
		}
	}
	if setup.Meeting == Elsewhere {
		return r, nil
	}
	ports, err := address.PortsFromEnv()
	if err != nil {
		return nil, err
	}
	ports = cmp.Or(ports, address.DefaultPorts)
	if r.hold, r.endpoint.Port, err = holdPort(ports); err != nil {
		return nil, err
	}
	// PyTorch's port is free and no more, since not every script would bind it for reuse.
	master, masterPort, err := holdPort(ports)
	if err != nil || masterPort == r.endpoint.Port {
		master.Close()
		master, masterPort, err = holdPort(address.DefaultPorts)
	}
	master.Close()
	if r.endpoint.MasterPort = masterPort; !portsCanBeHeld {
		r.hold.Close()
	}
	if err == nil && setup.Meeting == ManyHosts {
		err = r.answerProbes()
	}
	return r, err
}

// holdPort binds a socket to a free port of the range. A port with connections that are still winding down will
// do if there is no other.
func holdPort(ports address.Ports) (socket *os.File, port int, err error) {
	count := ports.Last - ports.First + 1
	start := mathrand.IntN(count)
	for i := range 2 * count {
		port = ports.First + (start+i)%count
		if socket, err = bind(port, i >= count); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return nil, 0, fmt.Errorf("no port of %v is free for the rendezvous (%w); name others in TUTTI_PORTS", ports, err)
	}
	return socket, port, nil
}

// bind binds a socket to a port at all addresses, for reuse by others. Only with reuse set may others have it already.
func bind(port int, reuse bool) (*os.File, error) {
	var at unix.Sockaddr = &unix.SockaddrInet6{Port: port}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM, 0)
	if err == nil {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	} else if fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0); err == nil {
		at = &unix.SockaddrInet4{Port: port}
	} else {
		return nil, err
	}
	unix.CloseOnExec(fd)
	allowReuse := func() { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }
	if reuse {
		allowReuse()
	}
	if err := unix.Bind(fd, at); err != nil {
		unix.Close(fd)
		return nil, err
	}
	allowReuse()
	return os.NewFile(uintptr(fd), "port"), nil
}

// holdFor carries out a Hold. All probes are over by then.
func (r *reservation) holdFor(order Hold) (held Held) {
	r.release()
	ports, err := address.PortsFromEnv()
	if held.Port = order.Port; held.Port != 0 {
		r.hold, err = bind(held.Port, true)
	} else if err == nil {
		r.hold, held.Port, err = holdPort(cmp.Or(ports, address.DefaultPorts))
	}
	if err != nil {
		held.Error = err.Error()
	}
	return held
}

// addAddresses adds this host's addresses to the endpoint.
func (r *reservation) addAddresses() error {
	filter, err := address.FilterFromEnv()
	if err != nil {
		return err
	}
	var proven netip.Addr // the launcher has come through it
	if fields := strings.Fields(os.Getenv("SSH_CONNECTION")); len(fields) == 4 {
		proven, _ = netip.ParseAddr(fields[2])
	}
	// With nothing but loopback, the other hosts may still be other names for this one.
	addresses, err := address.Local(filter, proven)
	if err != nil && !filter.All() {
		return err
	}
	for _, ip := range slices.Backward(addresses) {
		r.endpoint.Addresses = slices.Insert(r.endpoint.Addresses, 0, ip.String())
	}
	return nil
}

// answerProbes tells whoever connects to the port that this is the right host.
func (r *reservation) answerProbes() (err error) {
	if r.listener, err = address.Listen(netip.Addr{}, r.endpoint.Port); err != nil {
		return err
	}
	r.endpoint.Proof = rand.Text()
	go func() {
		for {
			conn, err := r.listener.Accept()
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, r.endpoint.Proof)
			conn.Close()
		}
	}()
	return nil
}

// handOver leaves the port to rank 0.
func (r *reservation) handOver() {
	if r.listener != nil {
		r.listener.Close()
	}
}

func (r *reservation) release() {
	r.handOver()
	r.hold.Close()
}

// probe finds an address at which the first host answers. An address that leads elsewhere, such as a container
// bridge's that every host has, gives no proof.
func probe(ctx context.Context, endpoint Endpoint, timeout time.Duration) (string, error) {
	search := address.Search{Shake: func(conn net.Conn) (net.Conn, []byte, error) {
		proof := make([]byte, len(endpoint.Proof))
		_, err := io.ReadFull(conn, proof)
		if err == nil && string(proof) != endpoint.Proof {
			err = errors.New("somebody else answers")
		}
		return conn, nil, err
	}}
	for _, host := range endpoint.Addresses {
		search.Targets = append(search.Targets, net.JoinHostPort(host, strconv.Itoa(endpoint.Port)))
	}
	ctx, cancel := context.WithTimeout(ctx, min(cmp.Or(timeout, probeLimit), probeLimit))
	defer cancel()
	found, err := search.Run(ctx)
	if err != nil {
		return "", fmt.Errorf("tried %s; open a port range and name it in TUTTI_PORTS", search.Tried())
	}
	found.Conn.Close()
	host, _, err := net.SplitHostPort(found.Target)
	return host, err
}
