package protocol

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/rdma"
	"github.com/tutti/tutti/internal/transport/shm"
	"github.com/tutti/tutti/internal/transport/tcp"
)

// Each connection to a server begins with a handshake, in which the client says what it is for. A Conn is a control
// connection and then, with the name that this was given, the connections of its link.
type (
	hello struct {
		Version int
		Purpose purpose
		Route
		RDMA   bool   // the client has it
		Name   string // of the Conn
		Stripe int
	}
	welcome struct {
		Version int
		Refusal string
		Name    string
		Socket  string // an abstract Unix socket, which only the server's host can reach
		RDMA    bool   // both have it
		Host    Host
	}
	purpose uint8
)

const (
	forControl purpose = iota
	forLink
	forPresence // it stays open until the worker leaves its job, and carries only alerts
)

// openTime bounds the making of a link, whose ends are both known to be ready.
const openTime = time.Minute

// A Route says how a store's Conns are made. It is the workers' choice.
type Route struct {
	Transports []string // nil is all
	Timeout    time.Duration
	Streams    int
	Peers      int // how many links a process may have
}

func (r Route) allows(name string) bool {
	return r.Transports == nil || slices.Contains(r.Transports, name)
}

// A Host is where a server runs.
type Host struct {
	Kernel  string
	Network string // its namespace
}

// A Network makes one process's Conns.
type Network struct {
	key      *handshake.Key
	log      *slog.Logger
	cards    rdma.Transport
	noRDMA   func() error
	fellBack sync.Once
	present  sync.Map // of a server: the connections that are forPresence
}

// NewNetwork takes its TLS and log from config. An empty token is TUTTI_TOKEN, or else the user's own.
func NewNetwork(token string, config job.Config) (_ *Network, err error) {
	if token = cmp.Or(token, strings.TrimSpace(os.Getenv("TUTTI_TOKEN"))); token == "" {
		if token, err = handshake.UserToken(); err != nil {
			return nil, fmt.Errorf("%w; set TUTTI_TOKEN to one secret for the workers and the servers", err)
		}
	}
	n := &Network{log: config.Log}
	if n.cards.Settings, err = rdma.FromEnv(); err != nil {
		return nil, err
	}
	n.noRDMA = sync.OnceValue(func() error {
		if config.TLS {
			return errors.New("RDMA is not encrypted, so TUTTI_TLS rules it out")
		}
		_, err := rdma.Probe(n.cards.Settings)
		return err
	})
	n.key, err = handshake.NewKey(token, "parameter server", config.TLS)
	return n, err
}

// Close is for when all of its Conns have ended.
func (n *Network) Close() error { return n.cards.Close() }

// open makes a Conn of the best transport that its ends have. It closes the connections if it fails.
func (n *Network) open(r Route, useRDMA, dialer bool, control net.Conn, next func(stripe int) (net.Conn, error)) (_ *Conn, err error) {
	c := &Conn{control: control, timeout: r.Timeout, From: control.RemoteAddr()}
	conn, err := next(0)
	defer func() {
		if err == nil {
			return
		} else if control.Close(); c.link != nil {
			_ = c.link.Close()
		} else if conn != nil {
			conn.Close()
		}
	}()
	if err != nil {
		return nil, err
	}
	try := func(t transport.Transport) {
		_ = conn.SetDeadline(time.Now().Add(openTime))
		c.Transport = t.Name()
		c.link, err = t.Open(conn, dialer)
		_ = conn.SetDeadline(time.Time{})
	}
	if _, near := conn.(*net.UnixConn); near {
		try(shm.Transport{Peers: r.Peers, CoreCache: machine.Describe().CoreCache})
		return c, err
	}
	if useRDMA {
		try(&n.cards)
		if _, unusable := errors.AsType[*rdma.UnusableError](err); !unusable || !r.allows("tcp") {
			return c, err
		}
		n.fellBack.Do(func() { n.log.Warn("tutti: using TCP, not RDMA, for a parameter server", "cause", err) })
	}
	if !r.allows("tcp") {
		return nil, fmt.Errorf("%w: they share neither memory nor RDMA, and TUTTI_TRANSPORT does not allow tcp", ErrRefused)
	}
	if try(tcp.Transport{}); err == nil && r.Streams > 1 {
		err = stripe(c.link.(transport.Striper), r.Streams, next)
	}
	return c, err
}

func stripe(link transport.Striper, over int, next func(stripe int) (net.Conn, error)) error {
	for i := 1; i < over; i++ {
		conn, err := next(i)
		if err != nil {
			return err
		} else if _, err := link.Add(conn); err != nil {
			conn.Close()
			return err
		}
	}
	link.StripeSends(over)
	link.StripeReceives(over)
	return nil
}

// CheckServers returns what is wrong with a list of servers' addresses, or nil.
func CheckServers(servers []string) error {
	if len(servers) > shard.MaxServers {
		return fmt.Errorf("%d servers are over the limit of %d", len(servers), shard.MaxServers)
	}
	for i, server := range servers {
		host, port, err := net.SplitHostPort(server)
		if n, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || n == 0 || host == "" || strings.ContainsAny(host, "@/ ") {
			return fmt.Errorf("%.80q is not the address of a server; write HOST:PORT, such as node1:29600 or [fd00::1]:29600", server)
		}
		if slices.Contains(servers[:i], server) {
			return fmt.Errorf("the server %s is listed twice", server)
		}
	}
	return nil
}

// keepAlive has the system find out, within about the timeout, when the other end's host is gone.
func keepAlive(socket net.Conn, timeout time.Duration) {
	if tcp, ok := socket.(*net.TCPConn); ok && timeout > 0 {
		every := max(timeout/4, time.Second)
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: every, Interval: every, Count: 4})
	}
}
